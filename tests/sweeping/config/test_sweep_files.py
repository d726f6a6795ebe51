"""Parsing and validation of sweep files, and the candidates that their spaces define."""

import math

import pytest

from hybridc.errors import InputError
from hybridc.graph import build_graph, load_spec
from hybridc.scaffold.sweep import generate_sweep
from hybridc.spec import parse_overrides
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.search.controller import SearchController
from hybridc.sweeping.search.prevalidation import CandidateValidator
from support.tiny_training import TINY_SPEC, write_sweep, write_yaml


def enumerate_grid(path, overrides=None):
    search = SearchController(load_sweep(path, {"search.sampler": "grid", **(overrides or {})}), None)
    while search.has_next_trial:
        search.draw_trial()
    return search.results


def load_grid_specs(path, overrides=None):
    return [trial.load_spec() for trial in enumerate_grid(path, overrides).trials]


def write_sweep_text(directory, text):
    write_yaml(directory / "tiny.yaml", TINY_SPEC)
    (directory / "search.yaml").write_text(f"spec: tiny.yaml\n{text}\n")
    return directory / "search.yaml"


def test_nested_parameters_are_sampled_only_for_selected_option(tmp_path):
    options = [
        {"kind": "triangle", "width": {"low": 0.1, "high": 0.35, "step": 0.1}},
        {"kind": "fast_sigmoid", "slope": {"choice": [5, 25]}},
        {"kind": "sigmoid", "slope": {"choice": [1, 2]}},
        {"kind": "linear", "low": -0.5, "high": 0.5},
    ]
    trials = enumerate_grid(write_sweep(tmp_path, {"neuron.surrogate": {"choice": options}})).trials
    assert [tuple(trial.values.values()) for trial in trials] == [
        *[("triangle", width) for width in (0.1, 0.2, 0.3)],
        *[("fast_sigmoid", 5), ("fast_sigmoid", 25), ("sigmoid", 1), ("sigmoid", 2), ("linear",)],
    ]
    assert trials[4].load_spec().neuron.surrogate.options["slope"] == trials[4].values["neuron.surrogate.slope"]
    assert trials[7].load_spec().neuron.surrogate.options["high"] == 0.5


@pytest.mark.parametrize(
    "space",
    [
        'backbone.edges: {"*->b1l2": {delay: {low: 1, high: 2}}}',
        "backbone.edges.*->b1l2.delay: {low: 1, high: 2}",
        'backbone.edges."*->b1l2".delay: {choice: [1, 2]}',
        "backbone.edges.* -> b1l2: {delay: {choice: [1, 2]}}",
        'backbone: {edges: {"*->b1l2": {delay: {low: 1, high: 2}}}}',
    ],
)
def test_edge_pattern_samples_each_match_independently(tmp_path, space):
    specs = load_grid_specs(write_sweep_text(tmp_path, f"space:\n  {space}"))
    delays = [tuple(spec.backbone.edges[edge].delay for edge in ("stem->b1l2", "b1l1->b1l2")) for spec in specs]
    assert delays == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_edge_pattern_depends_on_family_and_disabled_edge_delay_is_duplicate(tmp_path):
    edge = {"enabled": {"choice": [True, False]}, "delay": {"choice": [1, 3]}}
    space = {"backbone.edges.stem->pool*": edge, "backbone.family": {"choice": ["densenet", "vgg"]}}
    results = enumerate_grid(write_sweep(tmp_path, space))
    assert [tuple(trial.values.values()) for trial in results.trials] == [
        ("densenet", True, 1),
        ("densenet", True, 3),
        ("densenet", False, 1),
        ("vgg",),
    ]
    assert [trial.cause for trial in results.rejected] == ["duplicate of trial 2"]


def test_mapping_options_merge_into_section(tmp_path):
    space = {"backbone": {"choice": [{"family": "vgg"}, {"growth": 2}]}, "head.stacks.0.blocks": [1, 3]}
    specs = load_grid_specs(write_sweep(tmp_path, space, set={"train": {"lr": 0.5}}))
    assert {(spec.backbone.family, spec.backbone.growth, spec.head.stacks[0].blocks) for spec in specs} == {
        (family, growth, blocks) for family, growth in [("vgg", 4), ("densenet", 2)] for blocks in (1, 3)
    }
    assert {(spec.train.lr, spec.train.batch_size, spec.backbone.blocks) for spec in specs} == {(0.5, 16, 1)}


CUSTOM_NEURON = {
    "state": ["v"],
    "parameters": {"leak": {"tau_ms": 20}, "gain": {"value": 1.0}},
    "step": "v = leak * v + gain * input\nspike = fire(v - 1)\nv = v - spike",
}


def build_grid_neurons(path):
    return [build_graph(spec).backbone.layers[0].neuron for spec in load_grid_specs(path)]


def get_initial_value(neuron, name):
    return next(parameter.initial_range[0] for parameter in neuron.parameters if parameter.name == name)


def test_neuron_model_and_model_parameters_are_sampled(tmp_path):
    custom_model = CUSTOM_NEURON | {
        "parameters": CUSTOM_NEURON["parameters"] | {"gain": {"value": {"low": 1, "high": 2, "step": 0.5}}}
    }
    cases = {
        "baseline": {"neuron.model": {"choice": ["lif", "if", custom_model]}},
        "adaptive": {"neuron": {"model": "alif", "parameters": {"gain": {"choice": [0.25, 0.75]}}}},
    }
    neurons = build_grid_neurons(write_sweep(tmp_path, {"neuron": {"cases": cases}}))
    assert [neuron.model for neuron in neurons] == ["lif", "if", *["equations"] * 3, "alif", "alif"]
    assert [get_initial_value(neuron, "gain") for neuron in neurons[2:]] == [1, 1.5, 2, 0.25, 0.75]


def test_custom_neuron_parameters_and_step_are_sampled(tmp_path):
    spec = TINY_SPEC | {"neuron": {"model": CUSTOM_NEURON}}
    space = {
        "neuron.model.parameters.leak.tau_ms": [4, 8],
        "neuron.model.step": [CUSTOM_NEURON["step"], CUSTOM_NEURON["step"] + " * v"],
    }
    neurons = build_grid_neurons(write_sweep(tmp_path, space, spec))
    assert [get_initial_value(neuron, "leak") for neuron in neurons] == pytest.approx(
        [math.exp(-1)] * 2 + [math.exp(-0.5)] * 2
    )
    assert neurons[0].updates != neurons[1].updates
    for path in ("neuron.parameters.gain", "neuron.model.parameters.gain", "neuron.model.parameters.gain.value"):
        search = SearchController(load_sweep(write_sweep(tmp_path, {path: {"low": 1, "high": 2}}, spec)), None)
        trial = search.draw_trial()
        assert (
            1
            < get_initial_value(build_graph(trial.load_spec()).backbone.layers[0].neuron, "gain")
            == trial.values[path]
            < 2
        )


@pytest.mark.parametrize(("epochs", "expected_epochs_and_limit"), [(40, (5, None)), (2, (1, 250))])
def test_generated_sweep_preserves_duration_and_first_stage_costs_one_eighth(
    tmp_path, epochs, expected_epochs_and_limit
):
    spec = TINY_SPEC | {"data": {"dataset": "shapes"}, "train": {"epochs": epochs}}
    file = write_yaml(tmp_path / "specs" / "a: b.yaml", spec)
    (path := tmp_path / "sweep.yaml").write_text(generate_sweep(load_spec(file), "specs/a: b.yaml", 1000))
    search = SearchController(load_sweep(path, {"search.trials": 12}), None)
    specs = [search.draw_trial().load_spec() for _ in range(12)]
    assert {(spec.input.steps, spec.input.dt_ms) for spec in specs} == {(6, 8), (12, 4), (24, 2)}
    assert {(spec.train.epochs, spec.data.limit) for spec in specs} == {expected_epochs_and_limit}


@pytest.mark.parametrize(("sample_count", "expected_fraction"), [(100, 0.3), (1000, 0.2), (5000, 0.1)])
def test_generated_sweep_enlarges_small_validation_split_except_for_finalists(
    tmp_path, sample_count, expected_fraction
):
    file = write_yaml(tmp_path / "spec.yaml", TINY_SPEC | {"data": {"dataset": "shapes"}})
    (path := tmp_path / "sweep.yaml").write_text(generate_sweep(load_spec(file), file.name, sample_count))
    sweep = load_sweep(path)
    assert [sweep.build_stage_spec(sweep.base, stage).data.split.validation for stage in sweep.stages] == [
        expected_fraction,
        expected_fraction,
        0.1,
    ]


def test_generated_sweep_varies_head_of_linear_network(root, tmp_path):
    file = root / "specs" / "touch_containers.yaml"
    (path := tmp_path / "sweep.yaml").write_text(generate_sweep(load_spec(file), file.as_posix(), 1000))
    search = SearchController(load_sweep(path), None)
    widths = {search.draw_trial().load_spec().head.stacks[0].layers["time"].channels for _ in range(4)}
    assert len(widths) > 1 and max(widths) <= 128


def test_generated_sweep_supports_detector_with_explicit_layers(root, tmp_path):
    file = root / "specs" / "detect" / "wall.yaml"
    (path := tmp_path / "sweep.yaml").write_text(generate_sweep(load_spec(file), file.as_posix(), 1000))
    search = SearchController(load_sweep(path), None)
    assert search.sweep.config.objectives == {"map": "max", "ops": "min"}
    assert "backbone.layers.out.channels" in search.draw_trial().values


def test_integer_bounds_give_continuous_range_for_float_fields(tmp_path):
    paths = ["neuron.threshold", "neuron.surrogate.width", "train.penalties.activity", "backbone.growth"]
    sweep = load_sweep(write_sweep(tmp_path, {path: {"low": 1, "high": 2} for path in paths}))
    assert [sweep.space[path].is_integer for path in paths] == [False, False, False, True]


def test_overrides_apply_to_sections_dotted_keys_and_spec(tmp_path):
    cases = {"baseline": {"backbone.growth": {"choice": [2, 4]}}, "ann": {"neuron.model": "relu"}}
    space = {"train.lr": {"low": 0.1, "high": 0.2}, "net": {"cases": cases}, "train.seed": {"low": 0, "high": 5}}
    path = write_sweep(tmp_path, space, set={"train.epochs": 9})
    assignments = [
        "train.lr=0.7",
        "set.train.epochs=2",
        "space.train.seed.high=1",
        "space.net.cases.ann=null",
        "repeats=3",
    ]
    specs = load_grid_specs(path, parse_overrides([*assignments, "backbone.growth=6"]))
    assert [(spec.train.lr, spec.train.epochs, spec.backbone.growth, spec.train.seed) for spec in specs] == [
        (0.7, 2, 6, 0),
        (0.7, 2, 6, 1),
    ]
    assert load_sweep(path, parse_overrides(assignments)).config.search.repeats == 3


def test_paths_are_relative_to_sweep_file_or_working_directory(tmp_path, monkeypatch):
    path = write_sweep(tmp_path / "sweeps", {"train.seed": [0, 1]}, set={"data.path": "./data"})
    monkeypatch.chdir(tmp_path)
    assert load_sweep("sweeps/search.yaml").base.data.path == tmp_path / "sweeps" / "data"
    assert load_sweep(path, {"data.path": "./data"}).base.data.path == tmp_path / "data"


@pytest.mark.parametrize(
    "space",
    [
        {"data.path": ["a", "../b"]},
        {"data": {"path": {"choice": ["a", "../b"]}}},
        {"source": {"cases": {"one": {"data.path": "a"}, "two": {"data": {"path": "../b"}}}}},
    ],
)
def test_sampled_paths_are_relative_to_sweep_file(tmp_path, space):
    specs = load_grid_specs(write_sweep(tmp_path / "sweeps", space, set={"train": {"backbone_from": "c"}}))
    assert {spec.data.path for spec in specs} == {tmp_path / "sweeps" / "a", tmp_path / "b"}
    assert {spec.train.backbone_from for spec in specs} == {tmp_path / "sweeps" / "c"}


def test_mixed_case_keys_and_shorthands_are_accepted(tmp_path):
    text = "Space:\n  Train.LR: {Low: 1e-3, High: 1.0e-2, Log: true}\nconstraints:\nobjectives: {Accuracy: MAX}\n"
    sweep = load_sweep(write_sweep_text(tmp_path, text + "repeats: 2\nsearch: {sampler: NSGA-II, asha: true}"))
    assert (sweep.config.objectives, sweep.config.search.sampler) == ({"accuracy": "max"}, "nsga2")
    assert (sweep.config.search.repeats, sweep.config.search.asha.reduction) == (2, 3)
    assert 1e-3 <= SearchController(sweep, None).draw_trial().load_spec().train.lr <= 1e-2


@pytest.mark.parametrize(
    ("text", "line", "expected_text"),
    [
        ("space:\n  backbone.grwth: {choice: [2, 4]}", 3, "Did you mean 'growth'"),
        ("space:\n  train.lr: {low: 2, high: 1}", 3, "low=2 is greater than high=1"),
        ("space:\n  train.lr: {low: 0, high: 1, log: true}", 3, "requires low > 0"),
        ("space:\n  train.lr: {low: 1, hihg: 2}", 3, "Did you mean 'high'"),
        ("space:\n  train.lr: {low: '0,1', high: 2}", 3, "invalid value '0,1' for low"),
        ("space:\n  train.lr: {min: 1, max: 2}", 3, "{low: 1, high: 4}"),
        ("space:\n  train.lr: 0.1", 3, "belongs under `set`"),
        ("space:\n  train.lr: {choice: []}", 3, "non-empty list"),
        ("space:\n  train.lr: {choice: [1, 1.0]}", 3, "duplicate option"),
        ("space:\n  net: {cases: [1]}", 3, "names to settings"),
        ("space:\n  train.lr: {low: 0.1, high: 1}\nsearch: {sampler: grid}", 3, "requires a `step`"),
        ("space:\n  backbone.edges.stm->*.delay: [1, 2]", 3, "matches no edge"),
        ("space:\n  train.lr: [1, 2]\nset: {train.lr: 1}", 3, "also fixed"),
        ("space:\n  train.lr: [1, 2]\nset:\n  train.epoch: 1", 5, "Did you mean 'epochs'"),
        ("space:\n  train.lr: [1, 2]\nobjectives: {acuracy: max}", 4, "Did you mean 'accuracy'"),
        ("space:\n  train.lr: [1, 2]\nconstraints: {ops: {}}", 4, "requires min, max"),
        ("space:\n  train.lr: [1, 2]\nsearch: {trails: 3}", 4, "Did you mean 'trials'"),
        ("space:\n  train.device: [cpu, cuda]", 3, "under `set`"),
        ("space:\n  train.lr: [1, 2]\nsearch: {trial_minutes: soon}", 4, "positive number"),
        ("space:\n  train.lr: [1, 2]\nsearch:\n  stages:\n  - set: {train.lr: 1}", 3, "search.stages.0.set"),
        ("space:\n  train.lr: [1, 2]\nsearch:\n  stages:\n  - set: {data.limt: 9}", 6, "Did you mean 'limit'"),
        ("space:\n  train.lr: [1, 2]\nsearch:\n  finalists:\n    set: {train.epochs: 0}", 6, "train.epochs"),
        ("search: {trials: 3}", 1, "space: is missing"),
    ],
)
def test_diagnostic_has_cause_and_line_number(tmp_path, text, line, expected_text):
    with pytest.raises(InputError) as exc_info:
        CandidateValidator(load_sweep(write_sweep_text(tmp_path, text))).validate_space()
    (diagnostic,) = exc_info.value.diagnostics
    assert (diagnostic.file.name, diagnostic.line) == ("search.yaml", line)
    assert expected_text in str(diagnostic)


def test_all_errors_are_reported_together(tmp_path):
    path = tmp_path / "search.yaml"
    path.write_text("spec: missing.yaml\nspace:\n  train.lr: {low: 1}\nsearch: {sampler: best}\n")
    with pytest.raises(InputError) as exc_info:
        load_sweep(path)
    assert [diagnostic.line for diagnostic in exc_info.value.diagnostics] == [1, 3, 4]


def test_spec_file_is_rejected_as_sweep(tmp_path):
    with pytest.raises(InputError, match="hybridc train"):
        load_sweep(write_yaml(tmp_path / "tiny.yaml", TINY_SPEC))


def test_bundled_sweeps_yield_valid_candidates(root):
    for path in sorted((root / "sweeps").glob("*.yaml")):
        search = SearchController(load_sweep(path), None)
        assert search.prefetch_trial(), path


def test_paper_sweeps_cover_all_configurations(root):
    results = enumerate_grid(root / "sweeps" / "paper_grid.yaml")
    networks = [trial.values["network"] for trial in results.trials]
    assert {name: networks.count(name) for name in networks} == {"hybrid": 24, "twin": 24, "ffann": 1, "ffsnn": 1}
    assert results.trials[0].metrics["parameters"] == 64875 - 44
    kinds = {spec.neuron.surrogate.kind for spec in load_grid_specs(root / "sweeps" / "paper_surrogates.yaml")}
    assert kinds == {"triangle", "sigmoid", "fast_sigmoid", "taylor", "linear", "relu"}
