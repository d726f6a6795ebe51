"""Generation of the JSON Schemas of spec and sweep files, and of the Markdown field reference."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from hybridc import neurons, plugins
from hybridc.graph.ops import get_op_names
from hybridc.spec.layers import BaseLayerSpec, LayerSpec
from hybridc.spec.task import DEFAULT_KIND, Task

type CoreSchema = Any
"""A node of pydantic's core schema, whose keys depend on its `type`."""

MAX_DEFAULT_LENGTH = 40  # the field reference omits defaults of this length or longer

_BOUND_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPE_LABELS = {"boolean": "true, false", "object": "mapping", "array": "list"}


class _SchemaGenerator(GenerateJsonSchema):
    """Extends pydantic's schemas with the shorthands that the models' validators accept."""

    def field_title_should_be_set(self, schema: CoreSchema) -> bool:
        return False

    def function_before_schema(self, schema: CoreSchema) -> JsonSchemaValue:
        base_schema = super().function_before_schema(schema)
        match schema["function"]["function"].__name__:
            case "_parse_pair":
                return {"anyOf": [base_schema["prefixItems"][0], base_schema]}
            case "ensure_list":
                alternatives = base_schema.get("anyOf", [base_schema])
                list_schemas = [alternative for alternative in alternatives if "items" in alternative]
                return {"anyOf": [list_schemas[0]["items"], *alternatives]}
            case "_expand_name_shorthand":
                return {"anyOf": [{"type": ["string", "integer"]}, base_schema]}
            case "_convert_integer_to_string":
                return base_schema | {"type": ["string", "integer"]}
            case "_expand_boolean":
                return {"anyOf": [{"type": "boolean"}, *base_schema["anyOf"]]}
            case "_resolve_surrogate":
                names = list(neurons.SURROGATES)
                formula = {"type": "object", "properties": {"formula": {"type": "string"}}, "required": ["formula"]}
                return {"anyOf": [{"enum": names}, formula, *map(_build_surrogate_schema, names)]}
            case "_expand_value_shorthand":
                return {"anyOf": [{"type": ["number", "array"]}, base_schema]}
        return base_schema

    def model_schema(self, schema: CoreSchema) -> JsonSchemaValue:
        if schema["cls"] is Task:
            return _build_task_schema()
        json_schema = super().model_schema(schema)
        if issubclass(schema["cls"], BaseLayerSpec):
            json_schema["properties"]["op"]["enum"] = get_op_names(in_backbone=schema["cls"] is LayerSpec)
        if "anyOf" in json_schema:  # each alternative rejects its own unknown keys
            del json_schema["additionalProperties"]
            json_schema["anyOf"][-1]["additionalProperties"] = False
        return json_schema

    def generate_inner(self, schema: CoreSchema) -> JsonSchemaValue:
        # pydantic does not translate ge, gt, le and lt to JSON Schema keywords if a validator wraps the number.
        return {_BOUND_KEYWORDS.get(key, key): value for key, value in super().generate_inner(schema).items()}


def _build_surrogate_schema(kind: str) -> JsonSchemaValue:
    options = {name: {"type": "number", "default": value} for name, value in neurons.SURROGATES[kind].options.items()}
    return {"type": "object", "properties": {"kind": {"const": kind}, **options}, "additionalProperties": False}


def _build_task_schema() -> JsonSchemaValue:
    """Return the union of the fields of all tasks, with the allowed and required fields conditional on `kind`."""
    properties: JsonSchemaValue = {}
    conditionals = []
    for kind in plugins.TASKS:
        task_schema = plugins.TASKS[kind].model_json_schema(schema_generator=_SchemaGenerator)
        properties |= task_schema["properties"]
        condition = {"properties": {"kind": {"const": kind}}, "required": [] if kind == DEFAULT_KIND else ["kind"]}
        constraints = {
            "propertyNames": {"enum": list(task_schema["properties"])},
            "required": task_schema.get("required", []),
        }
        conditionals.append({"if": condition, "then": constraints})
    properties["kind"] |= {"enum": list(plugins.TASKS)}
    return {"type": "object", "properties": properties, "allOf": conditionals}


def build_json_schema(model: type[BaseModel]) -> JsonSchemaValue:
    """Return the JSON Schema of the files that `model` validates, including their shorthands."""
    schema = model.model_json_schema(schema_generator=_SchemaGenerator)
    return {"$schema": _SchemaGenerator.schema_dialect, **schema}


def format_field_reference(models: Mapping[str, type[BaseModel]]) -> str:
    """Return the Markdown text of docs/fields.md.

    Args:
        models: The root model of each kind of file, by the name of that kind.
    """
    lines = ["# Fields", "", "`hybridc schema --markdown` generates this page from the models that validate the files."]
    for kind, model in models.items():
        schema = build_json_schema(model)
        lines += ["", f"## {kind.capitalize()} fields", "", "| field | type | default | description |"]
        lines += ["|---|---|---|---|", *_iterate_field_rows(schema, schema["$defs"], "")]
    return "\n".join(lines) + "\n"


def _iterate_alternatives(schema: JsonSchemaValue, definitions: JsonSchemaValue) -> Iterator[JsonSchemaValue]:
    """Yield the non-null alternatives of `schema`, with references resolved and unions flattened."""
    if "$ref" in schema:
        yield from _iterate_alternatives(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    elif alternatives := schema.get("anyOf") or schema.get("oneOf"):
        for alternative in alternatives:
            yield from _iterate_alternatives(alternative, definitions)
    elif schema.get("type") != "null":
        yield schema


def _iterate_field_rows(section: JsonSchemaValue, definitions: JsonSchemaValue, prefix: str) -> Iterator[str]:
    for name, field in section["properties"].items():
        alternatives = list(_iterate_alternatives(field, definitions))
        if description := field.get("description"):
            default = "required" if name in section.get("required", ()) else field.get("default")
            type_text = "; ".join(dict.fromkeys(map(_format_type, alternatives)))
            cells = [f"`{prefix}{name}`", type_text, _format_default(default), " ".join(description.split())]
            yield f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"
        if name != "surrogate" and not (name == "neuron" and prefix):
            yield from _iterate_nested_rows(alternatives, definitions, prefix + name)


def _iterate_nested_rows(alternatives: list[JsonSchemaValue], definitions: JsonSchemaValue, path: str) -> Iterator[str]:
    """Return the rows of the first of `alternatives` that is a section, a list or a mapping."""
    for alternative in alternatives:
        if "properties" in alternative:
            return _iterate_field_rows(alternative, definitions, f"{path}.")
        if "items" in alternative:
            item_schema, placeholder = alternative["items"], "N"
        else:
            item_schema, placeholder = alternative.get("additionalProperties"), "NAME"
        if isinstance(item_schema, dict):
            item_alternatives = list(_iterate_alternatives(item_schema, definitions))
            return _iterate_nested_rows(item_alternatives, definitions, f"{path}.{placeholder}")
    return iter(())


def _format_default(default: object) -> str:
    text = "" if default is None or isinstance(default, dict) else json.dumps(default).replace('"', "")
    return text if len(text) < MAX_DEFAULT_LENGTH else ""


def _format_type(schema: JsonSchemaValue) -> str:
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    type_name = schema["type"][0] if isinstance(schema["type"], list) else schema["type"]
    bounds = [f"{symbol} {schema[key]:,.10g}" for key, symbol in _BOUND_SYMBOLS.items() if key in schema]
    return " ".join([_TYPE_LABELS.get(type_name) or type_name, *bounds])
