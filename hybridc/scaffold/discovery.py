"""Inference of the task and its fields from a dataset directory, for `hybridc init` and `hybridc inspect`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hybridc import plugins
from hybridc.data.events import Progress
from hybridc.data.inspection.statistics import DatasetStatistics, compute_dataset_statistics
from hybridc.data.labelling import SUBJECT_COLUMN_FIELD, Labeller
from hybridc.data.parsing.columns import ReaderOptions
from hybridc.errors import Diagnostic, InputError, escape_control_characters
from hybridc.scaffold.spec import format_spec
from hybridc.spec import Spec
from hybridc.spec.load import read_spec
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue
from hybridc.spec.task import DEFAULT_KIND

MAX_REPORTED_CASE_VARIANTS = 5


@dataclass(frozen=True)
class DiscoveredDataset:
    """The result of `discover_dataset`."""

    spec: Spec
    """A spec for reading the dataset. All sections except `task` and `data` are placeholders."""
    labeller: Labeller
    fields: YamlMapping
    """The inferred fields and the user's overrides, by dotted path."""


def discover_dataset(
    directory: Path, reader_options: ReaderOptions, overrides: Mapping[str, YamlValue], progress: Progress | None = None
) -> DiscoveredDataset:
    """Infer the task from the label files of a dataset, and open it without a spec.

    Args:
        directory: The dataset directory.
        reader_options: Options for decoding the recordings.
        overrides: Values of `data` and `task` fields by dotted path. They take precedence over inferred values.
        progress: Passed to the task's `Labeller`.
    """
    if not directory.is_dir():
        raise InputError(Diagnostic("no such directory", "Specify the dataset directory.", directory))
    if invalid_paths := [path for path in overrides if not path.startswith(("data.", "task."))]:
        cause = f"{invalid_paths[0]} does not affect how data is read"
        raise InputError(Diagnostic(cause, "Set fields of `data` or `task`."))
    task_fields = _infer_task_fields(directory, reader_options, overrides)
    fields = {f"task.{name}": value for name, value in task_fields.items()} | dict(overrides)
    data_fields = {name: value for name, value in vars(reader_options).items() if value is not None}
    data_fields |= {"path": str(directory), "fit": "stretch"}
    if reader_options.raster:
        data_fields["raster"] = dict(reader_options.raster)
    placeholder_spec = {"input": {"size": 64, "steps": 1}, "backbone": {"family": "densenet"}, "data": data_fields}
    spec, document = read_spec(placeholder_spec, fields)
    document.raise_if_invalid()
    return DiscoveredDataset(spec, spec.task.load_component("labels")(spec, None, progress), fields)


def _infer_task_fields(
    directory: Path, reader_options: ReaderOptions, overrides: Mapping[str, YamlValue]
) -> YamlMapping:
    """Return the `task` fields, including `kind`, of the first task that recognizes the labels."""
    user_fields = {path.removeprefix("task."): value for path, value in overrides.items() if path.startswith("task.")}
    if SUBJECT_COLUMN_FIELD in overrides:
        column = overrides[SUBJECT_COLUMN_FIELD]
        user_fields[SUBJECT_COLUMN_FIELD] = None if column is None else str(column) or "auto"
    if "kind" in user_fields:
        kinds = [user_fields["kind"]]
    else:  # the default task accepts any directory, so it is tried last
        kinds = sorted(plugins.TASKS, key=lambda kind: kind == DEFAULT_KIND)
    for kind in kinds:
        labeller_class = plugins.resolve_reference(plugins.TASKS[str(kind)].labels)
        if (task_fields := labeller_class.infer_task_fields(directory, reader_options, user_fields)) is not None:
            return {"kind": kind, **task_fields}
    remedy = "Omit task.kind to infer it from the labels."
    raise InputError(Diagnostic(f"found no labels for task {kinds[-1]!r}", remedy, directory))


def generate_spec(
    directory: Path,
    name: str,
    data_path: str,
    reader_options: ReaderOptions,
    overrides: Mapping[str, YamlValue],
    progress: Progress | None = None,
) -> tuple[str, DatasetStatistics]:
    """Generate an initial spec for a dataset.

    Args:
        directory: The dataset directory.
        name: The spec's `name`.
        data_path: The spec's `data.path`: `directory` as an absolute path, or relative to the spec file.
        reader_options: Options for decoding the recordings.
        overrides: Values of `data` and `task` fields by dotted path.
        progress: Callback for reading progress.

    Returns:
        The spec as YAML, and the statistics from which it was derived.
    """
    dataset = discover_dataset(directory, reader_options, overrides, progress)
    labeller, data = dataset.labeller, dataset.spec.data
    # The letters a and A are two classes, but Wave and wave are more likely two spellings of one.
    diagnostics = [variant.to_diagnostic() for variant in labeller.catalog.case_variants if len(variant.name) > 1]
    if diagnostics and not overrides.keys() & {"task.classes", "data.classes"}:
        raise InputError(*diagnostics[:MAX_REPORTED_CASE_VARIANTS])
    statistics = compute_dataset_statistics(labeller, data.sensor, progress=progress)
    text = format_spec(statistics, labeller, name, data_path, ReaderOptions.from_spec(data), dataset.fields)
    comments = [f"# {' '.join(escape_control_characters(note).split())}\n" for note in labeller.catalog.notes]
    return text + "".join(comments), statistics
