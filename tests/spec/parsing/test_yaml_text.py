"""Tests of YAML parsing, its limits, and serialization."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hybridc.errors import InputError
from hybridc.graph import load_spec
from hybridc.spec import parse_overrides
from hybridc.spec.parsing.yaml_text import MAX_BYTES, dump_yaml, parse_yaml

CANONICAL_SPEC = """\
input: {size: [8, 8], steps: 10}
backbone:
  layers:
    a: {op: conv, channels: 3}
task: {classes: 2}
train: {batch_size: 4}
"""


def load_from_text(tmp_path, text):
    (tmp_path / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_spec(tmp_path / "spec.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1e-3", 0.001), ("1.0e3", 1000.0), ("1:30", "1:30"), ("on", "on"), ("no", "no"), ("True", True), ("'1'", "1")],
)
def test_scalar_resolution(text, expected):
    data = parse_yaml(f"key: {text}")[0]
    assert data == {"key": expected} and type(data["key"]) is type(expected)
    assert parse_overrides([f"a.b={text}"]) == {"a.b": expected}


def test_integers_are_neither_octal_nor_sexagesimal(tmp_path):
    assert load_from_text(tmp_path, CANONICAL_SPEC.replace("steps: 10", "steps: 010")).input.steps == 10
    with pytest.raises(InputError, match="1:30"):
        load_from_text(tmp_path, CANONICAL_SPEC.replace("steps: 10", "steps: 1:30"))


@pytest.mark.parametrize("name", ["on", "no", "1", "01", "y", "conv-1"])
def test_layer_names_remain_strings(tmp_path, name):
    spec = load_from_text(
        tmp_path, CANONICAL_SPEC.replace("    a: {op: conv,", f"    {name}: {{channels: 1}}\n    z: {{from: {name},")
    )
    assert list(spec.backbone.layers) == [name, "z"]
    assert spec.backbone.layers["z"].sources[0].layer == name


def test_global_pyyaml_resolvers_are_unchanged(tmp_path):
    load_from_text(tmp_path, CANONICAL_SPEC)
    assert yaml.safe_load("[on, 1e-3, 010]") == [True, "1e-3", 8]
    assert yaml.safe_dump("1e-3") == "1e-3\n...\n"


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_SPEC.encode("utf-8-sig"),
        CANONICAL_SPEC.encode("utf-16"),
        CANONICAL_SPEC.replace("\n", "\r\n\r\n"),
        f"# a title\n---\n{CANONICAL_SPEC}...\n",
        f"{CANONICAL_SPEC}---\n",
        CANONICAL_SPEC + "version: '3'",
        CANONICAL_SPEC + "head:\nneuron:\n",
        CANONICAL_SPEC.replace("input:", "Input:").replace("op: conv", "OP: Conv").replace("batch_size", "batch-size"),
        CANONICAL_SPEC.replace("[8, 8]", "8x8"),
        CANONICAL_SPEC.replace("[8, 8]", "8").replace("steps: 10", "steps: '10'"),
        CANONICAL_SPEC.replace("{op: conv, channels: 3}", "{<<: &base {op: conv, channels: 9}, channels: 3}"),
    ],
)
def test_formatting_variants_load_equal_spec(tmp_path, text):
    assert load_from_text(tmp_path, text) == load_from_text(tmp_path, CANONICAL_SPEC)


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("text", "cause", "line"),
    [
        pytest.param(
            CANONICAL_SPEC + "task: {classes: 3}",
            "duplicate key 'task'; it first appears on line 5",
            7,
            id="duplicate-key",
        ),
        pytest.param(CANONICAL_SPEC.replace("  layers", "\tlayers"), r"has '\tlayers:'", 3, id="tab"),
        pytest.param(
            CANONICAL_SPEC.replace("train: {batch_size: 4}", "name:\xa0x"), r"name:\xa0x", 7, id="no-break-space"
        ),
        pytest.param(CANONICAL_SPEC + "name: [a\n", "line 7 has 'name: [a'", 8, id="unclosed"),
        pytest.param(CANONICAL_SPEC + "---\n" + CANONICAL_SPEC, "second YAML document", 8, id="documents"),
        pytest.param("name: !!python/name:os.getcwd", "not supported", 1, id="tag"),
        pytest.param("a: &a [*a]", "undefined or recursive", 1, id="self-alias"),
        pytest.param(EXPONENTIAL_ALIASES, "limit of 100,000 values", 6, id="aliases"),
        pytest.param(NESTED_ALIASES, "nesting", 31, id="deep-aliases"),
        pytest.param("a: " + "[" * 100_000, "nesting", 1, id="nesting"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than the limit", None, id="size"),
        pytest.param("name: caf\xe9\n".encode("latin-1"), "not UTF-8", None, id="latin-1"),
        pytest.param("", "is empty", 1, id="empty"),
        pytest.param("- a", "key: value", 1, id="list"),
    ],
)
def test_parse_error_reports_cause_and_line(tmp_path, text, cause, line):
    with pytest.raises(InputError) as exc_info:
        load_from_text(tmp_path, text)
    (diagnostic,) = exc_info.value.diagnostics
    assert cause in diagnostic.cause
    assert (diagnostic.file, diagnostic.line) == (tmp_path / "spec.yaml", line)


AMBIGUOUS_STRINGS = st.sampled_from(["1e3", "on", "null", "NULL", "tRue", "010", "<<", "", "*a", "1:30"]) | st.text(
    max_size=8
)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | AMBIGUOUS_STRINGS
)


@given(st.dictionaries(AMBIGUOUS_STRINGS, SCALARS | st.lists(SCALARS, max_size=3), max_size=4))
def test_dump_round_trips(data):
    assert parse_yaml(dump_yaml(data))[0] == data
