"""Tests of loading, overriding and dumping specs."""

import re

import pytest

from hybridc import neurons
from hybridc.errors import InputError
from hybridc.graph import get_edge_names, load_spec
from hybridc.spec import dump_spec, parse_overrides
from hybridc.spec.parsing.yaml_text import parse_yaml
from support.random_graphs import make_random_spec
from support.small_specs import make_graph, make_spec


@pytest.fixture
def densenet_path(root):
    return root / "specs" / "densenet.yaml"


@pytest.mark.slow
def test_bundled_and_random_specs_round_trip(root, tmp_path):
    for source in [*(root / "specs").rglob("*.yaml"), *map(make_random_spec, range(10))]:
        spec = load_spec(source)
        (tmp_path / "dumped.yaml").write_text(dump_spec(spec), encoding="utf-8")
        assert load_spec(tmp_path / "dumped.yaml") == spec
        assert make_graph(tmp_path / "dumped.yaml") == make_graph(source)


def test_duration_is_preserved_when_dt_changes(densenet_path):
    spec = load_spec(densenet_path, {"input.duration_ms": 90})
    assert spec.input.steps == 90
    assert load_spec(spec, {"input.dt_ms": 0.3}).input.steps == 300
    assert load_spec(spec, {"input.steps": 20, "input.dt_ms": 2}).input.steps == 20


def test_override_removes_conflicting_fields(densenet_path):
    spec = load_spec(densenet_path, {"outputs.intervals_ms": [[6, 24], [20, 42]]})
    assert make_graph(spec).intervals == ((6, 24), (20, 42))
    assert make_graph(spec, {"outputs.count": 4}).intervals == ((0, 37), (37, 75), (75, 112), (112, 150))
    explicit_spec = load_spec(spec, {"backbone.layers": {"only": {"channels": 4}}})
    assert load_spec(explicit_spec, {"backbone.family": "vgg"}).backbone.layers is None


@pytest.mark.parametrize("kind", neurons.SURROGATES)
def test_surrogate_kind_override_resets_options(densenet_path, kind):
    surrogate = load_spec(load_spec(densenet_path), {"neuron.surrogate.kind": kind}).neuron.surrogate
    assert (surrogate.kind, surrogate.options) == (kind, neurons.SURROGATES[kind].options)


def test_overrides_expand_shorthands_and_defaults():
    spec = make_spec("vgg", neuron={"surrogate": "sigmoid"})
    overridden_spec = load_spec(spec, parse_overrides(["neuron.surrogate.slope=2.5e1", "head.stacks.1.blocks=2"]))
    assert (overridden_spec.neuron.surrogate.kind, overridden_spec.neuron.surrogate.options["slope"]) == ("sigmoid", 25)
    assert [stack.blocks for stack in overridden_spec.head.stacks] == [1, 2]
    assert spec == make_spec("vgg", neuron={"surrogate": "sigmoid"})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.lr", "a.b=value"),
        ("input.size=[3", "not valid YAML"),
        ("backbone.grwth=4", "Did you mean 'growth'"),
        ("head.stacks.2.blocks=1", "a list of 2"),
        ("input.steps.more=1", "no such field"),
        ("backbone.growth=0", r"densenet.yaml: backbone.growth \(overridden\)"),
    ],
)
def test_invalid_override_raises(densenet_path, assignment, message):
    with pytest.raises(InputError, match=message):
        load_spec(densenet_path, parse_overrides([assignment]))


def test_data_path_is_relative_to_file_or_working_directory(tmp_path, monkeypatch):
    file = tmp_path / "specs" / "custom.yaml"
    file.parent.mkdir()
    file.write_text(f"{make_spec('vgg', size=8, data={'path': '../recordings'})}")
    monkeypatch.chdir(tmp_path)
    assert load_spec("specs/custom.yaml").data.path == tmp_path.resolve() / "recordings"
    assert load_spec(file, {"data.path": "other"}).data.path == tmp_path.resolve() / "other"
    assert load_spec(file).name == "custom"


def test_layer_neuron_overrides_only_explicit_fields():
    layers = {"a": {"channels": 1}, "b": {"channels": 1, "neuron": {"model": "if", "threshold": 1}}}
    spec = make_spec(layers, neuron={"threshold": 2, "tau_mem_ms": 10, "tau_syn_ms": 5, "reset": "zero"})
    for version, expected_alpha, expected_learned_names in [
        (1, 0.818731, ("threshold", "alpha")),
        (2, 0, ("threshold",)),
    ]:
        neuron_a, neuron_b = (layer.neuron for layer in make_graph(spec | {"version": version}).backbone.layers)
        assert [*neuron_a.get_initial_values().values()] == pytest.approx([2, 0.904837, 0.818731], abs=1e-6)
        assert [*neuron_b.get_initial_values().values()] == pytest.approx([1, 1, expected_alpha], abs=1e-6)
        assert (neuron_b.reset, neuron_b.learned_names) == ("zero", expected_learned_names)


def test_layer_delay_is_default_for_sources():
    layers = {"a": {"channels": 1, "delay": 3, "from": ["input", {"layer": "input", "delay": 0}]}}
    assert [edge.delay for edge in make_graph(make_spec(layers)).backbone.output.edges] == [3, 0]


def test_edge_overrides_modify_remove_and_add_edges(densenet_path):
    edges = {
        "stem->pool1": {"delay": 4},
        "*->pool1": {"delay": 2},
        "stem -> b1l2": {"enabled": False},
        "input->b1l1": {"enabled": True, "delay": 3},
    }
    layers = make_graph(densenet_path, {"backbone.edges": edges}).backbone.layers_by_name
    sources = {name: [(edge.source, edge.delay) for edge in layer.edges] for name, layer in layers.items()}
    assert sources["pool1"] == [("stem", 4), ("b1l1", 2), ("b1l2", 2)]
    assert sources["b1l2"] == [("b1l1", 1)]
    assert sources["b1l1"] == [("stem", 1), ("input", 3)] and layers["b1l1"].weight_shape == (8, 10, 3, 3)
    assert len(get_edge_names(load_spec(densenet_path))) == 13


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (3, 5), (8, 8), (30, 25)])
def test_default_head_adapts_to_input_size(size):
    shape = make_graph(make_spec({"a": {"channels": 4}}, size=size)).head.stacks[-1].shape
    assert shape[1:] == {(1, 1): (1, 1), (1, 9): (1, 9), (3, 5): (1, 2), (8, 8): (1, 1), (30, 25): (3, 3)}[size]


def test_documented_examples_compile(root):
    page = (root / "docs" / "spec.md").read_text(encoding="utf-8")
    minimal_spec, *examples = (parse_yaml(block)[0] for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    layer_counts = [len(make_graph(minimal_spec | example).backbone.layers) for example in ({}, *examples)]
    assert layer_counts == [7, 3, 2, 2, 7, 7, 7]
