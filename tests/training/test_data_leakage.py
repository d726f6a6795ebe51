"""Samples that a run has trained or validated on are excluded from its test scores."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hybridc import HybridcError, convert, evaluate, load, train
from hybridc.data import load_data, open_recording
from hybridc.runs import Run
from hybridc.runs.run import MANIFEST_FILE
from hybridc.streaming import Playback
from support.labelled_windows import DETECTOR_SPEC, write_box_recording
from support.tiny_training import DIRECTORY_SPEC, make_samples

ONE_EPOCH = {"train.epochs": 1}


def write_recordings(directory, sample_count, seed=0, prefix=""):
    for index, (events, label) in enumerate(make_samples(sample_count, seed=seed)):
        (directory / "ab"[label]).mkdir(parents=True, exist_ok=True)
        np.save(directory / "ab"[label] / f"{prefix}{index}.npy", events)
    return directory


def count_evaluated_samples(run, data=None, **overrides):
    """Return the evaluated split's name, its sample count, and the count of excluded samples."""
    result = evaluate(
        run, data, overrides={f"data.{key.replace('__', '.')}": value for key, value in overrides.items()}
    )
    return result["split"], result["samples"], result["seen"]


def train_on_recordings(tmp_path, **overrides):
    """Return a new run, its data directory, and the size of its test split."""
    directory = write_recordings(tmp_path / "data", 40)
    run = train(DIRECTORY_SPEC, directory, tmp_path / "run", overrides=ONE_EPOCH | overrides)
    return run, directory, len(load_data(run.spec).test)


def test_seen_samples_are_excluded_for_any_split_or_dataset(tmp_path):
    run, directory, test_count = train_on_recordings(tmp_path)
    assert count_evaluated_samples(run) == ("test", test_count, 0)
    assert count_evaluated_samples(run, directory) == ("test", test_count, 40 - test_count)
    _, scored_count, seen_count = count_evaluated_samples(run, split__test=0.9)
    assert scored_count == test_count and seen_count > 20
    assert count_evaluated_samples(run, classes=["b"])[1:] == (int(load_data(run.spec).test.labels.sum()), 0)

    assert count_evaluated_samples(run, write_recordings(tmp_path / "new", 30, seed=1)) == ("test", 30, 0)
    mixed_directory = write_recordings(tmp_path / "new", 40, prefix="old")
    assert count_evaluated_samples(run, mixed_directory) == ("test", 30 + test_count, 40 - test_count)
    shutil.copytree(tmp_path / "new", tmp_path / "split" / "test")
    write_recordings(tmp_path / "split" / "train", 10, seed=3)
    assert count_evaluated_samples(run, tmp_path / "split") == ("test", 30 + test_count, 40 - test_count)


def test_training_dataset_yields_original_test_split_with_limit(tmp_path):
    run, directory, test_count = train_on_recordings(tmp_path, **{"data.limit": 10})
    expected = evaluate(run)
    for path in directory, shutil.copytree(directory, tmp_path / "copy"):
        result = evaluate(run, path)
        assert (result["samples"], result["loss"]) == (test_count, expected["loss"])


def test_fully_seen_dataset_is_rejected(tmp_path):
    run, directory, _ = train_on_recordings(tmp_path)
    for name in load_data(run.spec).test.names:
        Path(name).unlink()
    with pytest.raises(HybridcError, match="trained or validated on all"):
        evaluate(run, directory)


def test_python_samples_are_all_scored(tmp_path):
    run = train(DIRECTORY_SPEC, make_samples(30), tmp_path, overrides=ONE_EPOCH)
    assert count_evaluated_samples(run, make_samples(25, seed=1)) == ("test", 25, 0)


def test_resume_detects_one_replaced_recording(tmp_path):
    run, _, _ = train_on_recordings(tmp_path, version=1)
    replaced_path = load_data(run.spec).train.names[3]
    np.save(replaced_path, make_samples(1, seed=9)[0][0])
    with pytest.raises(HybridcError, match="other data"):
        train(run.spec, out=run, resume=True, overrides={"train.epochs": 2})


def test_unfinished_run_is_reported(tmp_path):
    def raise_interrupt(run, trainer):
        if trainer.history:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(DIRECTORY_SPEC, write_recordings(tmp_path / "data", 20), tmp_path / "run", on_epoch=raise_interrupt)
    result = evaluate(tmp_path / "run")
    assert not result["finished"] and "1 of 3 epochs" in result["notes"][-1]


def test_samples_of_pretrained_source_are_excluded(tmp_path):
    source, directory, test_count = train_on_recordings(tmp_path, **{"neuron.model": "relu"})
    other_directory = write_recordings(tmp_path / "other", 20, seed=1)
    overrides = ONE_EPOCH | {"neuron.model": "relu", "train.backbone_from": str(source.path)}
    second_run = train(DIRECTORY_SPEC, other_directory, tmp_path / "second", overrides=overrides)
    shutil.rmtree(source.path)
    assert count_evaluated_samples(second_run, directory) == ("test", test_count, 40 - test_count)


@pytest.mark.slow
def test_converted_run_inherits_source_lineage(tmp_path, root, monkeypatch):
    directory = write_recordings(tmp_path / "data", 40)
    overrides = ONE_EPOCH | {"data.dataset": "folder", "data.limit": None, "input.size": [12, 12]}
    overrides["input.dt_ms"] = 10  # so that each recording has events in its window
    source = train(root / "specs" / "rectangles.yaml", directory, tmp_path / "run", overrides=overrides)
    # After one epoch the run may be at chance level, which `convert` rejects.
    monkeypatch.setattr(source.spec.task.load_component("objective"), "is_at_chance", lambda _: False)
    converted_run = convert(source, 4, tmp_path / "snn", data=write_recordings(tmp_path / "other", 20, seed=1))
    assert count_evaluated_samples(converted_run, directory) == count_evaluated_samples(source, directory)
    _, _, excluded_count = count_evaluated_samples(converted_run, tmp_path / "other")
    assert excluded_count == 20 - count_evaluated_samples(converted_run)[1]


def test_format_1_run_is_verified_only_with_unchanged_data(tmp_path):
    run, directory, test_count = train_on_recordings(tmp_path, version=1)
    (run.path / MANIFEST_FILE).unlink()
    assert count_evaluated_samples(run.path) == ("test", test_count, 0)
    assert count_evaluated_samples(run.path, write_recordings(tmp_path / "new", 30, seed=1)) == ("test", 30, 0)
    assert count_evaluated_samples(run.path, split__test=0.9)[2] > 20
    moved_directory = directory.rename(tmp_path / "moved")
    assert count_evaluated_samples(run.path, moved_directory) == ("test", test_count, 0)
    (moved_directory.rename(directory) / "a" / "0.npy").unlink()
    result = evaluate(run.path)
    assert (result["split"], result["seen"]) == ("unverified", None) and "not a test score" in result["notes"][0]


def test_recording_windows_are_identified_by_time(tmp_path):
    write_box_recording(tmp_path / "data", 50)
    run = train(DETECTOR_SPEC, tmp_path / "data", tmp_path / "run", overrides=ONE_EPOCH)
    assert count_evaluated_samples(run) == ("test", 10, 0)
    assert count_evaluated_samples(run, split__test=0.5) == ("test", 10, 15)
    write_box_recording(tmp_path / "data", 7, "new", seed=1)
    assert count_evaluated_samples(run, tmp_path / "data") == ("test", 17, 40)


def test_identical_manifests_are_hard_linked(tmp_path):
    run, _, _ = train_on_recordings(tmp_path)
    origin = run.origin.model_copy(update={"manifest": run.manifest})
    first_run, second_run = Run(tmp_path / "first"), Run(tmp_path / "second")
    first_run.write_definition(run.spec, origin)
    second_run.write_definition(run.spec, origin, manifest_source=first_run)
    assert (second_run.path / MANIFEST_FILE).samefile(first_run.path / MANIFEST_FILE)
    assert second_run.manifest == run.manifest


def test_prediction_is_invariant_to_timestamp_offset(tmp_path):
    run, _, _ = train_on_recordings(tmp_path)
    model, events, results = load(run), make_samples(1, seed=5)[0][0], []
    events["t"] -= events["t"][0]
    for offset_us in 0, 30_000, 70_000, 900_000:
        shifted_events = events.copy()
        shifted_events["t"] += offset_us
        np.save(tmp_path / "a.npy", shifted_events)
        playback = Playback(model, open_recording(tmp_path / "a.npy"), run.manifest)
        results.append([prediction.probabilities.tolist() for _, predictions in playback for prediction in predictions])
    assert len(results[0]) == 1 and results == results[:1] * 4
