"""Run directories: training, resuming, evaluation and corrupt files."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import hybridc
from hybridc.data import load_data
from hybridc.errors import HybridcError
from hybridc.graph import analyze_graph, build_graph
from hybridc.report.html.run_page import write_report
from hybridc.report.terminal.training import format_seeds_summary
from hybridc.runs import Run, load, lock_output_directory
from hybridc.runs.run import serialize_tensors
from hybridc.training import evaluate, train, train_seeds
from hybridc.training.evaluation.metrics import compute_metrics
from support.tiny_training import DIRECTORY_SPEC, TINY_SPEC, make_samples, wait_until, write_dataset, write_yaml


def read_results(run):
    history = [{key: row[key] for key in row if key != "seconds"} for row in run.metrics["history"]]
    return history, {name: tensor.tolist() for name, tensor in run.read_weights().items()}


def make_interrupt_callback(epochs):
    def raise_interrupt(run, trainer):
        if len(trainer.history) == epochs:
            raise KeyboardInterrupt

    return raise_interrupt


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield train(TINY_SPEC, out=tmp_path_factory.mktemp("run"))
    torch.set_num_threads(thread_count)


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "copy")


def test_resume_is_exact_with_budget_and_weight_averaging(tmp_path):
    spec = TINY_SPEC | {
        "train": TINY_SPEC["train"] | {"budget": {"bandwidth": 2e-4}, "averaging": 0.5, "optimizer": "nadam"}
    }
    with pytest.raises(KeyboardInterrupt):
        train(spec, out=tmp_path / "resumed", on_epoch=make_interrupt_callback(2))
    resumed_run = train(spec, out=tmp_path / "resumed", resume=True)
    assert read_results(resumed_run) == read_results(train(spec, out=tmp_path / "uninterrupted"))


@pytest.mark.parametrize("epochs", [0, 1, 2, 3])
def test_resumed_run_equals_uninterrupted_run(finished_run, tmp_path, epochs):
    with pytest.raises(KeyboardInterrupt):
        train(TINY_SPEC, out=tmp_path, on_epoch=make_interrupt_callback(epochs))
    assert read_results(train(TINY_SPEC, out=tmp_path, resume=True)) == read_results(finished_run)


def test_resume_recovers_from_kill_between_checkpoint_and_results(finished_run, tmp_path, monkeypatch):
    write_results = Run.write_results

    def interrupt_at_best_epoch(run, metrics, weights):
        if metrics["epochs"] == finished_run.metrics["best_epoch"]:
            raise KeyboardInterrupt
        write_results(run, metrics, weights)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "write_results", interrupt_at_best_epoch)
        train(TINY_SPEC, out=tmp_path)
    assert read_results(train(TINY_SPEC, out=tmp_path, resume=True)) == read_results(finished_run)


def test_resume_allows_more_epochs_and_rejects_other_changes(run_directory):
    assert train(TINY_SPEC, out=run_directory, resume=True, overrides={"train.epochs": 4}).metrics["epochs"] == 4
    with pytest.raises(HybridcError, match=r"train\.lr = 0\.01, not 0\.5"):
        train(TINY_SPEC, out=run_directory, resume=True, overrides={"train.epochs": 4, "train.lr": 0.5})
    with pytest.raises(HybridcError, match="already trained for 4 epochs"):
        train(TINY_SPEC, out=run_directory, resume=True)
    assert Run(run_directory).spec.train.epochs == 4


def test_resume_accepts_moved_data_and_rejects_other_data(tmp_path):
    train(DIRECTORY_SPEC, write_dataset(tmp_path / "data"), tmp_path / "run")
    moved_directory = (tmp_path / "data").rename(tmp_path / "moved")
    assert train(DIRECTORY_SPEC, moved_directory, tmp_path / "run", resume=True).spec.data.path == moved_directory
    with pytest.raises(HybridcError, match="other data"):
        train(DIRECTORY_SPEC, write_dataset(tmp_path / "other", seed=9), tmp_path / "run", resume=True)


def test_existing_output_is_not_overwritten(run_directory, tmp_path, monkeypatch):
    with pytest.raises(HybridcError, match="--resume"):
        train(TINY_SPEC, out=run_directory)
    with (
        lock_output_directory(run_directory, "run.json", resume=True),
        pytest.raises(HybridcError, match="another process"),
    ):
        train(TINY_SPEC, out=run_directory, resume=True)
    with pytest.raises(HybridcError, match="other files"):
        train(TINY_SPEC, out=tmp_path, resume=True)
    monkeypatch.chdir(tmp_path)
    spec = TINY_SPEC | {"name": "../up"}
    directories = [train(spec, resume=resume).path.as_posix() for resume in (False, False, True)]
    assert directories == ["runs/up", "runs/up-2", "runs/up-2"]


def test_training_does_not_read_test_split(tmp_path):
    data = write_dataset(tmp_path / "data")
    for path in (data / "test").rglob("*.npy"):
        path.write_bytes(b"not a recording")
    run = train(DIRECTORY_SPEC, data, tmp_path / "run")
    with pytest.raises(HybridcError, match=r"\.npy"):
        evaluate(run)


def test_custom_samples_and_custom_head(tmp_path):
    def build_head():
        return nn.Sequential(nn.Flatten(), nn.Linear(12 * 6 * 6, 2))

    data = {"train": make_samples(60), "test": make_samples(20, seed=1)}
    run = train(DIRECTORY_SPEC, data, tmp_path, head=build_head(), overrides={"train.epochs": 8})
    metrics = evaluate(run, data, head=build_head())
    assert metrics["accuracy"] >= 0.8
    assert (metrics["macs"], metrics["ops"] - metrics["synops"]) == pytest.approx((864, 1728))
    with pytest.raises(HybridcError, match="samples given in Python"):
        evaluate(run, head=build_head())
    with pytest.raises(HybridcError, match="head=module"):
        load(run)


def test_wrong_head_output_size_is_reported(tmp_path):
    with pytest.raises(HybridcError, match=r"\(batch, task\.classes\)"):
        train(TINY_SPEC, out=tmp_path, head=nn.Sequential(nn.Flatten(), nn.Linear(432, 5)))


def test_evaluation_metrics_match_direct_computation(finished_run):
    metrics, model, split = evaluate(finished_run, pj_per_op=4), load(finished_run), load_data(finished_run.spec).test
    batch = split.batch(range(len(split)))
    is_correct = model(batch).argmax(1).numpy() == split.labels
    assert metrics["accuracy"] == is_correct.mean()
    assert [sum(row) for row in metrics["confusion"]] == [50, 50]
    assert metrics["confusion"][0][0] == is_correct[split.labels == 0].sum()
    raster = model.backbone.raster(batch)
    assert metrics["rates"] == pytest.approx({name: float(spikes.mean()) for name, spikes in raster.items()})
    assert metrics["bandwidth_mev_s"] == pytest.approx(float(raster["pool1"].sum()) / 100 / 0.048 / 1e6)
    analysis = analyze_graph(build_graph(finished_run.spec))
    assert (metrics["macs"], metrics["ops"]) == (analysis.head_macs, metrics["synops"] + analysis.head_ops)
    assert metrics["energy_uj"] == pytest.approx(metrics["ops"] * 4e-6)


def test_single_sample_matches_across_backends(finished_run):
    batch = load_data(finished_run.spec).validation.batch(range(4))
    single_output = load(finished_run, backend="torch")(batch.select([2]))
    torch.testing.assert_close(single_output[0], load(finished_run, backend="event")(batch)[2])


def test_eval_matches_classes_by_name(tmp_path):
    data = write_dataset(tmp_path / "data")
    run = train(DIRECTORY_SPEC, data, tmp_path / "run")
    reordered_metrics = evaluate(run, overrides={"data.classes": ["pillar", "bar"]})
    assert reordered_metrics["confusion"] == evaluate(run)["confusion"]
    pillar_metrics = evaluate(run, overrides={"data.classes": ["pillar"]})
    assert pillar_metrics["confusion"] == [[0, 0], reordered_metrics["confusion"][1]]
    with pytest.raises(HybridcError, match="was not trained on: cat"):
        evaluate(run, write_dataset(tmp_path / "pets", names=("bar", "cat")))


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights.pt", b"", "corrupt"),
        ("run.json", b"{", "cannot be read"),
        ("run.json", b'{"version": 99}', "version is 99"),
        ("run.json", b'{"version": 1}', "fields are missing"),
    ],
)
def test_corrupt_run_file_is_reported(run_directory, name, content, message):
    (run_directory / name).write_bytes(content)
    with pytest.raises(HybridcError, match=f"{name}.*{message}"):
        evaluate(run_directory)


def test_edited_spec_is_reported_on_load(run_directory):
    write_yaml(run_directory / "spec.yaml", TINY_SPEC | {"backbone": {"family": "vgg"}})
    with pytest.raises(HybridcError, match="do not match the network"):
        load(run_directory)


@pytest.mark.parametrize("name", ["weights.pt", "checkpoint.pt"])
@pytest.mark.parametrize("serialize", [pickle.dumps, serialize_tensors], ids=["pickle", "archive"])
def test_loading_does_not_execute_pickled_code(run_directory, name, serialize):
    (run_directory / name).write_bytes(serialize({"weight": FileCreatingPayload(run_directory / "marker")}))
    with pytest.raises(HybridcError, match="objects other than tensors"):
        if name == "checkpoint.pt":
            train(TINY_SPEC, out=run_directory, resume=True, overrides={"train.epochs": 3})
        else:
            load(run_directory)
    assert not (run_directory / "marker").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_train_command_resumes_after_sigint_and_sigkill(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run, spec = Run(tmp_path / "run"), write_yaml(tmp_path / "tiny.yaml", TINY_SPEC)
    arguments = ["train", spec, "--out", run.path, "--resume", "--set", "train.epochs=60"]

    def read_epoch_count():
        return run.metrics["epochs"] if (run.path / "metrics.json").exists() else 0

    for signal_number in (signal.SIGINT, signal.SIGKILL):
        target_count = read_epoch_count() + 2
        process = subprocess.Popen([sys.executable, "-m", "hybridc", *arguments], stderr=subprocess.PIPE, text=True)
        wait_until(lambda target_count=target_count: read_epoch_count() >= target_count, process)
        process.send_signal(signal_number)
        log = process.communicate()[1]
        assert process.returncode and "Traceback" not in log
        assert ("add --resume" in log) == (signal_number == signal.SIGINT)
    epoch_count = read_epoch_count()
    result = cli(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert "epoch 60/60" in result.stderr and f"epoch {epoch_count:2}/60" not in result.stderr
    assert "time window excludes" in result.stderr
    assert "torch._dynamo" not in result.stderr and " ray\n" not in result.stderr
    uninterrupted_run = train(spec, out=tmp_path / "uninterrupted", overrides={"train.epochs": 60})
    assert read_results(run) == read_results(uninterrupted_run)

    metrics = json.loads(cli("eval", run.path, "--json").stdout)
    assert metrics == json.loads(json.dumps(evaluate(run)))
    assert "true \\ predicted" in cli("eval", run.path, "--split", "validation").stdout
    assert "not a run directory" in cli("eval", tmp_path, ok=False).stderr


def test_densenet_learns_nmnist_digits(real_data, root, tmp_path):
    overrides = {"data.classes": [0, 1, 2], "task.classes": 3, "input.steps": 40, "input.dt_ms": 2, "train.epochs": 6}
    run = train(root / "specs" / "densenet.yaml", real_data / "nmnist", tmp_path, overrides=overrides)
    assert evaluate(run)["accuracy"] >= 0.85


def test_seed_runs_are_independent_and_resume(finished_run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_seeds(TINY_SPEC, 2, out=tmp_path, on_epoch=make_interrupt_callback(1))
    with pytest.raises(HybridcError, match="--resume"):
        train_seeds(TINY_SPEC, 2, out=tmp_path)
    summary = train_seeds(TINY_SPEC, 2, out=tmp_path, resume=True)
    first_results, second_results = (read_results(Run(tmp_path / name)) for name in ("seed-0", "seed-1"))
    assert first_results == read_results(finished_run) != second_results
    first_ops, second_ops = (evaluate(tmp_path / name)["ops"] for name in ("seed-0", "seed-1"))
    assert summary["mean"]["ops"] == pytest.approx((first_ops + second_ops) / 2)
    assert summary["standard_error"]["ops"] == pytest.approx(abs(first_ops - second_ops) / 2)
    assert json.loads((tmp_path / "seeds.json").read_text())["runs"] == summary["runs"]
    assert "on 100 test samples" in format_seeds_summary(summary)
    assert "seed-1" in write_report([tmp_path]).read_text()


@pytest.mark.parametrize(("rnn_class", "gate_count"), [(nn.GRU, 3), (nn.LSTM, 4)])
def test_custom_head_cost_includes_recurrent_layers(rnn_class, gate_count):
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.linear = rnn_class(432, 8, batch_first=True), nn.Linear(8, 2)

        def forward(self, counts):
            return self.linear(self.rnn(counts.flatten(2))[0][:, -1])

    model = hybridc.compile(TINY_SPEC, {"outputs.count": 3}, head=Head())
    metrics = compute_metrics(model, load_data(model.spec).validation, has_custom_head=True)
    assert metrics["macs"] == 3 * gate_count * (432 + 8) * 8 + 8 * 2


def test_timeline_counts_head_operations_up_to_each_output():
    model = hybridc.compile(
        TINY_SPEC, {"outputs.count": 3, "head.stacks": [{"blocks": 1, "pool": False}, {"blocks": 1}]}
    )
    for layer in model.backbone.layers.values():
        layer.weight.data.zero_()
    metrics = compute_metrics(model, load_data(model.spec).validation, over_time=True)
    first_ops, second_ops, last_ops = (output["ops"] for output in metrics["over_time"])
    head_run_ops = 2 * 12 * 6 * 6 * 12 * 9
    assert last_ops == pytest.approx(metrics["ops"])
    assert head_run_ops < second_ops - first_ops < head_run_ops + metrics["synops"]
    assert 2 * head_run_ops < last_ops - first_ops < 2 * head_run_ops + metrics["synops"]
