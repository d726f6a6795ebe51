"""Loading and validation of sweep files, and conversion to and from the stored sweep definition."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NotRequired, Self, TypedDict

from hybridc.errors import Diagnostic, InputError
from hybridc.graph import load_spec
from hybridc.migrations import migrate_stored_spec
from hybridc.spec import Spec
from hybridc.spec.load import PATH_FIELDS
from hybridc.spec.parsing.document import Document, find_key, format_field_path, format_suggestion, normalize_key
from hybridc.spec.parsing.validation import validate_partially
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping, YamlValue
from hybridc.sweeping.config.candidate import CandidateBuilder, flatten_settings
from hybridc.sweeping.config.overrides import SEARCH_SHORTHAND_KEYS, apply_override, list_set_sections
from hybridc.sweeping.config.pruning import prune_space
from hybridc.sweeping.config.schema import COST_METRICS, STATIC_METRICS, SweepSpec
from hybridc.sweeping.config.space import Point, Template, iterate_dimensions, join_path, parse_space

SYNONYMS = {"operations": "ops", "latency_ms": "latency"}
SYNONYMS |= {direction + suffix: direction for direction in ("min", "max") for suffix in ("imize", "imise")}

type SweepSource = str | PathLike[str] | Mapping[str, YamlValue]
"""The path of a sweep file, or its parsed content."""


class SweepDefinition(TypedDict):
    """The content of sweep.json."""

    name: str
    sweep: YamlMapping
    """The sections of the sweep file, except `spec` and `set`."""
    base: YamlMapping
    pruned: bool
    split_digest: NotRequired[str]


@dataclass(frozen=True)
class Sweep:
    """A validated sweep.

    Stage indices start at 0: first the entries of `search.stages`, then the full stage, then the finalists' stage.
    """

    name: str
    config: SweepSpec
    base: Spec
    """The spec with the `set` section applied."""
    space: dict[str, Template]
    document: Document
    pruned: bool = True
    """Whether the cases that overrides left empty were removed from the space."""

    @property
    def metric(self) -> str:
        return self.base.task.metric

    @property
    def has_finite_space(self) -> bool:
        return all(dimension.size < math.inf for dimension in iterate_dimensions(self.space))

    @property
    def full_stage(self) -> int:
        """The index of the stage that trains a candidate without a stage's overrides."""
        return len(self.config.search.stages)

    @property
    def stages(self) -> range:
        """The indices of all stages."""
        has_finalist_stage = self.config.search.finalists is not None and not self.base.convert
        return range(self.full_stage + 1 + has_finalist_stage)

    def get_seed_count(self, stage: int) -> int:
        """Return the number of seeds with which each trial of `stage` is trained."""
        search = self.config.search
        return search.finalists.seeds if search.finalists and stage > self.full_stage else search.repeats

    def build_candidate(self, point: Point) -> Spec:
        """Return the spec of a previously sampled `point`."""
        return CandidateBuilder(lambda name, dimension: point[name]).build_spec(self.base, self.space)

    def build_stage_spec(self, candidate: Spec, stage: int) -> Spec:
        """Return the spec that a candidate is trained with in one stage.

        Args:
            candidate: The result of `build_candidate`.
            stage: The index of the stage whose overrides are applied.
        """
        search = self.config.search
        if stage == self.full_stage:
            return candidate
        if stage < self.full_stage:
            return load_spec(candidate, flatten_settings(search.stages[stage].set))
        assert search.finalists
        # Finalists use new seeds: the seeds of the search would reproduce the selection bias.
        finalist_defaults = {"data.limit": None, "train.seed": candidate.train.seed + search.repeats}
        return load_spec(candidate, finalist_defaults | flatten_settings(search.finalists.set))

    def to_dict(self) -> SweepDefinition:
        """Return the definition that sweep.json stores, without `split_digest`."""
        sections = self.config.model_dump(mode="json", exclude={"spec", "set"})
        base = self.base.model_dump(mode="json", by_alias=True)
        return {"name": self.name, "sweep": sections, "base": base, "pruned": self.pruned}

    @classmethod
    def from_dict(cls, definition: Mapping[str, YamlValue]) -> Self:
        """Validate a stored `definition`, which has the keys of `SweepDefinition`, and rebuild its sweep."""
        document = Document.from_mapping(definition["sweep"] | {"spec": ""})
        config = SweepSpec.model_validate(document.data)
        base = load_spec(migrate_stored_spec(definition["base"]))
        space = parse_space(document, grid=False)
        return cls(definition["name"], config, base, space, document, pruned=definition["pruned"])


def load_sweep(source: SweepSource, overrides: Mapping[str, YamlValue] | None = None, *, prune: bool = True) -> Sweep:
    """Load and validate a sweep.

    Args:
        source: The path of a sweep file, or its parsed content.
        overrides: Values by dotted path. A path outside the sections of a sweep file refers to the spec.
        prune: Whether to remove the cases that `overrides` leave empty from the space.

    Raises:
        InputError: With a diagnostic for each error in the sweep or in its base spec.
    """
    document = Document.from_mapping(source) if isinstance(source, Mapping) else Document.from_file(Path(source))
    if document.get_value("backbone") and not document.get_value("spec"):
        remedy = "Train it with `hybridc train`, or name it under `spec:` in a sweep; `hybridc init` copies examples."
        raise InputError(Diagnostic("expected a sweep file, got a network spec", remedy, document.file))
    _normalize_sections(document)
    if document.file:
        _resolve_paths(document, document.file.parent)
    original_space = copy.deepcopy(document.get_value("space"))
    for path, value in (overrides or {}).items():
        apply_override(document, path, value)
    if prune:
        prune_space(document.get_value("space"), original_space)
    _resolve_paths(document, Path.cwd())
    _normalize_metric_names(document)
    config = validate_partially(SweepSpec, document, {("spec",): "", ("space",): {"train.seed": [0]}})
    if config is None:
        document.raise_if_invalid()
    assert config is not None
    space = parse_space(document, grid=config.search.sampler == "grid")
    settings = flatten_settings(config.set)
    _validate_space_paths(document, space)
    if any(map(_is_conversion_path, (*space, *settings))):
        settings = {"convert": {}} | settings
        for path in space:
            if not _is_conversion_path(path):
                cause = "has no effect, because a sweep over conversion settings trains no trial"
                document.report_error(("space", path), cause, "Sweep only fields of convert.")
    base = None if document.has_error("spec") else _load_base_spec(document, config.spec, settings)
    if base and "objectives" not in config.model_fields_set:
        metric = base.task.metric
        config = config.model_copy(update={"objectives": {metric: base.task.scores[metric], "ops": "min"}})
    if base:
        _validate_metric_names(document, config, base)
        _validate_stage_settings(document, base)
    document.raise_if_invalid()
    assert base is not None
    return Sweep(document.file.stem if document.file else base.name, config, base, space, document, pruned=prune)


def relocate_diagnostic(diagnostic: Diagnostic, document: Document, section: FieldPath) -> Diagnostic:
    """Attribute an error in a spec to the line of the sweep file that sets the field, if there is such a line.

    Args:
        diagnostic: An error in a spec. One that already has a line number is returned unchanged.
        document: The sweep file.
        section: The path of the `space` or `set` section that was applied to the spec.
    """
    label, _, cause = diagnostic.cause.removeprefix("cannot override ").partition(": ")
    error_keys = label.removesuffix(" (overridden)").split(".")
    for path in document.get_value(*section) or ():
        key_pairs = zip(join_path("", path).split("."), error_keys, strict=False)
        if diagnostic.line is None and all(key == error_key for key, error_key in key_pairs):
            return document.make_diagnostic((*section, path), cause, diagnostic.remedy)
    return diagnostic


def _is_conversion_path(path: str) -> bool:
    return join_path("", path).startswith("convert")


def _load_base_spec(document: Document, spec_path: Path, settings: YamlMapping) -> Spec | None:
    # The spec of a run that is to be converted replaces the spec that the sweep names.
    path = Path(settings["convert.run"], "spec.yaml") if settings.get("convert.run") else spec_path
    if not path.is_file():
        remedy = "Specify the spec's path relative to this file."
        document.report_error(("spec",), f"file {path} does not exist", remedy)
        return None
    try:
        return load_spec(path, settings)
    except InputError as error:
        document.diagnostics += [
            relocate_diagnostic(diagnostic, document, ("set",)) for diagnostic in error.diagnostics
        ]
        return None


def _resolve_paths(document: Document, base_directory: Path) -> None:
    """Make every file path in `document` absolute, including those in choices and cases."""

    def resolve_entry(entry: YamlValue, field: str) -> YamlValue:
        if isinstance(entry, list):
            return [resolve_entry(option, field) for option in entry]
        if isinstance(entry, str) and field in ("spec", *PATH_FIELDS):
            return os.path.normpath(base_directory.absolute() / os.path.expanduser(entry))  # noqa: PTH111
        if not isinstance(entry, dict):
            return entry
        for key, child in entry.items():
            name = normalize_key(key)
            if name == "cases" and isinstance(child, dict):
                entry[key] = {label: resolve_entry(case, "") for label, case in child.items()}
            else:
                entry[key] = resolve_entry(child, field if name == "choice" else join_path(field, name))
        return entry

    for section in (("space",), *list_set_sections(document)):
        resolve_entry(document.get_value(*section), "")
    if (key := find_key(document.data, "spec")) in document.data:
        document.data[key] = resolve_entry(document.data[key], "spec")


def _normalize_sections(document: Document) -> None:
    """Remove null sections, whose lines are all commented out, and move `SEARCH_SHORTHAND_KEYS` into `search`."""
    for key, value in list(document.data.items()):
        if value is None:
            del document.data[key]
    search = document.data.setdefault(find_key(document.data, "search"), {})
    for key in SEARCH_SHORTHAND_KEYS:
        if key in document.data and isinstance(search, dict) and key not in search:
            search[key] = document.data.pop(key)


def _normalize_metric_names(document: Document) -> None:
    """Replace the synonyms of metric names and directions in `objectives` and `constraints`."""
    for section in (find_key(document.data, name) for name in ("objectives", "constraints")):
        if not isinstance(entries := document.data.get(section), dict):
            continue
        for key, value in list(entries.items()):
            del entries[key]  # every entry is reinserted, which preserves the order
            name = SYNONYMS.get(normalize_key(key), normalize_key(key))
            if name in entries:
                document.report_error((section, key), f"duplicate metric {name}", "Remove one of the two entries.")
            entries[name] = SYNONYMS.get(normalize_key(value), value)


def _validate_metric_names(document: Document, config: SweepSpec, base: Spec) -> None:
    valid_names = [*base.task.scores, *(metric.kind for metric in base.train.metrics), *COST_METRICS, *STATIC_METRICS]
    for section in ("objectives", "constraints"):
        for name in getattr(config, section):
            if name not in valid_names:
                cause = f"is not a metric of task {base.task.kind}"
                document.report_error((section, name), cause, format_suggestion(name, valid_names))


def _validate_space_paths(document: Document, space: Mapping[str, Template]) -> None:
    for path in space:
        if join_path("", path) == "train.device":
            cause = "cannot be swept, because Ray assigns each trial's device"
            document.report_error(("space", path), cause, "Move it under `set`.")
        for section in list_set_sections(document):
            if join_path("", path) in flatten_settings(document.get_value(*section)):
                cause = f"is also fixed under `{format_field_path(section)}`"
                document.report_error(("space", path), cause, "Remove one of the two entries.")


def _validate_stage_settings(document: Document, base: Spec) -> None:
    for section in list_set_sections(document):
        try:
            if section != ("set",):
                load_spec(base, flatten_settings(document.get_value(*section)))
        except InputError as error:
            document.diagnostics += [
                relocate_diagnostic(diagnostic, document, section) for diagnostic in error.diagnostics
            ]
