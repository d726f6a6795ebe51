"""Confidence intervals, statistical ties and parameter importance."""

import numpy as np
import pytest
from rich.console import Console

import hybridc
from hybridc.data import load_data
from hybridc.report.html.sweep_page import write_sweep_page
from hybridc.report.terminal.sweep import build_sweep_summary
from hybridc.sweeping.job import estimate_sampling_errors
from hybridc.sweeping.results.confidence import compute_estimate
from hybridc.sweeping.results.importance import compute_importances
from hybridc.sweeping.results.trials import Trial
from hybridc.training.evaluation.metrics import compute_metrics
from support.simulated_sweeps import open_search, simulate_trials
from support.tiny_training import TINY_SPEC, read_csv_rows


@pytest.mark.parametrize(  # Newcombe 1998, table II
    ("correct_count", "sample_count", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)],
)
def test_accuracy_interval_matches_wilson_reference(correct_count, sample_count, low, high):
    estimate = compute_estimate("accuracy", correct_count / sample_count, sample_count, None, None)
    assert (estimate.low, estimate.high) == pytest.approx((low, high), abs=1e-4)


def test_seed_error_only_widens_interval():
    single_seed, low_variance, high_variance = (
        compute_estimate("accuracy", 0.7, 81, None, error) for error in (None, 0.003, 0.05)
    )
    assert high_variance.low < low_variance.low < single_seed.low < 0.61
    assert compute_estimate("ops", 100.0, 81, 3.0, 4.0).high == pytest.approx(100 + 1.96 * 5)
    assert compute_estimate("parameters", 100, 81, None, None).low is None


@pytest.mark.parametrize(
    ("sample_count", "expected_ties"), [(81, ["True", "True", "True", "False"]), (20_000, ["True"] + ["False"] * 3)]
)
def test_reports_list_statistically_tied_trials(tmp_path, sample_count, expected_ties):
    def get_metrics(spec, seed_index, epoch):
        return {"accuracy": [0.73, 0.71, 0.66, 0.4][spec.backbone.growth - 1], "samples": sample_count}

    results = simulate_trials(
        open_search(tmp_path, {"backbone.growth": [1, 2, 3, 4]}, search={"sampler": "grid"}), get_metrics
    )
    rows = read_csv_rows(results.path / "trials.csv")
    assert [row["tied_with_best"] for row in rows] == expected_ties
    assert all(float(row["accuracy_low"]) < float(row["accuracy"]) < float(row["accuracy_high"]) for row in rows)
    assert {row["samples"] for row in rows} == {str(sample_count)}
    console = Console(width=300)
    with console.capture() as capture:
        console.print(build_sweep_summary(results))
    assert ("trial 0 is statistically tied with 1, 2." in capture.get()) == (sample_count == 81)
    write_sweep_page(results, page := tmp_path / "report.html")
    assert f"on {sample_count:,} validation samples" in page.read_text(encoding="utf-8")


def test_sampling_error_matches_per_sample_standard_error(tmp_path):
    run = hybridc.train(TINY_SPEC, out=tmp_path, overrides={"train.epochs": 1})
    model, data = hybridc.load(run), load_data(run.spec)
    sample_count = len(data.validation)
    per_sample_ops = [
        compute_metrics(model, data.validation, indices=np.array([i]))["ops"] for i in range(sample_count)
    ]
    errors = estimate_sampling_errors(run.spec, (tmp_path / "weights.pt").read_bytes(), data)
    assert errors["ops"] == pytest.approx(np.std(per_sample_ops, ddof=1) / sample_count**0.5, rel=0.4)


def make_random_trials(get_accuracy, trial_count, seed):
    rng, trials = np.random.default_rng(seed), []
    for number in range(trial_count):
        values = {"lr": rng.random(), "growth": int(rng.integers(1, 4)), "family": str(rng.choice(["a", "b"]))}
        values["lr_proxy"] = values["lr"] + 0.3 * rng.normal()
        if number < 4:
            values["width"] = number
        trials.append(Trial(values, state="complete", metrics={"accuracy": get_accuracy(values) + 0.1 * rng.normal()}))
    return trials


def test_importance_selects_causal_and_ignores_correlated_parameters():
    trials = make_random_trials(lambda values: 2 * values["lr"] + 0.6 * (values["family"] == "a"), 60, 0)
    importances = compute_importances(trials, "accuracy")
    assert list(importances) == ["lr", "family"] and 0.7 < sum(importances.values()) <= 1


def test_importance_is_empty_for_noise_or_small_samples():
    assert (
        sum(bool(compute_importances(make_random_trials(lambda values: 0, 30, seed), "accuracy")) for seed in range(40))
        <= 4
    )
    assert not compute_importances(make_random_trials(lambda values: 9 * values["lr"], 8, 0), "accuracy")
    assert "width" not in compute_importances(
        make_random_trials(lambda values: 9 * values.get("width", 0), 30, 0), "accuracy"
    )
