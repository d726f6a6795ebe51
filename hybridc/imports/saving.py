"""Writes a run directory for a model that was imported or compiled rather than trained by hybridc."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from hybridc.errors import HybridcError
from hybridc.model import Model
from hybridc.runs import Origin, Run, lock_output_directory, stored
from hybridc.runs.run import METRICS_FILE, ORIGIN_FILE, WEIGHTS_FILE, get_default_names, serialize_tensors


def save(model: Model, out: str | PathLike[str], class_names: Sequence[str] | None = None) -> Run:
    """Write a model's spec and weights as a run, for `load`, `eval`, `run`, `export` and train.weights_from.

    Args:
        model: A model from `from_torch` or `compile`, without a custom head.
        out: The output directory, which must not contain a run.
        class_names: Names of the classes or regression outputs, in order. The default is the names of the run from
            which the model was loaded, or else "0", "1" and so on.
    """
    if not isinstance(model, Model):
        raise HybridcError(
            f"model has type {type(model).__name__}; expected a model from hybridc.from_torch or hybridc.compile"
        )
    if model.has_custom_head:
        raise HybridcError("cannot save a model with a custom head; expected the head that its spec defines")
    task = model.spec.task
    count_field = "classes" if hasattr(task, "classes") else "outputs"
    expected_count = getattr(task, count_field, 0)
    if class_names is None:
        class_names = model.class_names or getattr(task, "columns", None) or get_default_names(expected_count)
    names = tuple(map(str, class_names))
    if not len(names) == len(set(names)) == expected_count:
        raise HybridcError(
            f"the model has {expected_count} {count_field}, but class_names is {list(names)}; "
            f"expected {expected_count} distinct names"
        )
    run = Run(Path(out))
    with lock_output_directory(run.path, ORIGIN_FILE, resume=None):
        run.write_definition(model.spec, Origin(class_names=names, split_digest=""))
        stored.write_json(run.path / METRICS_FILE, {"epochs": 0, "finished": True})
        stored.write_bytes(run.path / WEIGHTS_FILE, serialize_tensors(model.state_dict()))
    return run
