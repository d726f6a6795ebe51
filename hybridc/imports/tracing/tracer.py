"""Intercepts a real call of a module and extracts the graph of one time step.

A data movement operation is also applied to the provenance of its operands, so time loops, stacks and reshapes need no
dedicated rules. Every other operation becomes a node, which all steps share.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hybridc.graph.layers import Shape
from hybridc.imports.builder.nodes import Node, Source, SpecFields, make_module_error
from hybridc.imports.tracing.errors import CallingConventionError, TaintedValueError, UnsupportedError
from hybridc.imports.tracing.guards import TraceGuards
from hybridc.imports.tracing.library_neurons import NeuronDynamics, extract_dynamics
from hybridc.imports.tracing.operations import TorchArgument, to_map_shape
from hybridc.imports.tracing.tensor_nodes import STATIC_STEP, Signal

# Function names, without leading and trailing underscores.
IDENTITY_FUNCTIONS = ("clone", "contiguous", "detach", "float", "to", "type", "type_as", "cpu", "cuda")
MOVEMENT_FUNCTIONS = {"getitem", "setitem", "select", "unbind", "split", "chunk", "stack", "cat", "concat", "repeat"}
MOVEMENT_FUNCTIONS |= {"expand", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
MOVEMENT_FUNCTIONS |= {"permute", "transpose", "movedim", "swapaxes", "repeat_interleave"}
FACTORY_FUNCTIONS = ("zeros_like", "ones_like", "empty_like", "full_like")
HANDLER_ALIASES = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "truediv": "div", "itruediv": "div"}
HANDLER_ALIASES |= {"idiv": "div", "amax": "max"}

Args = tuple[TorchArgument, ...]
Kwargs = dict[str, TorchArgument]
NeuronPort = tuple[nn.Module, int]
"""An output of a neuron module: 0 for its spikes, and 1 for its voltage."""


def is_spikingjelly_dropout(module: nn.Module) -> bool:
    """Return whether a module is an instance of SpikingJelly's `Dropout`.

    Args:
        module: Any module. SpikingJelly need not be installed.
    """
    return any(
        base.__module__.startswith("spikingjelly") and base.__name__ == "Dropout" for base in type(module).__mro__
    )


class Tracer(TraceGuards, TorchFunctionMode):
    """A torch function mode that, together with its module hooks, records one call of a network.

    Args:
        network: The root module.
        frame_shape: Shape of one input frame.
        batch_size: Number of samples of the example input.
        step_count: Number of steps of the example input.
        training: Whether the network is in training mode. Dropout is then recorded but not applied, and batch norm
            uses its running statistics.

    Attributes:
        completed_steps: Number of steps that each neuron module has run.
        neuron_nodes: The node of each neuron output.
        neuron_outputs: The values of each neuron output: a tensor of shape `(batch, neurons)` for each step.
    """

    def __init__(
        self, network: nn.Module, frame_shape: Shape, batch_size: int, step_count: int, *, training: bool
    ) -> None:
        TraceGuards.__init__(self, network, frame_shape, step_count)
        TorchFunctionMode.__init__(self)
        self.batch_size = batch_size
        self.training = training
        self.completed_steps = Counter[nn.Module]()
        self.neuron_nodes: dict[NeuronPort, Node] = {}
        self.neuron_outputs = defaultdict[NeuronPort, list[Tensor]](list)
        self._is_paused = False  # operations inside a neuron module are not traced
        self._forward_results: list[tuple[object, int]] = []  # each result with the length of `_value_reads`
        self._dropout_call_counts = Counter[Node]()
        self._dynamics: dict[nn.Module, NeuronDynamics | None] = {}
        self._retimed_nodes: dict[Source, Node] = {}
        self._weight_ids_applied_to_constants = set[int]()

    def build_output_node(self, output: Tensor) -> tuple[Node, int | None]:
        """Build the node that reduces the network's result over the steps.

        Args:
            output: The result, of shape `(steps, batch, ...)`, `(batch, steps, ...)` or `(batch, ...)`.

        Returns:
            The node, and the time axis of `output`, which is None if the network has already reduced it.
        """
        try:
            node, steps = self._get_signal(output)
            if len(steps) == self.batch_size * self.step_count:
                time_axis = 0 if len(output) == self.step_count and steps[0] == steps[self.batch_size - 1] else 1
                return self._sum_over_steps(output, time_axis).node, time_axis
            if len(steps) != self.batch_size or (steps != self.step_count - 1).any():
                raise UnsupportedError("must return all steps, the last step, or their sum, mean or maximum")
        except UnsupportedError as error:
            raise make_module_error("", str(error)) from None
        except TaintedValueError as error:
            raise make_module_error(error.node.module_path, error.node.fields["cause"]) from None
        ancestor = node
        while len(ancestor.sources) == 1 and ancestor.op not in ("sum", "neuron"):
            ancestor = ancestor.sources[0].node
        if ancestor.op == "sum":
            return node, None
        if node.op == "log_softmax":
            node.sources = [Source(self._get_or_create_node("last", node.shape, node.sources))]
            return node, None
        return self._get_or_create_node("last", node.shape, [Source(node)]), None

    # Module hooks

    def on_module_enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """Forward pre-hook: push the module, and pause tracing if it is a neuron."""
        self._module_stack.append(module)
        if module not in self._dynamics:
            try:
                self._dynamics[module] = extract_dynamics(module)
            except UnsupportedError as error:
                raise make_module_error(self.module_paths[module], str(error)) from None
        self._is_paused |= self._dynamics[module] is not None
        if self.completed_steps[module]:
            self._check_state_unchanged(module, [*args, *kwargs.values()][1:])

    def on_forward_end(self, module: nn.Module, args: Args, kwargs: Kwargs, output: TorchArgument) -> object:
        """First forward hook: record the call of a neuron or of a SpikingJelly dropout."""
        if dynamics := self._dynamics[module]:
            self._record_neuron_call(module, dynamics, next(iter([*args, *kwargs.values()])), output)
            self._is_paused = False
        elif self.training and is_spikingjelly_dropout(module):
            per_channel = any(base.__name__ == "Dropout2d" for base in type(module).__mro__)
            output = self._record_dropout(output, getattr(module, "p", 0), per_channel=per_channel, resample=False)
        self._forward_results.append((output, len(self._value_reads)))
        return output

    def on_module_exit(self, module: nn.Module, args: Args, output: object) -> None:
        """Last forward hook: pop the module, and permit value reads by user hooks that did not replace its output."""
        forward_result, read_count = self._forward_results.pop()
        if output is forward_result:  # for example, a hook that logs firing rates
            hook_reads = self._value_reads[read_count:]
            self._value_reads[read_count:] = [read for read in hook_reads if read.function_name == "bool()"]
        self._module_stack.pop()

    def _record_neuron_call(
        self, module: nn.Module, dynamics: NeuronDynamics, x: Tensor, output: TorchArgument
    ) -> None:
        """Bind the outputs of one call of a neuron `module`. After its last step, also connect its nodes."""
        module_path = self.module_paths[module]
        call_step_count, frame_axis = (len(x), 2) if dynamics.is_multi_step else (1, 1)
        self.completed_steps[module] += call_step_count
        end_step = self.completed_steps[module]
        if x.dim() <= frame_axis or x.shape[frame_axis - 1] != self.batch_size:
            raise CallingConventionError(f"module {module_path!r} receives a tensor of shape {tuple(x.shape)}")
        if end_step > self.step_count:
            raise CallingConventionError(
                f"module {module_path!r} runs more than {self.step_count} steps, or twice in a step"
            )
        steps = torch.arange(end_step - call_step_count, end_step).repeat_interleave(self.batch_size)
        outputs = output if isinstance(output, tuple) else (output,)
        frame_shape = outputs[0].shape[frame_axis:]
        ports = [(dynamics, outputs[0])]
        if dynamics.voltage_variant and len(outputs) > 1:
            ports.append((dynamics.voltage_variant, outputs[-1]))
        map_shape = to_map_shape(frame_shape)
        nodes = [self._get_or_create_node("neuron", map_shape, [], {"port": port}) for port in range(len(ports))]
        for port, (node, (_, values)) in enumerate(zip(nodes, ports, strict=True)):
            self.bind(values, Signal(node, steps))
            self.neuron_nodes[module, port] = node
            step_values = values.detach().reshape(call_step_count, self.batch_size, -1)
            self.neuron_outputs[module, port] += step_values.clone().cpu()
        self._bind_state(module, outputs, (self.batch_size, *frame_shape), end_step - 1)
        self._record_drive(module, x, call_step_count)
        if end_step < self.step_count:
            return

        # Sources are resolved at the last step, because at the first step a recurrent input is a constant zero tensor.
        last_steps = steps[-self.batch_size :]
        previous_output = self.bind(x.new_zeros(self.batch_size, *frame_shape), Signal(nodes[0], last_steps - 1))
        self._is_paused = False
        drive = dynamics.compute_drive(x[-1] if dynamics.is_multi_step else x, previous_output)
        self._is_paused = True
        for node, (port_dynamics, _) in zip(nodes, ports, strict=True):
            try:
                signal = self._get_signal(drive)
                if len(signal.steps) != self.batch_size or len(signal.steps.unique()) > 1:
                    raise CallingConventionError(f"module {module_path!r} receives several steps as a single step")
                self._check_steps_share_weights(module, signal.node)
                node.sources = [self._retime_source(signal.to_source(last_steps))]
                node.shape = signal.node.shape
                node.fields, node.tensors = port_dynamics.build_section(frame_shape, node.shape)
            except (UnsupportedError, TaintedValueError) as error:
                node.sources = [Source(self._make_unsupported_signal(error).node)]

    def _retime_source(self, source: Source) -> Source:
        """Move a delay upstream of weights that the first step applies to zeros, so that it adds their bias too."""
        node, delay = source
        tensor_ids = map(id, node.tensors.values())
        skips_first_step = node.tensors and self._weight_ids_applied_to_constants.isdisjoint(tensor_ids)
        if not node.sources or node.op == "neuron" or (delay and skips_first_step):
            return source
        if source not in self._retimed_nodes:
            self._retimed_nodes[source] = retimed_node = replace(node) if delay else node
            retimed_node.sources = [
                self._retime_source(Source(operand.node, operand.delay + delay)) for operand in node.sources
            ]
        return Source(self._retimed_nodes[source])

    # Function interception

    def __torch_function__(
        self, func: Callable[..., TorchArgument], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        self._check_parameter_write(func, args[0] if args else None)
        has_weight = name in ("linear", "conv2d", "batch_norm") and len(args) > 1 and args[1] is not None
        if has_weight and args[0] not in self._provenance:
            self._weight_ids_applied_to_constants.add(id(self._intern_tensor(args[1])))
        if self._is_paused or name.startswith("new_") or name in FACTORY_FUNCTIONS:
            return func(*args, **kwargs)
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        traced_inputs = list(filter(self._is_traced, inputs))
        if name in ("dropout", "dropout2d") and traced_inputs:
            return self._trace_dropout(name, *args, **kwargs)
        if name == "batch_norm" and self.training and kwargs.get("training") is not None and args[1] is not None:
            if not (kwargs["training"] and kwargs["momentum"]):
                cause = "has frozen running statistics in training mode, and the imported model would update them"
                raise make_module_error(self._current_module_path, cause)
            kwargs = kwargs | {"training": False}
        result = func(*args, **kwargs)
        if name == "amax" and traced_inputs and len(tree_leaves(kwargs.get("dim", args[1:2]))) == 1:
            result = _select_first_maximum(*args, **kwargs)
        results = [x for x in tree_leaves(args[0] if name == "setitem" else result) if isinstance(x, Tensor)]
        if not traced_inputs:
            self._track_parameter_dependence(inputs[:1] if name in IDENTITY_FUNCTIONS else inputs, results)
            return result
        if self._try_record_value_read(func.__name__, args) or not results:
            return result
        try:
            if name in IDENTITY_FUNCTIONS:
                if args[0] is traced_inputs[0]:
                    self._provenance[result] = self._get_provenance(args[0]).clone()
            elif name in MOVEMENT_FUNCTIONS:
                if not (name in ("cat", "concat") and self._try_record_channel_concat(result, *args, **kwargs)):
                    self._propagate_provenance(name, func, args, kwargs, results)
            elif handler := getattr(self, f"on_{HANDLER_ALIASES.get(name, name)}", None):
                self.bind(results[0], handler(results[0], *args, **kwargs))
            else:
                self._get_signal(traced_inputs[0])  # an error upstream takes precedence
                raise UnsupportedError(f"uses {name}, which is unsupported")
        except (UnsupportedError, TaintedValueError, TypeError) as error:
            reason = UnsupportedError(f"uses {name} with unsupported arguments") if type(error) is TypeError else error
            for tensor in results:
                self.bind(tensor, self._make_unsupported_signal(reason))
        return result

    def _propagate_provenance(
        self, name: str, func: Callable[..., TorchArgument], args: Args, kwargs: Kwargs, results: list[Tensor]
    ) -> None:
        """Compute the provenance of `results` by applying the movement function `func` to that of its arguments."""
        provenance_args, provenance_kwargs = tree_map_only(Tensor, self._get_provenance, (args, kwargs))
        provenance_result = (Tensor.reshape if name == "view" else func)(*provenance_args, **provenance_kwargs)
        for tensor, provenance in zip(results, tree_leaves(provenance_result), strict=True):
            self._provenance[tensor] = provenance_args[0] if name == "setitem" else provenance

    def _trace_dropout(self, name: str, input: Tensor, p: float = 0.5, training: bool = True, **kwargs: bool) -> Tensor:
        """Replace a call of `dropout` or `dropout2d`. The parameters after `name` mirror those of the function."""
        if not (kwargs.get("train", training) and p):
            return input
        if not self.training:
            error = UnsupportedError("has a dropout that is active in eval mode")
            return self.bind(input.view_as(input), self._make_unsupported_signal(error))
        return self._record_dropout(input, p, per_channel=name == "dropout2d" and input.dim() > 2, resample=True)

    def _record_dropout(self, x: Tensor, rate: float, *, per_channel: bool, resample: bool) -> Tensor:
        """Return a view of `x` that is bound to a dropout node."""
        if not rate or x not in self._provenance:
            return x
        fields: SpecFields = {"rate": float(rate)} | ({"mask_per": "channel"} if per_channel else {})
        try:
            if per_channel:
                self._check_spatial_layout(x)
            signal = self._record_unary_op("dropout", x, None, fields)
            self._dropout_call_counts[signal.node] += 1
            # A multi-step tensor gets a new mask at each step. One call on a static input applies one mask to all.
            is_multi_step = signal.steps[0] != STATIC_STEP and len(signal.steps) > self.batch_size
            if resample and (is_multi_step or self._dropout_call_counts[signal.node] > 1):
                signal.node.fields["resample"] = True
        except (UnsupportedError, TaintedValueError) as error:
            signal = self._make_unsupported_signal(error)
        return self.bind(x.view_as(x), signal)


def _select_first_maximum(input: Tensor, dim: int | list[int], keepdim: bool = False) -> Tensor:
    """Compute `amax` along one axis with the imported model's subgradient, which goes to the first of equal maxima."""
    return input.max(tree_leaves(dim)[0], keepdim).values
