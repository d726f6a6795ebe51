"""The pydantic schema of a network spec, and its loading from YAML with line-numbered diagnostics."""

from hybridc.spec.load import dump_spec
from hybridc.spec.model import Spec
from hybridc.spec.parsing.document import parse_overrides

__all__ = ["Spec", "dump_spec", "parse_overrides"]
