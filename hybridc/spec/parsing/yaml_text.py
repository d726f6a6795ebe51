"""Parses YAML with line numbers, size limits and strict scalar resolution, and serializes it.

PyYAML is used only as an event parser. Its scalar resolvers follow YAML 1.1, in which `on` is a boolean, `1e-3` is a
string and `1:30` is 90. They are global, so replacing them would affect every other user of PyYAML in the process.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hybridc.errors import Diagnostic, InputError

MAX_BYTES = 1_000_000
MAX_NESTING = 32
MAX_VALUES = 100_000  # Counted after alias expansion.

FieldPath = tuple[str | int, ...]
"""The keys and list indices that lead from the root of a document to a value."""
type YamlValue = Any
"""Unvalidated YAML data: a scalar, or a list or dict of such values."""
type YamlMapping = dict[str, YamlValue]
type _ParserEvent = Any
"""An event of `yaml.parse`, whose attributes depend on its class."""

_KEYWORD_VALUES = {"": None, "~": None, "null": None, "true": True, "false": False}
# A number with a leading zero remains a string, so a layer can be named 01 and a numeric field parses 010 as decimal.
_INTEGER_PATTERN = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT_PATTERN = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")


def _resolve_scalar(text: str) -> str | int | float | bool | None:
    """Convert an unquoted scalar to its value."""
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if _FLOAT_PATTERN.fullmatch(text):
        return float(text)
    return _KEYWORD_VALUES.get(text.lower(), text)


def _get_line_number(event: _ParserEvent) -> int:
    return event.start_mark.line + 1


@dataclass
class _Node:
    value: YamlValue  # A scalar, or a list or dict of nodes.
    line: int
    size: int = 1  # The number of values in the subtree.
    height: int = 1


class _Composer:
    """Composes parser events into a tree of nodes, and enforces `MAX_NESTING` and `MAX_VALUES`."""

    def __init__(self, text: str | bytes, file: Path | None) -> None:
        self.events = yaml.parse(text, Loader=yaml.BaseLoader)
        self.file = file
        self.anchors: dict[str, _Node] = {}
        self.value_count = 0
        self.diagnostics: list[Diagnostic] = []  # One for each duplicate key.

    def make_error(self, cause: str, remedy: str, line: int) -> InputError:
        return InputError(*self.diagnostics, Diagnostic(cause, remedy, self.file, line))

    def compose_document(self) -> _Node:
        roots = [
            self._compose_node(next(self.events), 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        root, *extra_roots = [node for node in roots if node.value is not None] or [_Node(None, 1)]
        if extra_roots:
            raise self.make_error("found a second YAML document", "Use one document per file.", extra_roots[0].line)
        return root

    def _compose_node(self, event: _ParserEvent, depth: int) -> _Node:
        line = _get_line_number(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                cause = f"alias *{event.anchor} is undefined or recursive"
                raise self.make_error(cause, "Define the anchor first, or quote a string that starts with *.", line)
            node = self.anchors[event.anchor]
            self._count_values(node.size, depth + node.height, line)
            return node
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self.make_error(f"YAML tag {event.tag!r} is not supported", "Remove the tag.", line)
        self._count_values(1, depth + 1, line)
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(event.value if event.style or event.tag else _resolve_scalar(event.value), line)
        else:
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            value = self._compose_mapping(depth + 1) if is_mapping else self._compose_sequence(depth + 1)
            children = value.values() if isinstance(value, dict) else value
            height = max((child.height for child in children), default=0)
            node = _Node(value, line, 1 + sum(child.size for child in children), 1 + height)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _count_values(self, value_count: int, depth: int, line: int) -> None:
        """Add `value_count` to the total, and raise if the total or `depth` exceeds its limit."""
        self.value_count += value_count
        if depth > MAX_NESTING:
            raise self.make_error(f"nesting exceeds the limit of {MAX_NESTING} levels", "Flatten the file.", line)
        if self.value_count > MAX_VALUES:
            cause = f"the file exceeds the limit of {MAX_VALUES:,} values after alias expansion"
            raise self.make_error(cause, "Use fewer values or aliases.", line)

    def _compose_sequence(self, depth: int) -> list[_Node]:
        items = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.append(self._compose_node(event, depth))
        return items

    def _compose_mapping(self, depth: int) -> dict[str, _Node]:
        entries: dict[str, _Node] = {}
        merged_entries: dict[str, _Node] = {}
        while not isinstance(key := next(self.events), yaml.MappingEndEvent):
            line = _get_line_number(key)
            if not isinstance(key, yaml.ScalarEvent):
                remedy = "Write `name: value`, and quote a name that starts with *."
                raise self.make_error("mapping key is not a scalar", remedy, line)
            node = self._compose_node(next(self.events), depth)
            if key.value == "<<" and not key.style:
                for parent in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(parent.value, dict):
                        raise self.make_error("merge key `<<` expects a mapping", "Use the alias of a mapping.", line)
                    merged_entries = parent.value | merged_entries
            elif key.value in entries:
                cause = f"duplicate key {key.value!r}; it first appears on line {entries[key.value].line}"
                self.diagnostics.append(Diagnostic(cause, "Remove or rename one of the two.", self.file, line))
            else:
                entries[key.value] = _Node(node.value, line, node.size, node.height)
        return merged_entries | entries


def _construct_value(node: _Node, field_path: FieldPath, line_numbers: dict[FieldPath, int]) -> YamlValue:
    """Convert `node` to Python data, and record the line of each value in `line_numbers`."""
    line_numbers[field_path] = node.line
    if isinstance(node.value, dict):
        return {key: _construct_value(child, (*field_path, key), line_numbers) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_construct_value(child, (*field_path, index), line_numbers) for index, child in enumerate(node.value)]
    return node.value


def parse_yaml(text: str | bytes, file: Path | None = None) -> tuple[YamlValue, dict[FieldPath, int], list[Diagnostic]]:
    """Parse one YAML document. Mapping keys are always strings.

    Args:
        text: The YAML source.
        file: The file that diagnostics refer to.

    Returns:
        The data, the line number of each value, and a diagnostic for each duplicate key.

    Raises:
        InputError: If `text` is not valid YAML or exceeds a size limit.
    """
    if len(text) > MAX_BYTES:
        cause = f"the file is larger than the limit of {MAX_BYTES:,} bytes"
        raise InputError(Diagnostic(cause, "Check that the path refers to a spec or sweep file.", file))
    composer = _Composer(text, file)
    try:
        root = composer.compose_document()
    except yaml.MarkedYAMLError as error:
        marks = {mark.line + 1: mark for mark in (error.context_mark, error.problem_mark) if mark}
        # repr() makes tabs and no-break spaces visible.
        snippets = [f"line {line} has {(mark.get_snippet(0) or '').splitlines()[0]!r}" for line, mark in marks.items()]
        cause = f"not valid YAML: {'; '.join([str(error.problem), *snippets])}"
        remedy = "Indent with spaces, not tabs; close each bracket and quote; put an ASCII space after each colon."
        raise composer.make_error(cause, remedy, max(marks)) from None
    except yaml.reader.ReaderError as error:
        cause = f"the file is not UTF-8 text: {error.reason} at position {error.position}"
        raise InputError(Diagnostic(cause, "Save it as plain text in UTF-8.", file)) from None
    line_numbers: dict[FieldPath, int] = {}
    return _construct_value(root, (), line_numbers), line_numbers, composer.diagnostics


class _Dumper(yaml.SafeDumper):
    """Quotes strings that `_resolve_scalar` would convert, and emits no aliases."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else None if _resolve_scalar(data) == data else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(data: YamlValue) -> str:
    """Serialize `data` so that both `parse_yaml` and other YAML parsers read it back unchanged.

    Args:
        data: Nested dicts, lists and scalars. The order of keys is preserved.
    """
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
