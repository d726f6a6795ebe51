"""Implementations of a hybridc backbone in SpikingJelly and snnTorch, optimized for speed.

The peers share the model's parameters and head, so both sides compute the same outputs and gradients.
"""

import torch
from spikingjelly.activation_based.neuron import BaseNode, LIFNode
from spikingjelly.activation_based.surrogate import ATan
from torch.nn import functional

from hybridc.formulas import SourceWriter, make_symbol
from hybridc.formulas.expression import FUNCTIONS
from hybridc.graph.passes.lowering import lower_backbone
from hybridc.neurons import INPUT

SETUPS = ("sj-step", "sj-multi", "sj-compiled", "snntorch")
GPU_SETUPS = ("sj-fused", "sj-fused-nchw", "sj-fused-compiled", "sj-compiled")
TORCH_FUNCTIONS = {name: getattr(torch, name, None) for name in FUNCTIONS}


def compile_formulas(formulas, names, functions):
    """Return `formulas` as a Python function of the symbols `names`, which torch.compile can trace."""
    arguments = {symbol: f"x{index}" for index, symbol in enumerate(names)}
    writer = SourceWriter({}, arguments)
    lines = [*writer.emit_assignments(formulas), f"return {', '.join(map(writer.format_expression, formulas))},"]
    scope = dict(functions)
    exec("\n    ".join([f"def evaluate({', '.join(arguments.values())}):", *lines]), scope)
    return scope["evaluate"]


def build_spike_function(neuron):
    surrogate_gradient = compile_formulas(
        [neuron.surrogate], [make_symbol("excess"), make_symbol("threshold")], TORCH_FUNCTIONS
    )

    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(context, excess, threshold):
            context.save_for_backward(excess, threshold)
            return (excess > 0).float()

        @staticmethod
        def backward(context, gradient):
            return gradient * surrogate_gradient(*context.saved_tensors)[0], None

    return lambda excess, threshold: Spike.apply(excess, threshold)  # older torch.compile cannot trace `apply` itself


class FormulaNode(BaseNode):
    """A custom SpikingJelly node, since its LIFNode decays the reset value and has no learnable threshold."""

    def __init__(self, neuron, layer):
        super().__init__(v_reset=None)
        spike = build_spike_function(neuron)

        def fire(excess):
            return spike(excess, layer.threshold) if torch.is_grad_enabled() else (excess > 0).float()

        names = [
            INPUT,
            *map(make_symbol, neuron.state),
            *(make_symbol(parameter.name) for parameter in neuron.parameters),
        ]
        self.update = compile_formulas([neuron.output, *neuron.updates], names, TORCH_FUNCTIONS | {"fire": fire})
        self.values = [(getattr(layer, parameter.name), parameter.per_channel) for parameter in neuron.parameters]

    def single_step_functional_forward(self, inputs, states, **_):
        values = [value[:, None, None] if per_channel else value for value, per_channel in self.values]
        spike, *states = self.update(inputs[0], *states, *values)
        return (spike,), tuple(states)


def build_fused_cell(parameters):
    """Return SpikingJelly's multi-step kernel. Its reset decays, so its spikes differ slightly at equal cost."""
    node = LIFNode(1 / (1 - parameters.beta.item()), False, parameters.threshold.item(), None, ATan(), step_mode="m")
    return node.multi_step_functional_forward


def build_snntorch_cell(neuron, parameters):
    import snntorch

    spike, is_synaptic = build_spike_function(neuron), "current" in neuron.state
    options = {"spike_grad": lambda excess: spike(excess, parameters.threshold)}
    cell = snntorch.Synaptic(0.5, 0.5, **options) if is_synaptic else snntorch.Leaky(0.5, **options)
    for field in ("threshold", "beta", "alpha") if is_synaptic else ("threshold", "beta"):
        delattr(cell, field)
        setattr(cell, field, getattr(parameters, field))

    def step(inputs, states):
        spikes, *states = cell(inputs[0], *states)
        return (spikes,), tuple(states)

    return step


class Peer:
    """A backbone in another library. Calling it returns the spike counts of one interval that spans all steps.

    Args:
        model: The hybridc model whose parameters the peer shares.
        setup: An element of `SETUPS` or `GPU_SETUPS`.
        micro_batch_size: The number of samples that run together.
    """

    def __init__(self, model, setup, micro_batch_size):
        self.graph, self.setup, self.micro_batch_size = lower_backbone(model.graph.backbone), setup, micro_batch_size
        self.neurons = {layer.name: layer.neuron for layer in model.graph.backbone.layers}
        self.layers = {layer.name: model.backbone.layers[layer.name] for layer in self.graph.layers}
        self.is_fused = setup.startswith("sj-fused")
        self.memory_format = torch.contiguous_format if setup.endswith("nchw") else torch.channels_last
        for module in self.layers.values():
            module.to(memory_format=self.memory_format)
        self.cells, self.device = {}, model.backbone.layers[self.graph.output.name].weight.device
        for layer in self.graph.layers:
            neuron = self.neurons[layer.name]
            if setup == "snntorch" and neuron.model == "lif":
                self.cells[layer.name] = build_snntorch_cell(neuron, self.layers[layer.name])
            elif self.is_fused:
                self.cells[layer.name] = build_fused_cell(self.layers[layer.name])
            else:
                node = FormulaNode(neuron, self.layers[layer.name])
                is_multi_step = setup == "sj-multi"
                self.cells[layer.name] = (
                    node.multi_step_functional_forward if is_multi_step else node.single_step_functional_forward
                )
        self.update = (
            torch.compile(self._update_layers, dynamic=False, fullgraph=True)
            if setup == "sj-compiled"
            else self._update_layers
        )
        self.fold_parameters()
        self.run = self._run_layer_by_layer if self.is_fused or setup == "sj-multi" else self._run_step_by_step
        if setup == "sj-fused-compiled":
            self.run = torch.compile(self.run, dynamic=False, fullgraph=True)

    def __call__(self, x):
        self.fold_parameters()
        x = x.reshape(*x.shape[:2], *self.graph.input_shape)
        return torch.cat([self.run(micro_batch) for micro_batch in x.split(self.micro_batch_size)])[:, None]

    def fold_parameters(self):
        """Fold norms into the weights, and expand learned delays to temporal kernels as in DCLS, once per batch."""
        self.tensors = {
            name: (module.effective_weight(), module.effective_bias()) for name, module in self.layers.items()
        }

    def create_initial_state(self, batch):
        def make_zeros(shape, *, requires_grad=True):
            # If the initial state requires a gradient, as later states do, torch.compile needs only one graph.
            tensor = torch.zeros(batch, *shape, device=self.device).contiguous(memory_format=self.memory_format)
            needs_grad = requires_grad and torch.is_grad_enabled() and not self.is_fused
            return tensor.requires_grad_() if needs_grad else tensor

        delay_buffers = {
            name: [make_zeros(shape, requires_grad=name != "input") for _ in range(self.graph.ring_lengths[name])]
            for name, shape in self.graph.shapes.items()
        }
        states = {layer.name: tuple(make_zeros(layer.shape) for _ in layer.neuron.state) for layer in self.graph.layers}
        return delay_buffers, states

    def step(self, frame, state):
        delay_buffers, states = state
        spikes, states = self.update(
            frame.contiguous(memory_format=self.memory_format), delay_buffers, states, self.tensors
        )
        delay_buffers = {name: [spikes[name], *steps[:-1]] if steps else [] for name, steps in delay_buffers.items()}
        return spikes[self.graph.output.name], (delay_buffers, states)

    def _compute_drive(self, layer, sources, weight, bias):
        x = torch.cat(sources, 1) if len(sources) > 1 else sources[0]
        if layer.op == "max_pool":
            return functional.max_pool2d(x, layer.kernel, layer.stride, layer.padding)
        if layer.op == "linear":
            return functional.linear(x.flatten(1), weight.flatten(1), bias)[:, :, None, None]
        return functional.conv2d(x, weight, bias, layer.stride, layer.padding, 1, layer.groups)

    def _update_layers(self, frame, delay_buffers, states, tensors):
        spikes, next_states = {"input": frame}, {}
        for layer in self.graph.layers:
            sources = [
                delay_buffers[edge.source][edge.delay - 1] if edge.delay else spikes[edge.source]
                for edge in layer.edges
            ]
            drive = self._compute_drive(layer, sources, *tensors[layer.name])
            (spikes[layer.name],), next_states[layer.name] = self.cells[layer.name]((drive,), states[layer.name])
        return spikes, next_states

    def _run_step_by_step(self, x):
        state, counts = self.create_initial_state(len(x)), 0
        for frame in x.unbind(1):
            spikes, state = self.step(frame, state)
            counts = counts + spikes
        return counts

    def _run_layer_by_layer(self, x):
        batch, steps = x.shape[:2]
        _, states = self.create_initial_state(batch)
        spikes = {"input": x.transpose(0, 1).flatten(0, 1).contiguous(memory_format=self.memory_format)}
        delayed_spikes = {}

        def get_delayed_spikes(edge):
            source, shift = spikes[edge.source], min(edge.delay, steps) * batch
            if not shift:
                return source
            if (edge.source, shift) not in delayed_spikes:
                delayed_spikes[edge.source, shift] = torch.cat([torch.zeros_like(source[:shift]), source[:-shift]])
            return delayed_spikes[edge.source, shift]

        for layer in self.graph.layers:
            sources = [get_delayed_spikes(edge) for edge in layer.edges]
            drive = self._compute_drive(layer, sources, *self.tensors[layer.name]).unflatten(0, (steps, batch))
            output = drive
            if layer.neuron.state:
                inputs = (drive if self.is_fused else UnboundSteps(drive),)
                (output,), _ = self.cells[layer.name](inputs, states[layer.name])
            spikes[layer.name] = output.flatten(0, 1).contiguous(memory_format=self.memory_format)
        return spikes[self.graph.output.name].unflatten(0, (steps, batch)).sum(0)


class UnboundSteps:
    """A sequence of steps from one `unbind`. Indexing the tensor would make the backward pass quadratic in steps."""

    def __init__(self, sequence):
        self.shape, self.steps = sequence.shape, sequence.unbind()

    def __getitem__(self, step):
        return self.steps[step]
