"""Pruning of the cases and options that `--set` leaves empty."""

import json

import pytest

import hybridc
from hybridc.sweeping.config.load import load_sweep
from support.simulated_sweeps import open_search, simulate_trials, use_in_process_workers
from support.tiny_training import write_sweep

GRID_SEARCH = {"sampler": "grid", "finalists": False}
SEED_SPACE = {"train.seed": [0]}
STEP_SPACE = {"steps": {"cases": {count: {"input.steps": count, "input.dt_ms": 48 // count} for count in (6, 12, 24)}}}
STEP_OVERRIDES = {"input.steps": 10, "input.dt_ms": 32}


def simulate_grid(directory, space, overrides):
    results = simulate_trials(open_search(directory, SEED_SPACE | space, overrides, search=GRID_SEARCH))
    assert not results.rejected
    return results.trials


def test_entry_with_only_emptied_cases_is_removed(tmp_path):
    (trial,) = simulate_grid(tmp_path, STEP_SPACE, STEP_OVERRIDES)
    assert trial.values == {"train.seed": 0} and trial.load_spec().input.steps == 10


def test_case_is_not_labeled_with_overridden_value(tmp_path):
    trials = simulate_grid(tmp_path, STEP_SPACE, {"input.steps": 10})
    assert [trial.values["steps"] for trial in trials] == [f"{{input.dt_ms: {dt_ms}}}" for dt_ms in (8, 4, 2)]


@pytest.mark.parametrize(
    ("extra_cases", "expected_labels"), [({}, ["base", "vgg"]), ({"baseline": {}}, ["baseline", "vgg"])]
)
def test_emptied_cases_are_merged(tmp_path, extra_cases, expected_labels):
    cases = extra_cases | {"narrow": {"backbone.growth": 2}, "wide": {"backbone": {"growth": 8}}}
    cases["vgg"] = {"backbone.growth": 4, "backbone.family": "vgg"}
    trials = simulate_grid(tmp_path, {"net": {"cases": cases}}, {"backbone.growth": 6})
    assert [trial.values["net"] for trial in trials] == expected_labels


@pytest.mark.parametrize("use_shorthand", [False, True])
def test_emptied_option_does_not_reset_section(tmp_path, use_shorthand):
    options = [{"growth": 2}, {"growth": 8}, {"growth": 3, "family": "vgg"}]
    trials = simulate_grid(
        tmp_path, {"backbone": options if use_shorthand else {"choice": options}}, {"backbone.growth": 6}
    )
    backbones = [trial.load_spec().backbone for trial in trials]
    assert [(backbone.family, backbone.growth, backbone.blocks) for backbone in backbones] == [
        ("densenet", 6, 1),
        ("vgg", 6, 1),
    ]


def test_unpruned_stored_sweep_resumes(tmp_path, monkeypatch):
    settings = {"train.epochs": 1, "train.backend": "torch"}
    path = write_sweep(tmp_path, SEED_SPACE | STEP_SPACE, set=settings, search=GRID_SEARCH | {"test_finalists": False})
    with use_in_process_workers():
        with monkeypatch.context() as patch:
            patch.setattr("hybridc.sweeping.config.load.prune_space", lambda space, original: None)
            initial_results = hybridc.sweep(path, out=tmp_path / "out", overrides=STEP_OVERRIDES)
        # Rewrite the definition in the released format.
        definition_path = tmp_path / "out" / "sweep.json"
        definition = json.loads(definition_path.read_text()) | {"version": 1}
        del definition["pruned"], definition["checksum"]
        definition_path.write_text(json.dumps(definition))
        resumed_results = hybridc.sweep(path, out=tmp_path / "out", overrides=STEP_OVERRIDES, resume=True)
    assert resumed_results.trials == initial_results.trials and "steps" in resumed_results.sweep.space
    assert "steps" not in load_sweep(path, STEP_OVERRIDES).space
