"""Matches the rows of an output layer to those of a source run by class name or output name."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.model import Model
from hybridc.runs import Run

MAX_LISTED_NAMES = 10


@runtime_checkable
class NamedRows(Protocol):
    """An `Output` in which each parameter row belongs to one class or output."""

    def get_row_keys(self, names: Sequence[str]) -> list[tuple[str | int, ...]] | None:
        """Return a unique key for each index of the parameters' first dimension, or None without such parameters.

        Args:
            names: The names of the classes or outputs, in order.
        """


def match_output_rows(
    model: Model, names: Sequence[str], source: Run, weights: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """Return `weights` with the output layer's rows in the order of `names`, and notes for the user.

    Args:
        model: The target model. A row whose name is missing from `source` keeps its value in `model`.
        names: The names of the target's classes or outputs.
        source: The source run.
        weights: The `state_dict` of `source`.

    Raises:
        InputError: If the names differ and the output layer has no named rows.
    """
    source_names, notes = list(source.class_names), []
    if source.has_default_names and len(names) == len(source_names) and set(names) != set(source_names):
        notes.append(f"The outputs of {source.path} have no names; they are used in the order {_format_names(names)}.")
        source_names = list(names)
    output = model.graph.head.output
    row_keys = source_keys = None
    if isinstance(output, NamedRows) and not model.has_custom_head and source.spec.task.kind == model.spec.task.kind:
        row_keys, source_keys = output.get_row_keys(names), output.get_row_keys(source_names)
    if row_keys is None or source_keys is None:
        if source_names != list(names):
            cause = (
                f"the run's outputs are {_format_names(source_names)}, not {_format_names(names)}, "
                "and cannot be matched"
            )
            remedy = "Set data.classes to the same classes in the same order, or use train.backbone_from."
            raise InputError(Diagnostic(cause, remedy, source.path))
        return dict(weights), notes

    source_indices = {key: index for index, key in enumerate(source_keys)}
    target_rows = [index for index, key in enumerate(row_keys) if key in source_indices]
    source_rows = [source_indices[row_keys[index]] for index in target_rows]
    matched_weights = dict(weights)
    prefix = f"head.{output.emit_source(model.spec.task).attribute}."
    for key, tensor in model.state_dict().items():
        if not key.startswith(prefix) or key not in weights:
            continue
        if tensor.shape[:1] != (len(row_keys),):  # a detector's prior sizes, which are tuned to the new data
            matched_weights[key] = tensor
        elif weights[key].shape == (len(source_keys), *tensor.shape[1:]):
            matched_weights[key] = tensor.to("cpu", copy=True)
            matched_weights[key][target_rows] = weights[key][source_rows]
    if new_names := [name for name in names if name not in source_names]:
        notes.append(
            f"The output layer is newly initialized for {_format_names(new_names)}: "
            f"{source.path} has {_format_names(source_names)}."
        )
    return matched_weights, list(map(escape_control_characters, notes))


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (", ..." if len(names) > MAX_LISTED_NAMES else "")
