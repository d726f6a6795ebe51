"""Training from a source run: outputs are matched by name, and its samples are excluded from validation and test."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import hybridc
from hybridc import HybridcError, evaluate
from hybridc.graph import load_spec
from hybridc.report.terminal.training import format_training_summary
from hybridc.runs import Run
from hybridc.runs.run import MANIFEST_FILE
from hybridc.spec import dump_spec
from hybridc.sweeping.job import Job, read_source_runs, run_job
from hybridc.training.distillation import Teacher
from hybridc.training.transfer import transfer_weights
from support.labelled_windows import DETECTOR_SPEC
from support.tiny_training import make_samples, write_yaml

SPEC = {
    "input": {"size": 12, "dt_ms": 16, "steps": 3},
    "backbone": {"layers": {"a": {"op": "conv", "channels": 4, "stride": 2, "delay": 0}}},
    "head": {"stacks": []},
    "task": {"classes": 2},
    "train": {"epochs": 1, "batch_size": 16, "backend": "torch"},
}
REGRESSOR_SPEC = SPEC | {"task": {"kind": "regress", "outputs": 2}}
NO_UPDATES = {"train.lr": 1e-12}
SOURCE_FIELDS = ["train.weights_from", "train.backbone_from", "train.teacher"]


def write_recordings(directory, count, *, seed=0, classes="ab", subject_count=0):
    """Write `count` recordings. With the same `seed`, a larger `count` writes a superset."""
    for index, (events, label) in enumerate(make_samples(count, seed=seed)):
        prefix = f"user{index % subject_count}_" if subject_count else ""
        (directory / classes[label]).mkdir(parents=True, exist_ok=True)
        np.save(directory / classes[label] / f"{prefix}{index}.npy", events)
    return directory


def write_targets(directory, columns, offset=0):
    directory.mkdir()
    for index, (events, label) in enumerate(make_samples(30)):
        values = {"angle": offset + 100 * label, "speed": index / 30}
        np.save(directory / f"{index}.npy", events)
        row = ",".join(str(values[column]) for column in columns)
        (directory / f"{index}_labels.csv").write_text(f"{','.join(columns)}\n{row}\n")
    return directory


def get_values(manifest, field, *splits):
    return {getattr(record, field) for record in manifest.recordings if record.split in splits}


def assert_disjoint_from_source(manifest, source_manifest, field="hash"):
    validation, test = get_values(manifest, field, "validation"), get_values(manifest, field, "test")
    assert validation and not validation & get_values(source_manifest, field, "train")
    assert test and not test & get_values(source_manifest, field, "train", "validation")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    overrides = {"train.epochs": 4, "backbone.norm": True}
    return hybridc.train(SPEC, write_recordings(directory / "data", 60), directory / "run", overrides=overrides)


@pytest.fixture(scope="module")
def subject_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subjects")
    return hybridc.train(SPEC, write_recordings(directory / "data", 30, subject_count=5), directory / "run")


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("regressor")
    return hybridc.train(REGRESSOR_SPEC, write_targets(directory / "data", ["angle", "speed"]), directory / "run")


def train_from(source, output_directory, overrides=None, *, field="train.weights_from", data=None, **options):
    overrides = {field: str(source.path), "train.epochs": 1, **(overrides or {})}
    return hybridc.train(source.spec, data, output_directory, overrides=overrides, **options)


@pytest.mark.parametrize("use_saved_model", [False, True])
def test_classifier_rows_are_matched_by_name(source, tmp_path, use_saved_model):
    source_run = hybridc.save(hybridc.load(source), tmp_path / "saved") if use_saved_model else source
    run = train_from(source_run, tmp_path / "run", NO_UPDATES | {"data.classes": ["b", "a"]})
    for key in "head.classifier.weight", "head.classifier.bias":
        torch.testing.assert_close(run.read_weights()[key], source.read_weights()[key].flip(0))
    assert "transfer_notes" not in run.metrics


def test_only_unknown_classes_get_new_rows(source):
    model = hybridc.compile(load_spec(source.spec, {"task.classes": 3}), backend="torch")
    initial_weight, source_weight = (
        model.head.classifier.weight.detach().clone(),
        source.read_weights()["head.classifier.weight"],
    )
    (note,) = transfer_weights(model, source.path, ["x", "b", "y"], include_head=True)
    assert torch.equal(
        model.head.classifier.weight, torch.stack([initial_weight[0], source_weight[1], initial_weight[2]])
    )
    assert "newly initialized for x, y" in note


def test_train_command_reports_new_classifier_rows(source, tmp_path, cli):
    data = write_recordings(tmp_path / "data", 20, seed=1, classes="xy")
    arguments = ["--data", data, "--out", tmp_path / "run", "--set", f"train.weights_from={source.path}"]
    assert "newly initialized for x, y" in cli("train", source.path / "spec.yaml", *arguments).stderr


def test_unnamed_outputs_are_used_in_order(tmp_path):
    source_model, model = (hybridc.compile(SPEC, backend="torch") for _ in range(2))
    (note,) = transfer_weights(model, hybridc.save(source_model, tmp_path).path, ["a", "b"], include_head=True)
    assert torch.equal(model.head.classifier.weight, source_model.head.classifier.weight) and "order a, b" in note


def test_reordered_classes_are_rejected_without_linear_output_layer(tmp_path):
    spec = SPEC | {"head": {"stacks": [{"layers": {"out": {"op": "linear", "channels": 2}}}], "classifier": False}}
    model = hybridc.compile(spec, backend="torch")
    saved_run = hybridc.save(model, tmp_path, ["a", "b"])
    assert transfer_weights(model, saved_run.path, ["a", "b"], include_head=True) == []
    with pytest.raises(HybridcError, match=r"(?s)a, b, not b, a.*backbone_from"):
        transfer_weights(model, saved_run.path, ["b", "a"], include_head=True)


def test_detector_channels_are_matched_by_name(tmp_path):
    source_model, model = (hybridc.compile(DETECTOR_SPEC, backend="torch").eval() for _ in range(2))
    transfer_weights(
        model, hybridc.save(source_model, tmp_path, ["car", "person"]).path, ["person", "car"], include_head=True
    )
    x = (torch.rand(2, 4, 2, 24, 32, generator=torch.Generator().manual_seed(0)) < 0.3).float()
    expected = source_model(x)
    assert not torch.allclose(expected[..., 5], expected[..., 6])
    torch.testing.assert_close(model(x), expected[..., [0, 1, 2, 3, 4, 6, 5]])


def test_regressor_predictions_survive_reordered_and_shifted_targets(regressor, tmp_path):
    data = write_targets(tmp_path / "data", ["speed", "angle"], offset=500)
    run = train_from(regressor, tmp_path / "run", NO_UPDATES, data=data)
    x = torch.ones(1, 3, 2, 12, 12)
    torch.testing.assert_close(hybridc.load(run, "torch")(x), hybridc.load(regressor, "torch")(x).flip(1))


def test_teacher_logits_are_matched_by_name(source):
    teacher = Teacher(load_spec(source.spec, {"train.teacher": str(source.path), "train.teacher_weight": 1}), "ba")
    x = torch.ones(1, 3, 2, 12, 12)
    logits = teacher.model(x).detach()
    assert teacher.blend_loss(0, x, logits.flip(1)) < 1e-5 < teacher.blend_loss(0, x, logits)


def test_frozen_backbone_state_is_unchanged(source, tmp_path):
    data = write_recordings(tmp_path / "data", 20, seed=1)
    run = train_from(source, tmp_path / "run", {"train.freeze_backbone": True}, field="train.backbone_from", data=data)
    expected = hybridc.load(source).backbone.state_dict()
    assert "layers.a.norm.running_mean" in expected
    torch.testing.assert_close(hybridc.load(run).backbone.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("field", SOURCE_FIELDS)
def test_other_split_seed_excludes_source_samples(source, tmp_path, field):
    run = train_from(source, tmp_path, {"data.split.seed": 1}, field=field)
    assert_disjoint_from_source(run.manifest, source.manifest)
    validation = evaluate(run, split="validation")
    assert (validation["split"], validation["loss"]) == ("validation", pytest.approx(run.metrics["validation"]["loss"]))


@pytest.mark.parametrize("recording_seed", [0, 1], ids=["more recordings", "other recordings"])
def test_other_split_seed_excludes_source_subjects(subject_source, tmp_path, recording_seed):
    data = write_recordings(tmp_path / "data", 60, seed=recording_seed, subject_count=5)
    run = train_from(subject_source, tmp_path / "run", {"data.split.seed": 1}, data=data)
    assert_disjoint_from_source(run.manifest, subject_source.manifest, "group")
    assert (evaluate(run)["split"], evaluate(run)["samples"]) == ("test", 12)


def test_same_data_and_seed_reproduce_source_splits(source, tmp_path):
    assert train_from(source, tmp_path).manifest.recordings == source.manifest.recordings


def test_lineage_is_transitive_and_survives_source_deletion(source, tmp_path):
    intermediate_run = train_from(source, tmp_path / "middle", data=write_recordings(tmp_path / "data", 20, seed=1))
    run = train_from(intermediate_run, tmp_path / "run", {"data.split.seed": 2}, data=source.spec.data.path)
    shutil.rmtree(intermediate_run.path)
    resumed_run = hybridc.train(run.spec, out=run, resume=True, overrides={"train.epochs": 2})
    assert_disjoint_from_source(Run(resumed_run.path).manifest, source.manifest)
    assert evaluate(resumed_run)["samples"] == len(get_values(run.manifest, "hash", "test"))


def test_sweep_trial_excludes_teacher_samples(source):
    overrides = {"train.teacher": str(source.path), "data.split.validation": 0.3, "train.epochs": 1}
    spec, thread_count = load_spec(source.spec, overrides), torch.get_num_threads()
    (report,) = run_job(Job(dump_spec(spec), thread_count=thread_count, source_runs=read_source_runs(spec)))
    assert_disjoint_from_source(report.artifacts.origin.manifest, source.manifest)


def test_explicit_validation_split_excludes_source_training_samples(source, tmp_path):
    source_samples = [
        (np.load(source.spec.data.path / name), name[0]) for name in get_values(source.manifest, "name", "train")
    ]
    new_samples = [(events, "ab"[label]) for events, label in make_samples(24, seed=1)]
    run = train_from(
        source, tmp_path / "run", data={"train": new_samples[4:], "validation": new_samples[:4] + source_samples}
    )
    assert run.metrics["validation"]["samples"] == 4
    with pytest.raises(HybridcError, match=f"trained on all {len(source_samples)} validation samples"):
        train_from(source, tmp_path / "rejected", data={"train": new_samples, "validation": source_samples})


def test_unavoidable_subject_overlap_marks_scores_unverified(subject_source, tmp_path):
    data = write_recordings(tmp_path / "data", 60, subject_count=5)
    for group in get_values(subject_source.manifest, "group", "validation", "test"):
        for path in data.glob(f"*/user{group.split()[-1]}_*"):
            path.unlink()
    run = train_from(subject_source, tmp_path / "run", data=data)
    assert "validation score is unverified" in format_training_summary(run)
    for split in "validation", "test":
        result = evaluate(run, split=split)
        assert (result["split"], result["samples"]) == ("unverified", 6) and "has seen 1 of the 1" in result["notes"][0]


def test_version_2_run_resumes_with_original_split(source, tmp_path):
    run = train_from(source, tmp_path, {"data.split.seed": 1, "data.split.exclude_inherited": False, "version": 2})
    assert "validation score is unverified" in format_training_summary(run)
    # Rewrite the spec and the manifest as version 2 stored them.
    raw_fields = yaml.safe_load((tmp_path / "spec.yaml").read_text())
    del raw_fields["data"]["split"]["exclude_inherited"]
    write_yaml(tmp_path / "spec.yaml", raw_fields)
    manifest = run.manifest.model_dump(exclude={"lineage", "lineage_has_splits", "unverified_validation"})
    manifest["inherited"] = dict.fromkeys(get_values(source.manifest, "hash", "train", "validation"))
    (tmp_path / MANIFEST_FILE).write_bytes(gzip.compress(json.dumps(manifest).encode()))

    resumed_run = hybridc.train(tmp_path / "spec.yaml", out=tmp_path, resume=True, overrides={"train.epochs": 2})
    assert resumed_run.manifest.recordings == run.manifest.recordings
    assert resumed_run.metrics["validation"]["samples"] == run.metrics["validation"]["samples"]
    assert "validation score is unverified" in format_training_summary(resumed_run)
    leaked_hashes = get_values(run.manifest, "hash", "validation") & get_values(source.manifest, "hash", "train")
    assert evaluate(resumed_run, split="validation")["seen"] == len(leaked_hashes) > 0


def test_resume_rejects_replaced_teacher(source, subject_source, tmp_path):
    teacher = Run(shutil.copytree(subject_source.path, tmp_path / "teacher"))
    run = train_from(teacher, tmp_path / "run", field="train.teacher")
    shutil.copytree(source.path, teacher.path, dirs_exist_ok=True)
    with pytest.raises(HybridcError, match="the teacher has seen samples"):
        hybridc.train(run.spec, out=run, resume=True, overrides={"train.epochs": 2})


def test_subject_overlap_between_train_and_test_adds_note(tmp_path):
    write_recordings(tmp_path / "data" / "train", 30, subject_count=5)
    write_recordings(tmp_path / "data" / "test", 10, seed=1, subject_count=5)
    result = evaluate(hybridc.train(SPEC, tmp_path / "data", tmp_path / "run"))
    assert (result["split"], result["samples"], result["seen"]) == ("test", 10, 0)
    assert result["notes"][0].startswith("Also in training or validation: 5 of the 5 test subjects")


def test_seeds_from_saved_model_are_reported_as_unverified(source, tmp_path, cli):
    saved_run = hybridc.save(hybridc.load(source), tmp_path / "saved", ["a", "b"])
    spec_path = write_yaml(tmp_path / "spec.yaml", SPEC | {"data": {"path": str(source.spec.data.path)}})
    arguments = ["--seeds", 2, "--out", tmp_path / "seeds", "--set", f"train.weights_from={saved_run.path}"]
    output = cli("train", spec_path, *arguments, "--set", "backbone.norm=true").stdout
    note = evaluate(tmp_path / "seeds" / "seed-0")["notes"][0]
    assert "unverified samples" in output and "test samples" not in output and note in output
    assert json.loads((tmp_path / "seeds" / "seeds.json").read_text())["notes"][0] == note
    assert evaluate(tmp_path / "seeds" / "seed-0", split="validation")["split"] == "unverified"


@pytest.mark.parametrize("names", [None, ["angle", "speed"], ["0", "1"]])
def test_saved_regressor_matches_run_error(regressor, tmp_path, names):
    saved_run = hybridc.save(hybridc.load(regressor), tmp_path, names)
    result = evaluate(saved_run)
    assert (result["split"], result["mae"]) == ("unverified", evaluate(regressor)["mae"])
    assert result["class_names"] == (names or ["angle", "speed"])


def test_save_requires_name_for_each_regression_output(regressor, tmp_path):
    with pytest.raises(HybridcError, match="has 2 outputs"):
        hybridc.save(hybridc.load(regressor), tmp_path, ["angle"])
