"""Loads a spec and checks that it describes a valid network."""

from collections.abc import Mapping
from pathlib import Path

from hybridc.graph.build import build_graph, compute_shortest_delay
from hybridc.spec import Spec
from hybridc.spec.load import read_spec
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.spec.plugin_checks import check_plugins


def load_spec(
    source: str | Path | Mapping[str, YamlValue] | Spec,
    overrides: Mapping[str, YamlValue] | None = None,
    *,
    stored: bool = False,
) -> Spec:
    """Load a spec, and validate its fields, its plug-ins and its graph.

    Args:
        source: The path of a YAML file, unvalidated fields, or a spec.
        overrides: Values by dotted path.
        stored: Whether `source` belongs to a stored run. Such a spec keeps the behavior of its format version, and its
            plug-ins need not be registered until they are used.

    Raises:
        InputError: With a diagnostic for every error found.
    """
    spec, document = read_spec(source, overrides, stored=stored)
    if spec.input.frames:
        steps = spec.input.frames + compute_shortest_delay(spec)
        spec = spec.model_copy(update={"input": spec.input.model_copy(update={"steps": steps})})
    if not stored:
        check_plugins(spec.train, spec.head, spec.data, document)
    build_graph(spec, document)
    return spec
