"""Validates a document against a pydantic model, and converts pydantic's errors to diagnostics."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hybridc.errors import Diagnostic
from hybridc.spec.parsing.document import (
    Document,
    find_closest_name,
    format_field_path,
    format_suggestion,
    normalize_key,
)
from hybridc.spec.parsing.yaml_text import FieldPath, YamlValue

_MAX_ATTEMPTS = 12
# The description of the expected value for each of pydantic's error types.
_EXPECTED_VALUES = {
    "model_type": "a mapping such as {key: value}",
    "dict_type": "a mapping such as {key: value}",
    "tuple_type": "a list such as [a, b]",
    "list_type": "a list such as [a, b]",
    "int_type": "an integer",
    "int_parsing": "an integer, without a unit or separators",
    "int_from_float": "an integer",
    "float_type": "a number",
    "float_parsing": "a number, with a decimal point and without a unit",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "string_type": "a string, in quotes if it would parse as another type",
}


def validate_partially[Model: BaseModel](
    model: type[Model], document: Document, placeholders: Mapping[FieldPath, YamlValue] | None = None
) -> Model | None:
    """Report and remove each invalid value, and validate the remainder so that later checks can still run.

    Keys and options that match a valid one after `normalize_key` are corrected without a diagnostic.

    Args:
        model: The pydantic model of the document's root.
        document: The data to validate, which is modified in place and receives the diagnostics.
        placeholders: Substitutes for required values that are missing or invalid.

    Returns:
        The validated model, or None if the remainder is still invalid after `_MAX_ATTEMPTS` attempts.
    """
    corrected_paths: set[FieldPath] = set()
    for _ in range(_MAX_ATTEMPTS):
        try:
            return model.model_validate(document.data)
        except ValidationError as validation_error:
            details = validation_error.errors(include_url=False)
        errors = [(_locate_error(document.data, error), error) for error in details]
        # This is a list, and not a generator, so that every value is normalized in one attempt.
        was_normalized = [_normalize_value(model, document, path, error) for path, error in errors]
        if any(was_normalized):
            continue
        for path, error in errors:
            if intended_key := _find_intended_key(model, document, path, error):
                corrected_paths.add((*path[:-1], intended_key))
        for path, error in errors:
            # Skip errors that are consequences of one that has been reported.
            if path not in corrected_paths and not document.has_error(*path):
                diagnostic = document.make_diagnostic(path, *_describe_error(model, path, error))
                document.add_diagnostic(_add_formula_line(diagnostic, error))
        for path, error in sorted(dict(errors).items(), key=lambda item: item[1]["type"] != "extra_forbidden"):
            if error["type"] != "missing" or document.get_value(*path) is None:
                _remove_invalid_value(model, document, path, error, placeholders or {})
    return None


def _add_formula_line(diagnostic: Diagnostic, error: ErrorDetails) -> Diagnostic:
    """Move a diagnostic to the offending line of a multi-line formula, which starts on the line below its key."""
    line = getattr(error.get("ctx", {}).get("error"), "line", None)
    if line is None or "\n" not in str(error["input"]):
        return diagnostic
    if diagnostic.line is None:
        return replace(diagnostic, cause=f"{diagnostic.cause} (line {line} of the formula)")
    return replace(diagnostic, line=diagnostic.line + line)


def _locate_error(data: YamlValue, error: ErrorDetails) -> FieldPath:
    """Return the path of `error` in `data`, without the components that unions and shorthands add to its `loc`."""
    field_path: FieldPath = ()
    for key in error["loc"]:
        if key in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            field_path, data = (*field_path, key), data[key]
    return (*field_path, error["loc"][-1]) if error["type"] == "missing" else field_path


def _iterate_union_members(annotation: object) -> Iterator[object]:
    if get_origin(annotation) is Annotated:
        yield from _iterate_union_members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _iterate_union_members(member)
    elif hasattr(annotation, "get_variants"):
        yield from annotation.get_variants()
    else:
        yield annotation


def _get_field_annotations(annotation: object) -> dict[str, object]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {info.alias or name: info.annotation for name, info in annotation.model_fields.items()}
    return {}


def get_field_types(model: type[BaseModel], field_path: FieldPath) -> list[object]:
    """Return the types that a value may have, with unions flattened.

    Args:
        model: The pydantic model of the document's root.
        field_path: The path of the value. Components that match no field, such as union tags, are skipped.
    """
    field_types: list[object] = [model]
    for key in field_path:
        annotations = [fields[str(key)] for fields in map(_get_field_annotations, field_types) if key in fields]
        annotations += [get_args(parent)[1] for parent in field_types if get_origin(parent) is dict]
        if isinstance(key, int):
            annotations += [get_args(parent)[0] for parent in field_types if get_origin(parent) in (list, tuple)]
        members = [member for annotation in annotations for member in _iterate_union_members(annotation)]
        field_types = members or field_types
    return field_types


def _get_valid_names(model: type[BaseModel], error: ErrorDetails) -> list[str]:
    """Return the keys or literal options that are valid at the location of `error`."""
    if error["type"] == "extra_forbidden":
        parent_types = get_field_types(model, error["loc"][:-1])
        return list(dict.fromkeys(key for parent in parent_types for key in _get_field_annotations(parent)))
    if error["type"] == "literal_error":
        literals = [member for member in get_field_types(model, error["loc"]) if get_origin(member) is Literal]
        return [str(option) for literal in literals for option in get_args(literal)]
    return []


def _find_intended_key(
    model: type[BaseModel], document: Document, field_path: FieldPath, error: ErrorDetails
) -> str | None:
    """Return the valid key that is closest to an unknown one, unless the section already contains it."""
    if error["type"] != "extra_forbidden":
        return None
    match = find_closest_name(str(field_path[-1]), _get_valid_names(model, error))
    return None if match in document.get_value(*field_path[:-1]) else match


def _normalize_value(model: type[BaseModel], document: Document, field_path: FieldPath, error: ErrorDetails) -> bool:
    """Canonicalize a key or option, or replace a null section with `{}`. Return whether `document` changed."""
    if not field_path or not isinstance(document.get_value(*field_path[:-1]), dict | list):
        return False
    parent, key = document.get_value(*field_path[:-1]), field_path[-1]
    if error["type"] == "model_type" and error["input"] is None:
        parent[key] = {}
        return True
    raw_name = key if error["type"] == "extra_forbidden" else error["input"]
    valid_names = _get_valid_names(model, error)
    matches = (name for name in valid_names if normalize_key(name) == normalize_key(raw_name) and name != raw_name)
    match = next(matches, None)
    if match is None or not isinstance(raw_name, str):
        return False
    if error["type"] == "extra_forbidden":
        if match in parent or key not in parent:
            return False
        document.rename_key(field_path, match)
    elif document.get_value(*field_path) == raw_name:
        parent[key] = match
    else:
        return False
    return True


def _describe_error(model: type[BaseModel], field_path: FieldPath, error: ErrorDetails) -> tuple[str, str]:
    """Return the cause and the remedy of `error`."""
    error_type, value_repr = error["type"], reprlib.repr(error["input"])
    if error_type == "extra_forbidden":
        return "unknown key", format_suggestion(str(field_path[-1]), _get_valid_names(model, error))
    if error_type == "literal_error":
        return f"unknown value {value_repr}", format_suggestion(str(error["input"]), _get_valid_names(model, error))
    if error_type == "missing":
        return "is missing", f"Add it to {format_field_path(field_path[:-1]) or 'the file'}."
    if error_type == "value_error":  # Validators raise ValueError("cause\nremedy").
        cause, _, remedy = str(error["ctx"]["error"]).partition("\n")
        return cause, remedy or "Correct the value."
    if error_type in _EXPECTED_VALUES:
        remedy = f"Write {_EXPECTED_VALUES[error_type]}."
    else:
        remedy = error["msg"].replace("Input", "It") + "."
    return ("has no value" if error["input"] is None else f"cannot be {value_repr}"), remedy


def _remove_invalid_value(
    model: type[BaseModel],
    document: Document,
    field_path: FieldPath,
    error: ErrorDetails,
    placeholders: Mapping[FieldPath, YamlValue],
) -> None:
    """Remove the value that caused `error`, replace it with its placeholder, or correct its misspelled key.

    An invalid list item removes the entire list, because shifting the indices would invalidate their line numbers.
    """
    if document.get_value(*field_path[:-1]) is None or not field_path:
        return
    if intended_key := _find_intended_key(model, document, field_path, error):
        document.rename_key(field_path, intended_key)
        return
    if error["type"] != "extra_forbidden":
        document.error_paths.add(field_path)
    if error["type"] == "missing" and field_path not in placeholders:
        field_path = field_path[:-1]
    while field_path and not isinstance(document.get_value(*field_path[:-1]), dict):
        field_path = field_path[:-1]
    if field_path and field_path in placeholders:
        document.get_value(*field_path[:-1])[field_path[-1]] = placeholders[field_path]
    elif field_path:
        document.get_value(*field_path[:-1]).pop(field_path[-1], None)
    if error["type"] != "extra_forbidden":
        document.error_paths.add(field_path)
