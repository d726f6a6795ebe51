"""Tests of the diagnostics for invalid specs."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridc.errors import InputError
from hybridc.graph import analyze_graph, load_spec
from hybridc.spec.parsing.document import Document
from support.small_specs import make_graph, make_spec

INVALID_SPEC = """\
input: {size: [8, 8], steps: 20}
neuron: {treshold: 1}
backbone:
  layers:
    stem: {op: conv, from: input, chanels: 4}
    half: {op: pool, from: stem}
    full: {op: conv, from: input, channels: 4}
    clash: {op: conv, from: [half, full], channels: 4}
    loop:
      op: conv
      from:
        - stme
        - {layer: loop, delay: 0}
      channels: 4
    unused: {op: covn, from: input, channels: 4}
    out: {op: conv, from: [loop, clash], channels: 4}
outputs: {intervals_ms: [[0, 1], [0.5, 4]]}
task: {classes: 2}
train: {lr: -1}
"""


def collect_diagnostics(spec, overrides=None):
    with pytest.raises(InputError) as exc_info:
        load_spec(spec, overrides)
    return exc_info.value.diagnostics


def test_all_errors_are_reported_with_line_numbers(tmp_path):
    (tmp_path / "invalid.yaml").write_text(INVALID_SPEC)
    expected = [
        (2, "unknown key", "'threshold'"),
        (5, "unknown key", "'channels'"),
        (8, "half is 4x4, full is 8x8", "Pool"),
        (12, "unknown layer 'stme'", "'stem'"),
        (13, "loop -> loop has no delay", "delay of 1"),
        (15, "'covn'", "'conv'"),
        (15, "does not reach the output", "remove it"),
        (17, "before any input can reach", "ms or later"),
        (17, "not a multiple of dt_ms", "0 or 1"),
        (19, "train.lr", "greater than 0"),
    ]
    diagnostics = collect_diagnostics(tmp_path / "invalid.yaml")
    for line, cause, remedy in expected:
        assert any(
            actual.line == line and cause in actual.cause and remedy in actual.remedy for actual in diagnostics
        ), cause
    assert len(diagnostics) == len(expected)
    assert {diagnostic.file for diagnostic in diagnostics} == {tmp_path / "invalid.yaml"}


CONV = {"channels": 4}
VALID_SPEC = make_spec({"a": CONV, "b": CONV})


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"version": 4}, "reads versions 1 to 3"),
        ({"input": None}, "is missing"),
        ({"input.size": [5]}, "expected one integer or a pair"),
        ({"input.size": "34x20"}, "expected one integer or a pair"),
        ({"input.size": [0, 5]}, "cannot be 0"),
        ({"input.size": 100_000}, "cannot be 100000"),
        ({"input": {"size": 5}}, "no length"),
        ({"input.steps": "many"}, "cannot be 'many'"),
        ({"input.steps": 2}, "before any input"),
        ({"input.duration_ms": 7.5}, "not a multiple"),
        ({"input": {"size": 5, "steps": 9, "duration_ms": 8}}, "implies 8"),
        ({"input.dt_ms": float("nan")}, "cannot be nan"),
        ({"task": {}}, "is missing"),
        ({"task": {"clases": 3}}, "unknown key"),
        ({"neuron.learn": ["tau"]}, "no parameter 'tau'"),
        ({"neuron.surrogate": "triangel"}, "unknown surrogate"),
        ({"neuron.surrogate.slope": 3}, "no option 'slope'"),
        ({"neuron.surrogate.width": 0}, "width cannot be 0"),
        ({"neuron.surrogate": {"kind": "relu", "low": 2}}, "window is empty"),
        ({"backbone": {}}, "neither a family nor layers"),
        ({"backbone": {"family": "densnet"}}, "unknown value"),
        ({"backbone": {"family": "vgg", "blocks": 3}}, "does not fit its 1x1 input"),
        ({"backbone.growth": 4}, "both layers and growth"),
        ({"backbone.layers": {}}, "cannot be {}"),
        ({"backbone.layers.a": 3}, "cannot be 3"),
        ({"backbone.layers.a": {}}, "requires the field `channels`"),
        ({"backbone.layers.a.channels": True}, "cannot be true"),
        ({"backbone.layers.a.groups": 4}, "4 groups do not divide"),
        ({"backbone.layers.a.op": "pool"}, "op pool does not support"),
        ({"backbone.layers.a": {"op": "pool", "padding": 1}}, "pool takes no padding"),
        ({"backbone.layers.a": {"op": "depthwise", "from": ["input", "a"]}}, "are unbounded"),
        ({"backbone.layers.b.from": [{"layer": "a", "delay": -1}]}, "cannot be -1"),
        ({"backbone.layers.b.from": [{"layer": "a", "dealy": 1}]}, "unknown key"),
        ({"backbone.layers.b.from": []}, "has 0 sources"),
        ({"backbone.layers.b": {**CONV, "from": ["input", "a"], "merge": "add"}}, "differ in channels"),
        ({"backbone.layers.a.from": "b", "backbone.layers.b.from": ["a"]}, "no path leads from the input"),
        ({"backbone.layers.x y": CONV}, "invalid layer name"),
        ({"backbone.layers": {"x y": CONV, "b": {**CONV, "from": "x y"}}}, "invalid layer name"),
        ({"backbone.layers.training": CONV}, "reserved"),
        ({"backbone.layers.input": CONV}, "reserved"),
        ({"backbone.edges.a->c.delay": 2}, "matches no edge"),
        ({"backbone.edges.input->b.delay": 2}, "matches no edge"),
        ({"backbone.layers.b.channels": 60_000}, "weights exceed the limit"),
        ({"input.size": 4000, "input.steps": 999, "backbone.edges.a->b.delay": 900}, "ring buffers"),
        ({"outputs.count": 13}, "do not fit into 12 steps"),
        ({"outputs.count": 6}, "before any input"),
        ({"outputs.intervals_ms": [[8, 4]]}, "is empty"),
        ({"outputs.intervals_ms": [[0, 13]]}, "ends after"),
        ({"outputs.intervals_ms": [[0, 9], [0, 5]], "head.stacks.1.window": 1}, "not listed in order"),
        ({"head.stacks.0.window": 2}, "each interval separately"),
        ({"head.classifier": False}, "4 values; expected 3 logits"),
        ({"head.stacks.0.layers": {"n": {"op": "norm", "from": {"layer": "input", "delay": 1}}}}, "no delays"),
        ({"head.stacks.0.layers": {"n": {**CONV, "from": ["input", "n"]}}}, "has no delay"),
        ({"head.stacks.0.layers": {"n": {"op": "max_pool", "padding": 2}}}, "more than half"),
    ],
    ids=str,
)
def test_error_is_reported_without_spurious_diagnostics(overrides, cause):
    diagnostics = collect_diagnostics(VALID_SPEC, overrides)
    causes = [
        diagnostic.cause for diagnostic in diagnostics if "no length" not in diagnostic.cause or cause == "no length"
    ]
    assert causes and all(cause in actual_cause for actual_cause in causes), causes


def iterate_field_paths(value, field_path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield ".".join(map(str, (*field_path, key)))
        yield from iterate_field_paths(child, (*field_path, key))


FUZZ_SCALARS = [None, 0, 1, -1, 3, 1e300, 10**40, True, "", "x", "input", "stem", "linear"]
FUZZ_VALUES = [*FUZZ_SCALARS, [], [None], [[1, 2]], {}, {"x": 1}]


@settings(max_examples=400)
@given(data=st.data())
@pytest.mark.slow
def test_fuzzed_spec_raises_diagnostics_or_builds(root, data):
    spec = Document.from_file(root / "specs" / data.draw(st.sampled_from(["custom.yaml", "densenet.yaml"]))).data
    overrides = data.draw(
        st.dictionaries(st.sampled_from(list(iterate_field_paths(spec))), st.sampled_from(FUZZ_VALUES), max_size=3)
    )
    try:
        graph = make_graph(spec, copy.deepcopy(overrides))
    except InputError as error:
        assert error.diagnostics and all(diagnostic.cause and diagnostic.remedy for diagnostic in error.diagnostics)
    else:
        assert analyze_graph(graph).parameters > 0


def test_validation_stops_after_100_errors():
    diagnostics = collect_diagnostics(
        VALID_SPEC, {"backbone.layers.b.from": [f"missing{index}" for index in range(4000)]}
    )
    assert len(diagnostics) == 101 and "stopped" in diagnostics[-1].cause
