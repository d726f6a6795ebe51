"""Construction of a candidate spec from one point of a search space."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from hybridc.errors import Diagnostic
from hybridc.graph import get_edge_names, load_spec
from hybridc.spec.model import Spec
from hybridc.spec.parsing.yaml_text import YamlMapping, YamlValue
from hybridc.sweeping.config.space import Choice, Point, Range, Template, iterate_dimensions, join_path

EDGES_PATH = "backbone.edges"

type SuggestFunction = Callable[[str, Range | Choice], YamlValue]
"""Maps a unique parameter name and its dimension to a value of the range or to the label of an option."""


class CandidateBuilder:
    """Builds one candidate spec. The dimensions nested in an option are sampled only if that option is selected.

    A parameter's name is its dotted path followed by a branch suffix, which lists the labels of the enclosing options.

    Args:
        suggest_value: Called once for each sampled dimension.
    """

    def __init__(self, suggest_value: SuggestFunction) -> None:
        self._suggest_value = suggest_value
        self.point: Point = {}
        self.values: YamlMapping = {}
        """The values of `point`, keyed by dotted path without the branch suffix."""
        self.diagnostics: list[Diagnostic] = []
        """Edge patterns without a match. Such a pattern is an error only if it matches in no candidate."""
        self._overrides: YamlMapping = {}
        self._edge_patterns: list[tuple[str, Template, str]] = []

    def build_spec(self, base: Spec, space: Mapping[str, Template]) -> Spec:
        """Sample a point and return its spec.

        Args:
            base: The spec to which the sampled values are applied.
            space: The result of `parse_space`.

        Raises:
            InputError: If the sampled values give an invalid spec.
        """
        self._add_overrides("", dict(space), "")
        spec = load_spec(base, self._overrides)
        if not self._edge_patterns:
            return spec
        # Patterns are expanded last, because the edges depend on the other fields. An exact edge name takes precedence.
        edges = list(get_edge_names(spec))
        for path, template, branch in self._edge_patterns:
            pattern, _, field = path.removeprefix(f"{EDGES_PATH}.").partition(".")
            matches = [edge for edge in edges if fnmatchcase(edge, pattern.replace(" ", ""))]
            if not matches:
                remedy = f"The edges are {', '.join(edges[:30])}."
                self.diagnostics.append(Diagnostic(f"{path}: matches no edge", remedy))
            for edge in matches:
                if (edge_path := join_path(f"{EDGES_PATH}.{edge}", field)) not in self._overrides:
                    self._add_overrides(edge_path, template, branch)
        return load_spec(base, self._overrides)

    def _add_overrides(self, path: str, template: Template, branch: str) -> None:
        if isinstance(template, dict) and _should_merge(path, template):
            for key, child in template.items():
                self._add_overrides(join_path(path, key), child, branch)
        elif path.startswith(f"{EDGES_PATH}.") and "*" in path and any(iterate_dimensions(template)):
            self._edge_patterns.append((path, template, branch))
        elif isinstance(template, Choice):
            option, branch = self._select_option(path, template, branch)
            self._add_overrides("" if template.is_cases else path, option, branch)
        else:
            self._overrides[path] = self._resolve_template(path, template, branch)

    def _resolve_template(self, path: str, template: Template, branch: str) -> YamlValue:
        if isinstance(template, Range):
            return self._sample_dimension(path, template, branch)
        if isinstance(template, Choice):
            return self._resolve_template(path, *self._select_option(path, template, branch))
        if isinstance(template, dict):
            return {key: self._resolve_template(join_path(path, key), child, branch) for key, child in template.items()}
        if isinstance(template, list):
            return [self._resolve_template(join_path(path, index), item, branch) for index, item in enumerate(template)]
        return template

    def _select_option(self, path: str, choice: Choice, branch: str) -> tuple[Template, str]:
        """Return the sampled option and the branch suffix of the dimensions inside it."""
        label = self._sample_dimension(path, choice, branch)
        return choice.options[label], f"{branch} ({label})"

    def _sample_dimension(self, path: str, dimension: Range | Choice, branch: str) -> YamlValue:
        value = self._suggest_value(path + branch, dimension)
        value = dimension.round_value(value) if isinstance(dimension, Range) else value
        self.point[path + branch] = self.values[path] = value
        return value


def flatten_settings(settings: Mapping[str, YamlValue]) -> YamlMapping:
    """Convert the `settings` of a `set` section to overrides by dotted path, merging mappings as a space does."""
    builder = CandidateBuilder(lambda name, dimension: None)
    builder._add_overrides("", dict(settings), "")
    return builder._overrides


def _should_merge(path: str, mapping: YamlMapping) -> bool:
    """Return whether `mapping` is merged into the section at `path`, field by field.

    It replaces the section instead if it is empty, has a `kind`, lists layers, or defines a neuron's equations.
    """
    replaces_section = (
        not mapping or "kind" in mapping or path.endswith(".layers") or (path.endswith(".model") and "step" in mapping)
    )
    return not path or not replaces_section
