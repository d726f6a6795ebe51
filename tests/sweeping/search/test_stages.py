"""Promotion between stages, finalists, time limits and the worker environment."""

import io
import math
from pathlib import Path

import pytest
import torch
from rich.console import Console

import hybridc
from hybridc.errors import InputError
from hybridc.graph import load_spec
from hybridc.report.html.sweep_page import write_sweep_page
from hybridc.report.terminal.sweep import SweepDisplay, build_sweep_summary
from hybridc.runs import Run, stored
from hybridc.spec import dump_spec, parse_overrides
from hybridc.sweeping import open_results
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.execution.cluster import create_private_home, get_gpu_environment
from hybridc.sweeping.job import Job, TimeLimitReport, read_source_runs, run_job
from hybridc.sweeping.results.pareto import iterate_ranked_trials, rank_by_cost_bins
from hybridc.sweeping.results.trials import Trial
from support.simulated_sweeps import open_search, simulate_trial, simulate_trials
from support.tiny_training import TINY_SPEC, read_csv_rows, write_sweep

GROWTH_SPACE = {"backbone.growth": {"low": 1, "high": 8}}
FIRST_STAGE = {"set": {"data.limit": 20, "train.epochs": 1}, "keep": 0.5}
STAGED_SEARCH = {
    "sampler": "grid",
    "stages": [FIRST_STAGE],
    "finalists": {"count": 2, "seeds": 2, "set": {"train.epochs": 2}},
}


def open_staged_search(directory, **search):
    return open_search(directory, GROWTH_SPACE, objectives={"accuracy": "max"}, search=STAGED_SEARCH | search)


def get_growth_metrics(spec, seed_index, epoch):
    """Return an accuracy that increases with backbone.growth, except that growth 8 is worst after the first stage."""
    growth = spec.backbone.growth
    return {"accuracy": 0.1 if growth == 8 and spec.data.limit != 20 else growth / 10}


def get_growth_values(trials):
    return sorted(trial.values["backbone.growth"] for trial in trials)


def test_best_trials_are_promoted_and_finalists_retrain_on_all_data(tmp_path):
    search = open_staged_search(tmp_path)
    results = simulate_trials(search, get_growth_metrics)
    assert [get_growth_values(stage) for stage in results.stages] == [[1, 2, 3, 4, 5, 6, 7, 8], [5, 6, 7, 8], [6, 7]]
    specs = [stage[0].load_spec() for stage in results.stages]
    assert [(spec.data.limit, spec.train.epochs, spec.train.seed) for spec in specs] == [
        (20, 1, 0),
        (60, 3, 0),
        (None, 2, 1),
    ]
    assert [search.build_job(stage[0]).initial_weights for stage in results.stages] == [
        [],
        [b"weights of trial 7 at stage 0"],
        [],
    ]
    assert load_spec(results.path / "best.yaml") == Run.open(results.path / "finalists" / "006").spec
    assert Run.open(results.path / "finalists" / "006-1").spec.train.seed == 2

    rows = read_csv_rows(results.path / "trials.csv")
    assert [row["stage"] for row in rows] == list("11112222")
    assert [row["run"] for row in rows if row["pareto"] == "True"] == ["trials/006-stage2"]
    assert [row["trial"] for row in read_csv_rows(results.path / "finalists.csv")] == ["6", "5"]
    assert reload_results(search).stages == results.stages


def reload_results(search):
    stored.write_json(search.results.path / "sweep.json", search.sweep.to_dict())
    return open_results(search.results.path)


def test_terminal_and_page_show_stages_and_test_scores(tmp_path):
    search = open_staged_search(tmp_path)
    console = Console(file=io.StringIO(), width=200)
    display = SweepDisplay(console)
    display.update_results(simulate_trials(search, get_growth_metrics, max_trial_count=13))
    console.print(display)
    results = simulate_trials(search, get_growth_metrics)
    for trial in results.finalists:
        for directory in results.get_run_directories(trial):
            stored.write_json(directory / "test.json", {"accuracy": 0.65, "samples": 400})
    console.print(build_sweep_summary(results))
    write_sweep_page(results, page := tmp_path / "report.html")
    assert "stage 2 front" in console.file.getvalue()
    for text in (" ".join(console.file.getvalue().split()), page.read_text(encoding="utf-8")):
        assert "Mean of 2 seeds on 100 validation samples and 400 test samples" in text
        assert "(60.20 to 69.51)" in text


def test_changed_time_step_prevents_warm_start(tmp_path):
    search = open_staged_search(tmp_path, stages=[{"set": {"input.dt_ms": 8, "input.steps": 6}}], finalists=False)
    results = simulate_trials(search)
    assert len(results.stages[1]) == 2
    assert not any(search.build_job(trial).initial_weights for trial in results.stages[1])


def test_certain_promotions_do_not_wait_for_running_trials(tmp_path):
    search = open_staged_search(tmp_path)
    *fast_trials, slow_trial = [search.draw_trial() for _ in range(8)]
    for trial in fast_trials:
        simulate_trial(search, trial, get_growth_metrics)
    assert get_growth_values(simulate_trials(search, get_growth_metrics).stages[1]) == [5, 6, 7]
    assert not search.results.retrained_trials
    simulate_trial(search, slow_trial, get_growth_metrics)
    assert [get_growth_values(stage) for stage in simulate_trials(search).stages[1:]] == [[5, 6, 7, 8], [6, 7]]


@pytest.mark.parametrize("trial_count", [pytest.param(8, marks=pytest.mark.full), 10, 13])
@pytest.mark.slow
def test_staged_sweep_resumes_in_any_stage(tmp_path, trial_count):
    simulate_trials(open_staged_search(tmp_path), get_growth_metrics, max_trial_count=trial_count)
    results = simulate_trials(open_staged_search(tmp_path), get_growth_metrics)
    assert [get_growth_values(stage) for stage in results.stages[1:]] == [[5, 6, 7, 8], [6, 7]]
    assert not open_staged_search(tmp_path).prefetch_trial()


def test_extended_sweep_promotes_new_best_trials(tmp_path):
    simulate_trials(open_staged_search(tmp_path, trials=4), get_growth_metrics)
    results = simulate_trials(open_staged_search(tmp_path, trials=7), get_growth_metrics)
    assert get_growth_values(results.retrained_trials) == [3, 4, 6, 7]
    assert load_spec(results.path / "best.yaml").backbone.growth == 7


@pytest.mark.parametrize("infeasible_data_limit", [60, None])
def test_trial_infeasible_in_later_stage_is_not_best(tmp_path, infeasible_data_limit):
    search = open_search(tmp_path, GROWTH_SPACE, search=STAGED_SEARCH, constraints={"ops": {"max": 500}})
    simulate_trials(search, max_trial_count=8)
    assert (tmp_path / "out" / "best.yaml").exists()
    results = simulate_trials(
        search,
        lambda spec, *_: {"ops": 900.0 if spec.data.limit == infeasible_data_limit else spec.backbone.growth * 1.0},
    )
    assert results.best is None and not (tmp_path / "out" / "best.yaml").exists()


def test_ranking_maximizes_front_hypervolume_before_dominated_trials():
    points = [(0.9, 90), (0.89, 89), (0.8, 20), (0.2, 19), (0.85, 95), (0.1, 99)]
    trials = [
        Trial({}, state="complete", number=number, metrics={"accuracy": accuracy, "ops": ops})
        for number, (accuracy, ops) in enumerate(points)
    ]
    order = [trial.number for trial in iterate_ranked_trials(trials, {"accuracy": "max", "ops": "min"})]
    assert order[:2] == [0, 2] and order[4:] == [4, 5]


def test_ranking_by_cost_bins_covers_all_costs():
    points = [(0.62, 1.0), (0.61, 0.9), (0.60, 0.8), (0.59, 3.0), (0.58, 3.1), (0.57, 9.0)]
    trials = [
        Trial({}, state="complete", number=number, metrics={"accuracy": accuracy, "ops": ops})
        for number, (accuracy, ops) in enumerate(points)
    ]
    order = [trial.number for trial in rank_by_cost_bins(trials, {"accuracy": "max", "ops": "min"}, 3)]
    assert order[:3] == [0, 3, 5] and sorted(order) == list(range(6))


def test_best_spec_has_no_data_limit_without_finalists(tmp_path):
    results = simulate_trials(open_search(tmp_path, GROWTH_SPACE, search={"trials": 1, "finalists": False}))
    assert results.finalists == results.front and not results.retrained_trials
    assert (results.best.load_spec().data.limit, load_spec(results.path / "best.yaml").data.limit) == (60, None)


@pytest.mark.parametrize(("version", "finalist_count", "limit_seconds"), [(1, 0, math.inf), (2, 3, 60), (3, 3, 60)])
def test_finalists_and_time_limit_are_defaults_since_version_2(tmp_path, version, finalist_count, limit_seconds):
    search = open_search(tmp_path, GROWTH_SPACE, version=version, search={"trials": 4, "minutes": 12})
    results = simulate_trials(search)
    assert len(results.retrained_trials) == finalist_count
    assert search.build_job(results.trials[0]).time_limit_seconds == limit_seconds


def test_override_takes_precedence_in_every_stage(tmp_path):
    path = write_sweep(tmp_path, GROWTH_SPACE, search=STAGED_SEARCH | {"asha": True})
    assignments = ["train.epochs=7", "stages.0.set.data.limit=30", "finalists.set.train.lr=0.5", "asha.reduction=4"]
    sweep = load_sweep(path, parse_overrides(assignments))
    specs = [sweep.build_stage_spec(sweep.base, stage) for stage in sweep.stages]
    assert [(spec.train.epochs, spec.data.limit) for spec in specs] == [(7, 30), (7, 60), (7, None)]
    assert [spec.train.lr == 0.5 for spec in specs] == [False, False, True]
    assert sweep.config.search.asha.reduction == 4


@pytest.mark.parametrize(("sampler", "expect_stop"), [("random", True), ("grid", False)])
def test_trial_far_slower_than_median_is_stopped(tmp_path, sampler, expect_stop):
    search = open_search(tmp_path, GROWTH_SPACE, search={"sampler": sampler, "finalists": False})
    slow_trial = search.draw_trial()
    assert search.build_job(slow_trial).time_limit_seconds == math.inf
    simulate_trials(search, lambda *_: {"seconds": 10})
    simulate_trial(search, slow_trial, lambda *_: {"seconds": 400})
    assert (slow_trial.state == "stopped", "estimated 20 minutes" in slow_trial.cause) == (expect_stop, expect_stop)


def test_time_limit_scales_with_search_minutes(tmp_path):
    search = open_search(tmp_path, GROWTH_SPACE, search={"minutes": 12})
    assert search.build_job(search.draw_trial()).time_limit_seconds == 180


def build_tiny_job(overrides, **fields):
    spec = load_spec(TINY_SPEC, overrides)
    return Job(dump_spec(spec), thread_count=torch.get_num_threads(), source_runs=read_source_runs(spec), **fields)


def test_worker_aborts_mid_epoch_on_time_limit():
    (report,) = run_job(build_tiny_job({"train.epochs": 10_000, "train.batch_size": 4}, time_limit_seconds=1e-3))
    assert isinstance(report, TimeLimitReport) and report.estimated_seconds > report.limit_seconds


def test_worker_loads_weights_without_access_to_source_directory(tmp_path):
    source_run = hybridc.train(TINY_SPEC, out=tmp_path / "source")
    no_update_overrides = {"train.epochs": 1, "train.lr": 1e-12, "train.seed": 5}
    jobs = [
        build_tiny_job(no_update_overrides | {"train.backbone_from": str(source_run.path)}),
        build_tiny_job(no_update_overrides, initial_weights=[(source_run.path / "weights.pt").read_bytes()]),
    ]
    expected = source_run.metrics["validation"]["bandwidth_mev_s"]
    source_run.path.rename(tmp_path / "moved")
    for job in jobs:
        (report,) = run_job(job)
        assert report.artifacts.metrics["validation"]["bandwidth_mev_s"] == pytest.approx(expected, rel=1e-3)


def test_gpu_index_restricts_visible_devices(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (get_gpu_environment("cuda", None), get_gpu_environment("cuda:1", None)) == (
        {},
        {"CUDA_VISIBLE_DEVICES": "1"},
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert get_gpu_environment("cuda:1", None) == {"CUDA_VISIBLE_DEVICES": "6"}
    for device, address in [("cuda:2", None), ("cuda:1", "auto")]:
        with pytest.raises(InputError, match=r"Set train\.device to cuda"):
            get_gpu_environment(device, address)
    monkeypatch.setattr("hybridc.sweeping.job._train_seeds", lambda job, spec: [spec.train.device])
    assert list(run_job(build_tiny_job({"train.device": "cuda:1"}))) == ["cuda"]


def test_private_home_preserves_triton_cache_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_HOME", raising=False)
    assert create_private_home(tmp_path)["TRITON_HOME"] == str(Path.home())
