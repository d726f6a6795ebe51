"""End-to-end sweeps whose trials train in the test process. test_on_ray.py covers the behavior that depends on Ray."""

import json
import sys

import pytest

import hybridc
from conftest import run_in_process
from hybridc.graph import load_spec
from hybridc.report.html.run_page import write_report
from hybridc.runs import Run
from hybridc.sweeping.config.load import load_sweep
from hybridc.sweeping.search.stages import count_promotion_slots
from support.nmnist_server import serve_nmnist
from support.simulated_sweeps import use_in_process_workers
from support.tiny_training import DIRECTORY_SPEC, TINY_SPEC, read_csv_rows, write_dataset, write_sweep

TORCH_BACKEND = {"train.backend": "torch"}  # avoids kernel compilation
GRID_SEARCH = {"sampler": "grid", "finalists": False}


@pytest.fixture(autouse=True)
def in_process_workers(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # makes `import ray` raise
    with use_in_process_workers():
        yield


def run_sweep_command(*arguments, cwd, exit_code=0):
    result = run_in_process(["sweep", *map(str, arguments)], cwd)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result


@pytest.mark.slow
def test_grid_with_failures_scores_trained_points_and_stores_usable_runs(tmp_path, cli):
    cases = {
        "valid": {"backbone.growth": {"choice": [2, 4]}},
        "diverges": {"train.lr": 1e30},
        "silent": {"train.penalties.bandwidth": 1e4, "train.lr": 0.5, "train.epochs": 8, "train.rate_band": None},
        "invalid": {"backbone.growth": 0},
    }
    constant_paths = [
        f"data.augment.{name}" for name in ("shift", "zoom", "cutout", "drop", "time_shift_ms", "speed", "join")
    ]
    constant_paths += [f"train.{name}" for name in ("penalties.activity", "penalties.homeostasis", "label_smoothing")]
    constant_paths += ["train.weight_decay", "train.schedule.warmup"]
    space = {name: {"choice": [0]} for name in constant_paths} | {"case": {"cases": cases}}
    sections = {"set": TORCH_BACKEND, "objectives": {"ops": "min"}, "search": GRID_SEARCH | {"repeats": 2}}
    write_sweep(tmp_path / "project", space, DIRECTORY_SPEC, **sections)
    working_directory = tmp_path / "work"
    output_directory = working_directory / "runs" / "first"
    write_dataset(working_directory / "data")

    arguments = ["../project/search.yaml", "--data", "./data", "--out", "./runs/first"]
    stdout = run_sweep_command(*arguments, cwd=working_directory).stdout
    assert stdout.startswith("Pareto front") and "rejected as invalid: backbone.growth" in stdout
    rows = read_csv_rows(output_directory / "trials.csv")
    assert [row["state"] for row in rows] == ["complete", "complete", "failed", "failed"]
    assert "diverged" in rows[2]["cause"] and "silent" in rows[3]["cause"]
    assert [bool(row["test_accuracy"]) for row in rows] == [True, True, False, False]
    assert max(len(str(path.relative_to(output_directory))) for path in output_directory.rglob("*")) < 40
    best = min(rows[:2], key=lambda row: float(row["ops"]))
    assert [row for row in rows if row["pareto"] == "True"] == [best]
    assert load_spec(output_directory / "best.yaml") == Run.open(output_directory / best["run"]).spec
    for text in (stdout, (output_directory / "report.html").read_text(encoding="utf-8")):
        assert "Pareto front" in text and "Other points of the grid" in text

    # `train` reproduces a trial, and the other commands accept a trial's run directories.
    runs = [output_directory / best["run"], output_directory / f"{best['run']}-1"]
    assert [Run.open(run).spec.train.seed for run in runs] == [0, 1]
    cli("train", output_directory / "best.yaml", "--out", tmp_path / "retrained")
    assert Run.open(tmp_path / "retrained").metrics["validation"] == Run.open(runs[0]).metrics["validation"]
    scores = [json.loads(cli("eval", run, "--json").stdout)["accuracy"] for run in runs]
    assert float(best["test_accuracy"]) == pytest.approx(sum(scores) / 2)
    cli("export", runs[0], "--to", "torch", "--out", tmp_path / "exported")
    cli("run", runs[0], next((working_directory / "data" / "test" / "bar").iterdir()))
    assert "--resume" in run_sweep_command(*arguments, cwd=working_directory, exit_code=1).stderr
    result = run_sweep_command(*arguments, "--resume", "--set", "train.epochs=5", cwd=working_directory, exit_code=1)
    assert "train.epochs = 3, not 5" in result.stderr


def test_trial_is_scored_on_sampled_data_path(tmp_path):
    for name, sample_count in (("small", 16), ("large", 24)):
        write_dataset(tmp_path / name, sample_count=sample_count)
    spec = DIRECTORY_SPEC | {"data": DIRECTORY_SPEC["data"] | {"path": "small"}}
    path = write_sweep(
        tmp_path, {"data.path": ["small", "large"]}, spec, set=TORCH_BACKEND | {"train.epochs": 1}, search=GRID_SEARCH
    )
    results = hybridc.sweep(path, out=tmp_path / "out")
    assert [results.read_test_score(trial).estimate.sample_count for trial in results.trials] == [16, 24]


def test_weights_with_unknown_training_data_give_unverified_scores(tmp_path):
    model = hybridc.load(
        hybridc.train(TINY_SPEC, out=tmp_path / "source", overrides=TORCH_BACKEND | {"train.epochs": 1})
    )
    hybridc.save(model, tmp_path / "saved", Run(tmp_path / "source").class_names)
    settings = TORCH_BACKEND | {"train.weights_from": "saved", "train.epochs": 1}
    path = write_sweep(tmp_path, {"train.lr": [0.001]}, set=settings, search={"finalists": {"seeds": 1}})
    stdout = run_sweep_command(path, "--out", "out", cwd=tmp_path).stdout
    finalist_directory = tmp_path / "out" / "finalists" / "000"
    test_record = json.loads((finalist_directory / "test.json").read_text())
    assert test_record["split"] == "unverified"
    for text in (" ".join(stdout.split()), (tmp_path / "out" / "report.html").read_text(encoding="utf-8")):
        assert "unverified accuracy" in text and f"{test_record['samples']} unverified samples" in text
        assert "test accuracy" not in text and "The validation score is unverified" in text
    for name in ("trials.csv", "finalists.csv"):
        (row,) = read_csv_rows(tmp_path / "out" / name)
        assert float(row["unverified_accuracy"]) == test_record["accuracy"] and row["notes"] == " ".join(
            test_record["notes"]
        )
        assert not [column for column in row if column.startswith("test_")]
    page = write_report([finalist_directory]).read_text(encoding="utf-8")
    assert "<td>unverified</td>" in page and "This is not a test score" in page
    assert "The validation score is unverified" in page


def test_nmnist_sweep_promotes_8_of_40_trials_and_retrains_3(root):
    sweep = load_sweep(root / "sweeps" / "nmnist.yaml")
    search = sweep.config.search
    assert (len(sweep.stages), search.trial_budget) == (3, 40)
    assert (count_promotion_slots(search, 0, 40), count_promotion_slots(search, 1, 8)) == (8, 3)


@pytest.mark.slow
def test_nmnist_sweep_downloads_once_and_scores_only_finalists(tmp_path, root, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve_nmnist(tmp_path, per_class=2) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        results = hybridc.sweep(root / "sweeps" / "nmnist.yaml", overrides=TORCH_BACKEND | {"search.trials": 2})
    assert sorted(server.requests) == ["/test.zip", "/train.zip"]
    assert [[trial.state for trial in stage] for stage in results.stages] == [["complete"] * 2, *[["complete"]] * 2]
    assert {path.parent.parent.name for path in (tmp_path / "runs/sweep-nmnist").rglob("test.json")} == {"finalists"}
    assert load_spec(results.path / "best.yaml").data.limit is None


def test_dry_run_and_fully_rejected_sweep_do_not_start_ray(tmp_path, monkeypatch):
    monkeypatch.setattr("hybridc.sweeping.run.open_ray_session", lambda *arguments: pytest.fail("Ray was started"))
    path = write_sweep(tmp_path, {"backbone.growth": [0, 2, 4]}, set=TORCH_BACKEND)
    stdout = run_sweep_command(path, "--dry-run", cwd=tmp_path).stdout
    assert stdout.count("would train") == 2 and "2 trials" in stdout and "Estimated time" in stdout
    assert not (tmp_path / "runs").exists()
    result = run_sweep_command(path, "--set", "constraints.parameters.max=5", cwd=tmp_path, exit_code=1)
    assert "above 5" in result.stderr


def test_conversion_sweep_trains_source_ann_once(tmp_path):
    spec = TINY_SPEC | {
        "neuron": {"model": "relu"},
        "head": {"stacks": []},
        "train": TINY_SPEC["train"] | {"backend": "torch"},
    }
    path = write_sweep(tmp_path, {"convert.steps_per_frame": [2, 8]}, spec, search={"sampler": "grid"})
    results = hybridc.sweep(path, out=tmp_path / "out")
    runs = [Run.open(results.path / row["run"]) for row in read_csv_rows(results.path / "trials.csv")]
    assert [run.spec.convert.steps_per_frame for run in runs] == [2, 8]
    assert runs[0].metrics["scales"] == runs[1].metrics["scales"]
    assert {run.spec.convert.run for run in runs} == {tmp_path / "out" / "ann"}
    assert Run.open(tmp_path / "out" / "ann").metrics["epochs"] == 3
