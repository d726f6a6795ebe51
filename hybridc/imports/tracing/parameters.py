"""Analyzes how the tensors of a traced graph derive from the trainable parameters of the original network."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from hybridc.imports.builder.nodes import Node, make_module_error
from hybridc.imports.tracing.errors import UnsupportedError

# Names of autograd nodes, without the suffix "Backward<n>".
_LAYOUT_OPS = {"Alias", "Clone", "Permute", "ReshapeAlias", "Squeeze", "T", "ToCopy", "Transpose"}
_LAYOUT_OPS |= {"UnsafeView", "Unsqueeze", "View"}
_MASK_OPS = {"MaskedFill", "Mul", "Where"}


def make_computed_tensor_error(name: str) -> UnsupportedError:
    """Return the error for a weight or bias that is a function of trainable parameters.

    Args:
        name: Name of the tensor within its layer.
    """
    return UnsupportedError(
        f"has a {name} that is computed from trainable parameters (for example by a parametrization, weight norm, "
        "spectral norm or quantization), and the imported model would train the result instead"
    )


def find_leaves(tensor: Tensor) -> list[Tensor]:
    """Return the leaf tensors that accumulate the gradient of a tensor.

    Args:
        tensor: The root of the autograd graph to search.
    """
    return [node.variable for node in _list_autograd_nodes(tensor) if hasattr(node, "variable")]


def is_masked_parameter(name: str, tensor: Tensor) -> bool:
    """Return whether a tensor is a trainable parameter with some elements masked to zero.

    Args:
        name: Name of the tensor within its layer. Only "weight" may be masked.
        tensor: The tensor that the layer uses in its forward pass.

    Raises:
        UnsupportedError: Unless `tensor` is a constant, a parameter in any layout, or a masked weight.
    """
    if tensor.grad_fn is None:
        return False
    operations = [node for node in _list_autograd_nodes(tensor) if not hasattr(node, "variable")]
    op_names, leaves = {node.name().partition("Backward")[0] for node in operations}, find_leaves(tensor)
    if len(leaves) == 1 and op_names <= _LAYOUT_OPS | _MASK_OPS:
        # Vector-Jacobian products map the mask and the values of `tensor` back to the layout of the parameter.
        (mask,), (values,) = (
            torch.autograd.grad(tensor, leaves, vector, retain_graph=True)
            for vector in (torch.ones_like(tensor), tensor.detach())
        )
        is_copy = values.equal(leaves[0] * mask) and values.count_nonzero() == tensor.count_nonzero()
        if is_copy and ((mask == 1) | ((mask == 0) & (name == "weight"))).all():
            return bool(mask.count_nonzero() < tensor.numel())
    raise make_computed_tensor_error(name)


def mark_frozen_tensors(nodes: Iterable[Node], trained_parameters: Collection[Tensor]) -> None:
    """Set the fields `frozen` and `learn` so that the imported model trains the same tensors as the original.

    Args:
        nodes: The nodes to update in place.
        trained_parameters: The parameters of the original network that receive a gradient.
    """
    trained_ids = set(map(id, trained_parameters))

    def is_trained(node: Node, name: str) -> bool:
        return name in node.tensors and not trained_ids.isdisjoint(map(id, find_leaves(node.tensors[name])))

    for node in nodes:
        if "learn" in node.fields:
            node.fields["learn"] = [name for name in node.fields["learn"] if is_trained(node, name)]
        elif node.op in ("conv", "linear", "norm"):
            names = [name for name in ("weight", "bias") if name in node.tensors or node.op == "norm"]
            if frozen_names := [name for name in names if not is_trained(node, name)]:
                node.fields["frozen"] = frozen_names


def check_parameters_map_one_to_one(
    network: nn.Module, nodes: Iterable[Node], trained_parameters: Collection[Tensor]
) -> None:
    """Reject a trained parameter that is not used by exactly one node, or that has a post-accumulate-grad hook.

    Args:
        network: The original network.
        nodes: All nodes of its traced graph.
        trained_parameters: The parameters of `network` that receive a gradient.
    """
    users_by_id: dict[int, list[Node]] = {id(parameter): [] for parameter in trained_parameters}
    for node in nodes:
        for leaf in (leaf for tensor in node.tensors.values() for leaf in find_leaves(tensor)):
            users_by_id.get(id(leaf), []).append(node)
    for name, parameter in network.named_parameters():
        if (users := users_by_id.get(id(parameter))) is None:
            continue
        module_path, _, attribute = name.rpartition(".")
        user_paths = list(dict.fromkeys(node.module_path for node in users))
        if not users:
            cause = f"trains the parameter {attribute!r}, which has no counterpart in the imported model"
            raise make_module_error(module_path, cause)
        if len(user_paths) > 1:
            cause = f"shares the parameter {name!r} with module {user_paths[1]!r}; tied parameters are unsupported"
            raise make_module_error(user_paths[0], cause, "Use a separate copy in each module.")
        if len(users) > 1 and users[0].op == "neuron":
            cause = (
                f"has both its spikes and its voltage read, so the imported model would train two copies of {name!r}"
            )
            remedy = "Select its spikes with `output`, or freeze that parameter."
            raise make_module_error(user_paths[0], cause, remedy)
        if len(users) > 1:
            cause = f"is used twice in a step, so the imported model would train two copies of {name!r}"
            raise make_module_error(user_paths[0], cause, "Use a separate module for each call.")
        if parameter._post_accumulate_grad_hooks:
            raise make_module_error(
                module_path, f"has a post-accumulate-grad hook on {attribute!r}", "Remove the hook."
            )


def _list_autograd_nodes(tensor: Tensor) -> list[torch.autograd.graph.Node]:
    nodes = [torch.autograd.graph.get_gradient_edge(tensor).node] if tensor.requires_grad else []
    visited = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in visited:
                visited.add(parent)
                nodes.append(parent)
    return nodes
