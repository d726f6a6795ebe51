"""The allowlists of spec fields that may be overridden on a trained run."""

from collections.abc import Mapping

from hybridc.errors import Diagnostic, InputError
from hybridc.graph import load_spec
from hybridc.graph.overrides import check_override_effect
from hybridc.runs import stored
from hybridc.spec import Spec

_PREPROCESSING_FIELDS = (
    "fit",
    "sensor",
    "infer_sensor",
    "clean",
    "clean_rule",
    "latest_start_ms",
    "min_events",
    "allow_empty_windows",
    "start_ms",
    "time_origin",
    "time_unit",
    "columns",
    "camera",
    "camera_column",
    "raster",
)
_DATASET_FIELDS = (
    "dataset",
    "path",
    "layout",
    "extended_layouts",
    "check_duration",
    "classes",
    "split",
    "label_time_unit",
    "label_origin",
    "options",
)

# Thresholds and time constants are excluded: the weights file stores them, for the training's time step.
_INFERENCE_FIELDS = (
    *(f"data.{name}" for name in _PREPROCESSING_FIELDS),
    *("input.size", "input.steps", "input.duration_ms", "outputs", "stream"),
    *("neuron.reset", "backbone.edges", "backbone.precision", "backbone.quantize"),
)


def get_loading_fields(spec: Spec) -> tuple[str, ...]:
    """Return the dotted field paths that `hybridc.load` may override in `spec`."""
    return (*get_inference_fields(spec), *(f"task.{name}" for name in spec.task.evaluation_fields))


def get_inference_fields(spec: Spec) -> tuple[str, ...]:
    """Return the dotted field paths that `hybridc run` may override in `spec`."""
    return (*_INFERENCE_FIELDS, *(f"task.{name}" for name in spec.task.inference_fields))


def get_evaluation_fields(spec: Spec) -> tuple[str, ...]:
    """Return the dotted field paths that `hybridc eval` may override in `spec`."""
    return (
        *(f"data.{name}" for name in _PREPROCESSING_FIELDS + _DATASET_FIELDS),
        *(f"task.{name}" for name in spec.task.evaluation_fields),
    )


def apply_run_overrides(spec: Spec, overrides: Mapping[str, object] | None, allowed_fields: tuple[str, ...]) -> Spec:
    """Return a trained run's spec with overrides applied.

    Args:
        spec: The run's spec.
        overrides: Values by dotted field path.
        allowed_fields: The dotted paths of the fields and sections that may change.

    Raises:
        InputError: If another field would change, or an override has no effect.
    """
    if not overrides:
        return spec
    new_spec = load_spec(spec, overrides)
    differences = stored.iterate_differences(spec.model_dump(by_alias=True), new_spec.model_dump(by_alias=True))
    prefixes = tuple(f"{field_path}." for field_path in allowed_fields)
    if rejected_paths := [field_path for field_path, _, _ in differences if not f"{field_path}.".startswith(prefixes)]:
        remedy = f"Train a new run with this value. Fields that can be set: {', '.join(dict.fromkeys(allowed_fields))}."
        raise InputError(Diagnostic(f"{', '.join(rejected_paths[:5])} cannot change after training", remedy))
    for field_path in overrides:
        check_override_effect(spec, [new_spec], field_path)
    return new_spec
