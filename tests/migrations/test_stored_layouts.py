"""Stored runs keep their original splits and classes. The expected values come from the release of format version 2."""

import json
import shutil

import pytest

import hybridc
from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.runs.source import compute_split_digest
from support.dataset_layouts import BASE_SPEC, CHANGED_LAYOUTS
from support.paths import STORED_DIRECTORY

LAYOUTS_DIRECTORY = STORED_DIRECTORY / "2" / "layouts"
# The test confusion matrix and loss, and (train_loss, validation_loss) of a second epoch.
EXPECTED_RESULTS = {
    "span_columns": ([[3, 1], [2, 3]], 0.5954497456550598, (0.5635756424495152, 0.864210307598114)),
    "case_variants": ([[1, 3], [0, 4]], 0.6599372625350952, (0.6764929635184151, 0.6613883376121521)),
}


def describe_splits(raw_spec, root, *, stored):
    data = load_data(load_spec(raw_spec, {"data.path": str(root)}, stored=stored))
    test_names = " ".join(entry.name for entry in data.test.samples.entries)
    return {"classes": data.class_names, "digest": compute_split_digest(data), "test": test_names}


@pytest.mark.parametrize("layout", CHANGED_LAYOUTS)
def test_only_stored_spec_keeps_original_splits(tmp_path, layout):
    write_layout, sections = CHANGED_LAYOUTS[layout]
    write_layout(tmp_path)
    expected_splits = json.loads((LAYOUTS_DIRECTORY / "splits.json").read_text())
    for version in 1, 2:
        raw_spec, expected = BASE_SPEC | sections | {"version": version}, expected_splits[f"{layout} {version}"]
        assert describe_splits(raw_spec, tmp_path, stored=True) == expected
    try:
        corrected_splits = describe_splits(raw_spec, tmp_path, stored=False)
    except hybridc.HybridcError:
        corrected_splits = None
    assert corrected_splits != expected


@pytest.mark.parametrize("layout", EXPECTED_RESULTS)
def test_stored_run_evaluates_and_resumes_on_original_split(tmp_path, layout):
    confusion, test_loss, resumed_losses = EXPECTED_RESULTS[layout]
    CHANGED_LAYOUTS[layout][0](tmp_path / "data")
    run_directory = shutil.copytree(LAYOUTS_DIRECTORY / layout, tmp_path / "run")
    scores = hybridc.evaluate(run_directory, backend="torch")
    assert (scores["split"], scores["confusion"]) == ("test", confusion)
    assert scores["loss"] == pytest.approx(test_loss, rel=1e-4)
    run = hybridc.train(run_directory / "spec.yaml", out=run_directory, resume=True, overrides={"train.epochs": 2})
    epoch = run.metrics["history"][-1]
    assert (epoch["train_loss"], epoch["validation_loss"]) == pytest.approx(resumed_losses, rel=1e-4)
