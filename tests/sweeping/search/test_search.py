"""Sampling, rejection, early stopping and resumption of a search with simulated workers."""

import math
import signal
import statistics

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from hybridc.errors import InputError
from hybridc.graph import load_spec
from hybridc.spec import dump_spec
from hybridc.sweeping.config.schema import Resources
from hybridc.sweeping.execution.interrupts import record_interrupts
from hybridc.sweeping.execution.resources import GIB, build_resource_request, count_trial_slots
from hybridc.sweeping.job import FailureReport, Job, run_job
from support.simulated_sweeps import open_search, simulate_trial, simulate_trials
from support.tiny_training import TINY_SPEC, read_csv_rows

LR_SPACE = {"train.lr": {"low": 1e-4, "high": 1.0, "log": True}}
SAMPLERS = ["tpe", *(pytest.param(name, marks=pytest.mark.full) for name in ("nsga2", "random"))]


def get_unimodal_metrics(spec, seed_index, epoch):
    """Return an accuracy that peaks at train.lr = 1e-3, and a cost proportional to backbone.growth."""
    return {"accuracy": 1 / (1 + abs(math.log10(spec.train.lr) + 3)), "ops": 100.0 * spec.backbone.growth}


def sample_all_candidates(search):
    """Sample and validate every candidate without training it."""
    while search.has_next_trial:
        search.draw_trial()
    return search.results.trials


def test_rejected_candidates_record_cause_and_use_no_budget(tmp_path):
    space = {"backbone.growth": {"choice": [0, 2, 4, 64]}, "neuron.tau_syn_ms": {"choice": [0, 1e-8]}}
    constraints = {"parameters": {"max": 10_000}}
    results = simulate_trials(
        open_search(tmp_path, space, constraints=constraints, search={"sampler": "grid", "trials": 3})
    )
    assert [trial.values["backbone.growth"] for trial in results.trials] == [2, 4]
    results.write_tables()
    causes = [row["cause"].split()[0] for row in read_csv_rows(tmp_path / "out" / "rejected.csv")]
    assert causes == ["invalid:", "invalid:", "duplicate", "duplicate", "parameters", "parameters"]
    assert [row["state"] for row in read_csv_rows(tmp_path / "out" / "trials.csv")] == ["complete"] * 2


@pytest.mark.parametrize(
    "metric", ["parameters", "neurons", "fan_in", "depth", "longest_delay", "receptive_field", "state_size"]
)
def test_static_constraint_rejects_candidates(tmp_path, metric):
    space = {"backbone.layers_per_block": [1, 2]}
    smallest_trial = open_search(tmp_path / "unconstrained", space, search={"sampler": "grid"}).draw_trial()
    trials = sample_all_candidates(
        open_search(tmp_path, space, constraints={metric: {"max": smallest_trial.metrics[metric]}})
    )
    assert [trial.values for trial in trials] == [smallest_trial.values]


def test_weight_bytes_constraint_limits_bit_width(tmp_path):
    space = {"backbone.quantize.weights": [8, 4, 2]}
    unconstrained_trials = sample_all_candidates(
        open_search(tmp_path / "unconstrained", space, search={"sampler": "grid"})
    )
    sizes = {trial.values["backbone.quantize.weights"]: trial.metrics["weight_bytes"] for trial in unconstrained_trials}
    trials = sample_all_candidates(open_search(tmp_path, space, constraints={"weight_bytes": {"max": sizes[4]}}))
    assert sorted(trial.values["backbone.quantize.weights"] for trial in trials) == [2, 4]


@pytest.mark.parametrize("sampler", [SAMPLERS[0], "nsga2", SAMPLERS[2]])
def test_small_space_is_exhausted_without_duplicates(tmp_path, sampler):
    space = {"backbone.growth": {"low": 1, "high": 6}, "backbone.family": ["vgg", "densenet"]}
    results = simulate_trials(
        open_search(tmp_path, space, search={"sampler": sampler, "trials": 50}), get_unimodal_metrics
    )
    assert len({tuple(trial.values.values()) for trial in results.trials}) == len(results.trials) == 12
    assert "every point" in results.stop_reason


@pytest.mark.parametrize("sampler", SAMPLERS[:2])
@pytest.mark.slow
def test_sampler_adapts_to_scores_and_rejections(tmp_path, sampler):
    space = LR_SPACE | {"backbone.growth": {"low": 1, "high": 40}}
    sections = {"objectives": {"accuracy": "max"}, "constraints": {"fan_in": {"max": 9 * 2 * 10}}}
    search = {"trials": 40, "finalists": False}
    results_by_sampler = {
        name: simulate_trials(
            open_search(tmp_path / name, space, search=search | {"sampler": name}, **sections), get_unimodal_metrics
        )
        for name in (sampler, "random")
    }
    assert len(results_by_sampler[sampler].rejected) < 0.75 * len(results_by_sampler["random"].rejected)
    late_accuracy = {
        name: statistics.fmean(trial.metrics["accuracy"] for trial in results_by_sampler[name].trials[20:])
        for name in results_by_sampler
    }
    assert late_accuracy[sampler] > late_accuracy["random"] + 0.05


def test_infeasible_and_failed_trials_are_excluded_from_front(tmp_path):
    def get_metrics(spec, seed_index, epoch):
        growth = spec.backbone.growth
        if growth == 1:
            return FailureReport("training diverged", is_caused_by_spec=True)
        return {"accuracy": growth / 10, "ops": growth * 1.0}

    sections = {"constraints": {"ops": {"max": 3}}, "search": {"sampler": "grid"}}
    results = simulate_trials(open_search(tmp_path, {"backbone.growth": [1, 2, 3, 4]}, **sections), get_metrics)
    rows = read_csv_rows(tmp_path / "out" / "trials.csv")
    assert [(row["state"], row["pareto"], row["cause"]) for row in rows] == [
        ("failed", "False", "training diverged"),
        ("complete", "True", ""),
        ("complete", "True", ""),
        ("infeasible", "False", "ops is 4, above 3"),
    ]
    assert [trial.number for trial in results.front] == [2, 1]
    assert load_spec(tmp_path / "out" / "best.yaml").backbone.growth == 3


def test_repeats_report_mean_and_standard_error(tmp_path):
    def get_metrics(spec, seed_index, epoch):
        return {"accuracy": [0.5, 0.6, 1.0][seed_index] if epoch == 3 else 0.1, "ops": 10.0 * epoch}

    simulate_trials(open_search(tmp_path, LR_SPACE, search={"trials": 1, "repeats": 3}), get_metrics)
    (row,) = read_csv_rows(tmp_path / "out" / "trials.csv")
    actual = [float(row[name]) for name in ("accuracy", "accuracy_se", "ops", "ops_se")]
    assert actual == pytest.approx([0.7, math.sqrt(0.07 / 3), 30, 0])
    assert sorted(path.name for path in (tmp_path / "out" / "trials").iterdir()) == ["000", "000-1", "000-2"]


def test_asha_stops_dominated_trials_and_excludes_stopped_from_front(tmp_path):
    metrics_by_growth = {1: (0.6, 50.0), 2: (0.5, 60.0), 3: (0.1, 5.0), 4: (0.7, 90.0), 5: (0.55, 55.0)}

    def get_metrics(spec, seed_index, epoch):
        accuracy, ops = metrics_by_growth[spec.backbone.growth]
        # After epoch 1, trial 0 becomes too expensive to dominate the stopped trials.
        is_expensive = epoch > 1 and spec.backbone.growth == 1
        return {"accuracy": accuracy + 0.01 * epoch, "ops": 80.0 if is_expensive else ops}

    settings = {"sampler": "grid", "asha": {"grace_epochs": 1, "reduction": 3}}
    simulate_trials(
        open_search(tmp_path, {"backbone.growth": list(metrics_by_growth)}, search=settings),
        get_metrics,
        max_trial_count=4,
    )
    results = simulate_trials(
        open_search(tmp_path, {"backbone.growth": list(metrics_by_growth)}, search=settings), get_metrics
    )
    assert [trial.state for trial in results.trials] == ["complete", "stopped", "complete", "complete", "stopped"]
    assert [len(trial.curves[0]) for trial in results.trials] == [3, 1, 3, 3, 1]
    assert [trial.number for trial in results.front] == [3, 0, 2]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_nested_choices_with_two_objectives_and_early_stopping(tmp_path, sampler):
    options = [{"kind": "triangle"}, {"kind": "fast_sigmoid", "slope": {"low": 5, "high": 25}}]
    space = LR_SPACE | {"neuron.surrogate": {"choice": options}}
    settings = {"sampler": sampler, "trials": 14, "startup": 4, "asha": {"grace_epochs": 1}}
    results = simulate_trials(open_search(tmp_path, space, search=settings), get_unimodal_metrics)
    assert {trial.state for trial in results.trials} == {"complete", "stopped"}
    assert {trial.values["neuron.surrogate"] for trial in results.trials} == {"triangle", "fast_sigmoid"}
    for trial in results.trials:
        assert trial.load_spec().neuron.surrogate.options.get("slope") == trial.values.get("neuron.surrogate.slope")


@pytest.mark.parametrize("sampler", [*SAMPLERS, "grid"])
@pytest.mark.slow
def test_resumed_search_matches_uninterrupted_search(tmp_path, sampler):
    space = {"train.lr": {"low": 0.001, "high": 0.1, "step": 0.001}}
    settings = {"sampler": sampler, "trials": 6, "startup": 2}
    expected_results = simulate_trials(
        open_search(tmp_path / "uninterrupted", space, search=settings), get_unimodal_metrics
    )

    interrupted_search = open_search(tmp_path, space, search=settings)
    simulate_trials(interrupted_search, get_unimodal_metrics, max_trial_count=3)
    while not (running_trial := interrupted_search.draw_trial()):
        pass
    interrupted_search.on_trial_start(running_trial)
    with (tmp_path / "out" / "study.log").open("ab") as journal:
        journal.write(b'{"op_code":8,"wor')

    trained_specs = []
    resumed_search = open_search(tmp_path, space, search=settings)
    results = simulate_trials(
        resumed_search, lambda spec, *args: trained_specs.append(spec) or get_unimodal_metrics(spec, *args)
    )
    learning_rates = [trial.values["train.lr"] for trial in results.trials]
    assert learning_rates == [trial.values["train.lr"] for trial in expected_results.trials]
    assert len(set(learning_rates)) == 6 and {spec.train.lr for spec in trained_specs if spec.train.seed == 0} == set(
        learning_rates[3:]
    )
    assert [trial.number for trial in results.finalists] == [trial.number for trial in expected_results.finalists] != []


def test_search_recovers_from_journal_truncated_at_any_line(tmp_path):
    settings = {"trials": 1, "finalists": {"seeds": 1}}
    simulate_trials(open_search(tmp_path, LR_SPACE, search=settings), get_unimodal_metrics)
    journal = tmp_path / "out" / "study.log"
    lines = journal.read_bytes().splitlines(keepends=True)
    for line_count in range(len(lines)):
        journal.write_bytes(b"".join(lines[:line_count]))
        results = simulate_trials(search := open_search(tmp_path, LR_SPACE, search=settings), get_unimodal_metrics)
        for trial in [trial for trial in results.trials if trial.is_active]:
            simulate_trial(search, trial, get_unimodal_metrics)
        assert [trial.state for trial in results.trials + results.retrained_trials] == ["complete"] * 2
        assert len(search.study.optuna_study.best_trials) == 1


def test_discarded_keyboard_interrupt_is_raised_again():
    with record_interrupts() as raise_if_interrupted:
        raise_if_interrupted()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            raise_if_interrupted()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_time_limit_ends_sampling(tmp_path):
    assert not open_search(tmp_path, LR_SPACE, search={"minutes": 1e-12}).has_next_trial


def test_optuna_loads_journal_and_finds_same_front(tmp_path):
    space = LR_SPACE | {"backbone.growth": {"low": 1, "high": 8}}
    results = simulate_trials(open_search(tmp_path, space, search={"trials": 12}), get_unimodal_metrics)
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "out" / "study.log")))
    best_trials = optuna.load_study(study_name=None, storage=storage).best_trials
    assert {trial.params["train.lr"] for trial in best_trials} == {trial.values["train.lr"] for trial in results.front}


def test_worker_reports_crash_with_cause(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda thread_count: None)
    monkeypatch.setattr("hybridc.training.Trainer.run_epoch", lambda *_: 1 / 0)
    (report,) = run_job(Job(dump_spec(load_spec(TINY_SPEC))))
    assert "ZeroDivisionError" in report.cause and not report.is_caused_by_spec


def test_trial_slots_do_not_oversubscribe_resources(root):
    node = {"CPU": 16, "GPU": 2, "memory": 20 * GIB}

    def count_slots(overrides, **resource_fields):
        spec = load_spec(root / "specs" / "densenet.yaml", overrides)
        return count_trial_slots(build_resource_request(spec, Resources(**resource_fields), [node]), [node])

    assert (count_slots({}), count_slots({}, cpus=5), count_slots({}, memory_gb=3)) == (16, 3, 6)
    assert (count_slots({"train.device": "cuda"}), count_slots({"train.device": "cuda"}, gpus=0.25)) == (2, 8)
    assert count_slots({"neuron.model": "relu"}) < 6
    assert count_slots({"neuron.model": "relu", "train.batch_size": 1024}) == 1
    with pytest.raises(InputError, match="no node has the 32 cores"):
        count_slots({}, cpus=32)
