"""Runs and sweeps of each released format version load, predict and resume. Never regenerate tests/stored."""

import json
import shutil

import pytest
import yaml

import hybridc
from hybridc.graph import load_spec
from hybridc.report.html.run_page import write_report
from hybridc.runs import Run
from hybridc.sweeping import open_results
from hybridc.sweeping.config.load import Sweep
from hybridc.sweeping.search.controller import SearchController
from support.paths import STORED_DIRECTORY
from support.simulated_sweeps import simulate_trials
from support.tiny_training import write_yaml

# (train_loss, validation_loss) of a third epoch, as computed by the release that reads version 2.
RESUMED_LOSSES = {
    "1/run": (0.6150564970793547, 0.6776667237281799),
    "2/run": (0.6002551396687825, 0.6326430241266886),
    "2/integer_run": (0.6006001154581706, 0.6374897857507069),
}
TRIAL_ACCURACIES = {1: [4 / 6, 5 / 6], 2: [30 / 48, 29 / 48]}


@pytest.fixture(params=sorted(int(path.name) for path in STORED_DIRECTORY.iterdir()))
def format_version(request):
    return request.param


@pytest.fixture
def stored_directory(format_version, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / str(format_version), tmp_path / "stored")


def assert_scores_match_stored_metrics(run_directory):
    actual = hybridc.evaluate(run_directory, split="validation")
    expected = Run.open(run_directory).metrics["validation"]
    assert actual["confusion"] == expected["confusion"]
    assert [actual["loss"], actual["ops"]] == pytest.approx([expected["loss"], expected["ops"]], rel=0.01)


@pytest.mark.parametrize("name", RESUMED_LOSSES)
def test_stored_run_evaluates_reports_and_resumes(name, tmp_path):
    run_directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "run")
    assert_scores_match_stored_metrics(run_directory)
    assert "Spike raster of" in write_report([run_directory]).read_text(encoding="utf-8")
    history = Run(run_directory).metrics["history"]
    run = hybridc.train(run_directory / "spec.yaml", out=run_directory, resume=True, overrides={"train.epochs": 3})
    assert run.metrics["history"][:2] == history and run.metrics["epochs"] == 3
    resumed_epoch = run.metrics["history"][-1]
    actual_losses = resumed_epoch["train_loss"], resumed_epoch["validation_loss"]
    assert actual_losses == pytest.approx(RESUMED_LOSSES[name], rel=1e-4)


def test_stored_sweep_opens_reports_and_resumes(stored_directory):
    results = open_results(stored_directory / "sweep")
    assert [trial.state for trial in results.trials] == ["complete"] * 2
    best_trial = (results.retrained_trials or results.front)[0]
    assert load_spec(stored_directory / "sweep" / "best.yaml", stored=True) == best_trial.load_spec()
    assert_scores_match_stored_metrics(results.get_run_directories(results.front[0])[0])
    assert "Pareto front" in write_report([stored_directory / "sweep"]).read_text(encoding="utf-8")

    definition = results.sweep.to_dict()
    definition["sweep"]["search"]["trials"] = 3
    extended_results = simulate_trials(SearchController(Sweep.from_dict(definition), stored_directory / "sweep"))
    assert extended_results.trials[:2] == results.trials and len(extended_results.trials) == 3


@pytest.mark.parametrize("declares_version", [True, False])
def test_stored_sweep_resumes_from_file_with_or_without_version(
    stored_directory, format_version, tmp_path, declares_version
):
    version_field = {"version": format_version} if declares_version else {}
    definition = json.loads((stored_directory / "sweep" / "sweep.json").read_text())
    base_spec = {key: value for key, value in definition["base"].items() if key != "version"} | version_field
    write_yaml(tmp_path / "base.yaml", base_spec)
    sections = {"space": definition["sweep"]["space"], "search": {"trials": 2}}
    finalist_count = int(format_version > 1)
    if finalist_count:
        sections["search"]["finalists"] = {"count": finalist_count, "seeds": 1}
    sweep_path = write_yaml(tmp_path / "search.yaml", version_field | {"spec": "base.yaml", **sections})
    results = hybridc.sweep(sweep_path, out=stored_directory / "sweep", resume=True)
    assert [trial.metrics["accuracy"] for trial in results.trials] == pytest.approx(TRIAL_ACCURACIES[format_version])
    assert len(results.retrained_trials) == finalist_count
    assert results.read_test_score(results.front[0]).estimate.sample_count > 0
    with pytest.raises(hybridc.HybridcError, match=r"train\.epochs = 2, not 3"):
        hybridc.sweep(sweep_path, out=stored_directory / "sweep", resume=True, overrides={"train.epochs": 3})


@pytest.mark.parametrize("pass_loaded_spec", [False, True])
def test_stored_run_resumes_from_spec_without_version(stored_directory, tmp_path, pass_loaded_spec):
    raw_fields = yaml.safe_load((stored_directory / "run" / "spec.yaml").read_text())
    del raw_fields["version"], raw_fields["train"]["initial_rate"]
    raw_fields["neuron"].pop("learn", None)  # Version 2 omits the default.
    reference_directory = shutil.copytree(stored_directory / "run", tmp_path / "reference")
    runs = [
        hybridc.train(spec, out=run_directory, resume=True, overrides={"train.epochs": 3})
        for spec, run_directory in [
            (load_spec(raw_fields) if pass_loaded_spec else raw_fields, stored_directory / "run"),
            (reference_directory / "spec.yaml", reference_directory),
        ]
    ]
    assert runs[0].spec == runs[1].spec
    assert runs[0].metrics["history"][-1]["train_loss"] == runs[1].metrics["history"][-1]["train_loss"]


def test_corrected_defaults_apply_only_to_new_runs(stored_directory):
    def get_corrected_fields(spec):
        return spec.data.clean_rule, spec.data.extended_layouts, spec.head.variance_floor

    assert get_corrected_fields(Run(stored_directory / "run").spec) == ("rate", False, 0.0)
    assert get_corrected_fields(open_results(stored_directory / "sweep").trials[0].load_spec()) == ("rate", False, 0.0)
    new_spec = load_spec({"input": {"size": 8, "steps": 16}, "backbone": {"family": "vgg"}, "task": {"classes": 2}})
    assert get_corrected_fields(load_spec(stored_directory / "run" / "spec.yaml")) == get_corrected_fields(new_spec)
