"""The JSON Schemas of spec and sweep files, and the field reference."""

import json

import pytest
from jsonschema import Draft202012Validator

from hybridc.graph import load_spec
from hybridc.report.schema import build_json_schema, format_field_reference
from hybridc.spec import dump_spec
from hybridc.spec.parsing.yaml_text import parse_yaml
from hybridc.sweeping.config.schema import FILE_KINDS
from support.random_graphs import make_random_spec

MINIMAL_SPEC = {"input": {"size": 8, "steps": 9}, "backbone": {"family": "vgg"}, "task": {"classes": 2}}


@pytest.mark.parametrize("kind", ["spec", "sweep"])
def test_bundled_files_match_schema(root, kind):
    Draft202012Validator.check_schema(schema := build_json_schema(FILE_KINDS[kind]))
    documents = [parse_yaml(path.read_text())[0] for path in (root / f"{kind}s").rglob("*.yaml")]
    if kind == "spec":
        documents += [
            *map(make_random_spec, range(10)),
            *(parse_yaml(dump_spec(load_spec(spec)))[0] for spec in documents),
        ]
    assert len(documents) > 10
    for document in documents:
        Draft202012Validator(schema).validate(document)


@pytest.mark.parametrize(
    "invalid_section",
    [
        {"backbone": {"family": "vgg", "grwoth": 8}},
        {"backbone": {"layers": {"a": {"from": [{"layer": "input", "delay": -1}]}}}},
        {"neuron": {"surrogate": {"kind": "triangle", "slope": 2}}},
        {"head": {"dropout": 1}},
        {"input": {"size": [8, 8, 8], "steps": 9}},
        {"task": {}},
    ],
)
def test_schema_rejects_invalid_specs(invalid_section):
    validator = Draft202012Validator(build_json_schema(FILE_KINDS["spec"]))
    assert validator.is_valid(MINIMAL_SPEC) and not validator.is_valid(MINIMAL_SPEC | invalid_section)


def test_schema_command_and_field_reference_are_up_to_date(cli, root, tmp_path):
    cli("schema", "--out", tmp_path)
    assert json.loads((tmp_path / "sweep.schema.json").read_text()) == json.loads(cli("schema", "sweep").stdout)
    page = (root / "docs" / "fields.md").read_text(encoding="utf-8")
    assert page == format_field_reference(FILE_KINDS), "run: hybridc schema --markdown > docs/fields.md"
    for name, section in build_json_schema(FILE_KINDS["spec"])["$defs"].items():
        for field, schema in section.get("properties", {}).items():
            assert "description" in schema or "$ref" in schema, f"{name}.{field}"
