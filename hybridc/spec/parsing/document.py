"""An unvalidated spec or sweep with its line numbers, overrides and diagnostics, and helpers to match its keys."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hybridc.errors import Diagnostic, InputError
from hybridc.spec.parsing.yaml_text import MAX_BYTES, MAX_NESTING, FieldPath, YamlMapping, YamlValue, parse_yaml

MAX_DIAGNOSTICS = 100


def normalize_key(key: object) -> str:
    """Normalize case, Unicode form and separators, so that `Batch-Size` becomes `batch_size`.

    Args:
        key: A key or option. Other types are converted to a string.
    """
    return re.sub(r"[- ]", "_", unicodedata.normalize("NFKC", str(key)).strip().casefold())


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that is most similar to `name` or starts with it, or None.

    Args:
        name: A possibly misspelled name.
        candidates: The valid names.
    """
    candidates_by_key = {normalize_key(candidate): candidate for candidate in candidates}
    query = normalize_key(name)[:100]
    matches = difflib.get_close_matches(query, candidates_by_key, n=1)
    matches = matches or [key for key in candidates_by_key if key.startswith(query)]
    return candidates_by_key[matches[0]] if matches else None


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return the remedy for an unknown name: the correction of a typo, or else the list of candidates.

    Similarity alone does not make a typo: `plif` does not suggest `lif`.

    Args:
        name: The unknown name.
        candidates: The valid names. At most 20 are listed.
    """
    names = list(candidates)
    if (match := find_closest_name(name, names)) and _is_typo(normalize_key(name)[:100], normalize_key(match)):
        return f"Did you mean {match!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if names[20:] else '.'}" if names else "Remove it."


def _is_typo(name: str, candidate: str) -> bool:
    match_count = sum(block.size for block in difflib.SequenceMatcher(None, name, candidate).get_matching_blocks())
    mismatch_count = max(len(name), len(candidate)) - match_count
    max_mismatch_count = 1 if len(candidate) < 10 else 2
    return candidate.startswith(name) or (name[0] == candidate[0] and mismatch_count <= max_mismatch_count)


def format_field_path(field_path: FieldPath) -> str:
    """Return a field path in dotted notation, such as `head.stacks.0`.

    Args:
        field_path: The keys and indices to join.
    """
    return ".".join(map(str, field_path))


def find_key(mapping: Mapping[str, object], key: str) -> str:
    """Return the key of `mapping` that equals `key` after normalization, or `key` if there is none.

    Args:
        mapping: Unvalidated fields.
        key: The key to look up. An exact match takes precedence.
    """
    if key in mapping:
        return key
    return next((candidate for candidate in mapping if normalize_key(candidate) == normalize_key(key)), key)


def _copy_as_yaml(value: object, depth: int = 0) -> YamlValue:
    """Deep-copy `value`, converting mappings to dicts with string keys and tuples to lists."""
    if depth > MAX_NESTING:
        raise InputError(Diagnostic(f"nesting exceeds the limit of {MAX_NESTING} levels", "Flatten the mapping."))
    if isinstance(value, Mapping):
        return {str(key): _copy_as_yaml(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_as_yaml(item, depth + 1) for item in value]
    return value


def _iterate_field_paths(value: YamlValue, field_path: FieldPath) -> Iterator[FieldPath]:
    yield field_path
    for key, child in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        yield from _iterate_field_paths(child, (*field_path, key))


def parse_overrides(assignments: Iterable[str] | None) -> YamlMapping:
    """Parse `--set` arguments, so that `["train.lr=1e-3"]` becomes `{"train.lr": 0.001}`.

    Args:
        assignments: Strings of the form `dotted.path=value`, where the value is YAML.

    Raises:
        InputError: If an assignment is malformed, or replaces a section that a previous one has modified.
    """
    overrides: YamlMapping = {}
    for assignment in assignments or ():
        path, separator, text = assignment.partition("=")
        remedy = "Write it as --set train.lr=1e-3 or --set 'input.size=[34, 34]'."
        if not (separator and path.strip()):
            raise InputError(Diagnostic(f"--set {assignment}: expected the form a.b=value", remedy))
        try:
            value, _, diagnostics = parse_yaml(text)
        except InputError as error:
            diagnostics = list(error.diagnostics)
        if diagnostics:
            raise InputError(Diagnostic(f"--set {path}: {diagnostics[0].cause}", remedy))
        path = path.strip()
        if child_paths := [key for key in overrides if normalize_key(key).startswith(f"{normalize_key(path)}.")]:
            raise InputError(Diagnostic(f"--set {path} would undo --set {child_paths[0]}", "Reverse their order."))
        overrides[path] = value
    return overrides


@dataclass
class Document:
    """Unvalidated YAML data that accumulates diagnostics, so that all errors can be raised together.

    Attributes:
        data: The root mapping. Overrides and validation modify it in place.
        file: The file that `data` was read from, if any.
        line_numbers: The line of each value in `file`.
        diagnostics: The errors reported so far.
        overridden_paths: The values that come from overrides, and thus have no line number.
        error_paths: The values that are invalid.
    """

    data: YamlMapping
    file: Path | None = None
    line_numbers: dict[FieldPath, int] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    overridden_paths: set[FieldPath] = field(default_factory=set)
    error_paths: set[FieldPath] = field(default_factory=set)

    @classmethod
    def from_file(cls, file: str | Path) -> "Document":
        """Read a document from a YAML file.

        Args:
            file: The path of the file. `~` is expanded.

        Raises:
            InputError: If the file cannot be read or parsed, or does not contain a mapping.
        """
        file = Path(file).expanduser()
        try:
            with file.open("rb") as stream:
                text = stream.read(MAX_BYTES + 1)
        except OSError as error:
            cause = f"the file cannot be read: {error.strerror}"
            raise InputError(Diagnostic(cause, "Specify the path of a YAML file.", file)) from None
        data, line_numbers, diagnostics = parse_yaml(text, file)
        if not isinstance(data, dict):
            cause = "the file is empty" if data is None else "expected a mapping of `key: value` lines"
            raise InputError(Diagnostic(cause, "Run `hybridc init` to copy example files.", file, line_numbers[()]))
        return cls(data, file, line_numbers, diagnostics)

    @classmethod
    def from_mapping(cls, data: Mapping[str, YamlValue]) -> "Document":
        """Create a document without a file or line numbers.

        Args:
            data: The root mapping, which is deep-copied.
        """
        return cls(_copy_as_yaml(data))

    def get_value(self, *field_path: str | int) -> YamlValue:
        """Return the value at `field_path`, or None if it does not exist.

        Args:
            *field_path: Keys, which are matched after normalization, and list indices.
        """
        value: YamlValue = self.data
        for key in field_path:
            if isinstance(value, dict):
                value = value.get(find_key(value, str(key)))
            elif isinstance(value, list) and str(key).isdecimal() and int(key) < len(value):
                value = value[int(key)]
            else:
                return None
        return value

    def apply_overrides(self, overrides: Mapping[str, YamlValue] | None) -> None:
        """Set values in `data`, creating missing sections. An invalid path adds a diagnostic.

        Args:
            overrides: Values by dotted path. A number in a path is a zero-based list index.
        """
        for path, value in (overrides or {}).items():
            self._set_value(path.split("."), _copy_as_yaml(value))

    def _set_value(self, keys: list[str], value: YamlValue) -> None:
        parent: YamlValue = self.data
        field_path: FieldPath = ()
        for raw_key in keys:
            if len(keys) > MAX_NESTING or not isinstance(parent, dict | list):
                cause = f"{format_field_path(field_path) or 'the spec'} has no such field"
                return self._reject_override(keys, cause, "Shorten the path.")
            if isinstance(parent, dict):
                key: YamlValue = find_key(parent, raw_key)
                parent.setdefault(key, None)
            elif raw_key.isdecimal() and int(raw_key) < len(parent):
                key = int(raw_key)
            else:
                cause = f"{format_field_path(field_path)} is a list of {len(parent)} items"
                return self._reject_override(keys, cause, "Use a zero-based index, or set the entire list.")
            field_path = (*field_path, key)
            if len(field_path) == len(keys):
                parent[key] = value
            elif parent[key] is None:
                parent[key] = {}
                self.overridden_paths.add(field_path)
            parent = parent[key]
        return self.overridden_paths.add(field_path)

    def _reject_override(self, keys: list[str], cause: str, remedy: str) -> None:
        self.diagnostics.append(Diagnostic(f"cannot override {'.'.join(keys)}: {cause}", remedy, self.file))

    def rename_key(self, field_path: FieldPath, new_key: str) -> None:
        """Rename a key, preserving the line numbers and override marks of its subtree.

        Args:
            field_path: The path that ends in the key to rename.
            new_key: The replacement of that key.
        """
        parent = self.get_value(*field_path[:-1])
        parent[new_key] = parent.pop(field_path[-1])
        depth = len(field_path)

        def rename_path(path: FieldPath) -> FieldPath:
            return (*field_path[:-1], new_key, *path[depth:]) if path[:depth] == field_path else path

        for path in _iterate_field_paths(parent[new_key], field_path):
            if path in self.line_numbers:
                self.line_numbers[rename_path(path)] = self.line_numbers.pop(path)
        self.overridden_paths = set(map(rename_path, self.overridden_paths))

    def make_diagnostic(self, field_path: FieldPath, cause: str, remedy: str) -> Diagnostic:
        """Create a diagnostic on the line of a value or of its nearest ancestor. An overridden value has no line.

        Args:
            field_path: The path of the invalid value, which prefixes `cause`.
            cause: The description of the error.
            remedy: The instruction that fixes it.
        """
        prefixes = [field_path[:length] for length in range(len(field_path), -1, -1)]
        is_overridden = any(prefix in self.overridden_paths for prefix in prefixes)
        lines = (self.line_numbers[prefix] for prefix in prefixes if prefix in self.line_numbers)
        line = None if is_overridden else next(lines, None)
        label = format_field_path(field_path) + (" (overridden)" if is_overridden else "")
        return Diagnostic(f"{label}: {cause}" if label else cause, remedy, self.file, line)

    def report_error(self, field_path: FieldPath, cause: str, remedy: str) -> None:
        """Mark a value as invalid and add its diagnostic.

        Args:
            field_path: The path of the invalid value.
            cause: The description of the error.
            remedy: The instruction that fixes it.
        """
        self.error_paths.add(field_path)
        self.add_diagnostic(self.make_diagnostic(field_path, cause, remedy))

    def add_diagnostic(self, diagnostic: Diagnostic) -> None:
        """Record a diagnostic without marking a value as invalid.

        Args:
            diagnostic: The diagnostic to append.

        Raises:
            InputError: If the document now has `MAX_DIAGNOSTICS` diagnostics.
        """
        self.diagnostics.append(diagnostic)
        if len(self.diagnostics) >= MAX_DIAGNOSTICS:
            cause = f"validation stopped after {MAX_DIAGNOSTICS} errors"
            truncation_notice = Diagnostic(cause, "Fix these errors and try again.", self.file)
            raise InputError(*self.diagnostics[:MAX_DIAGNOSTICS], truncation_notice)

    def has_error(self, *field_path: str | int) -> bool:
        """Return whether a value or one of its descendants is invalid, so that dependent checks can be skipped.

        Args:
            *field_path: The path of the value.
        """
        return any(path[: len(field_path)] == field_path for path in self.error_paths)

    def raise_if_invalid(self) -> None:
        """Raise an `InputError` with the distinct diagnostics in line order, if there are any."""
        if self.diagnostics:
            raise InputError(*sorted(dict.fromkeys(self.diagnostics), key=lambda diagnostic: diagnostic.line or 0))
