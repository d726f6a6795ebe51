"""Migration of individual records, for cases that the fixtures in tests/stored do not cover."""

import copy
import pickle

import pytest
import torch

import hybridc
from hybridc.graph import load_spec
from hybridc.migrations import UNCORRECTED_VALUES, migrate_checkpoint, migrate_spec, migrate_stored_spec
from support.paths import STORED_DIRECTORY

BASE_SPEC = {"input": {"size": 8, "steps": 16}, "backbone": {"family": "vgg"}, "task": {"classes": 2}}


def get_field(raw_fields, field_path):
    for key in field_path.split("."):
        raw_fields = raw_fields[key]
    return raw_fields


@pytest.mark.parametrize("field_path", UNCORRECTED_VALUES)
def test_uncorrected_value_applies_only_to_stored_spec(field_path):
    raw_fields = BASE_SPEC | {"version": 2, "backbone": {"family": "vgg", "quantize": {"weights": 8}}}
    stored_fields, new_fields = (load_spec(raw_fields, stored=stored).model_dump() for stored in (True, False))
    assert get_field(stored_fields, field_path) == UNCORRECTED_VALUES[field_path] != get_field(new_fields, field_path)


@pytest.mark.parametrize("version", [1, 2])
def test_spec_migration_is_idempotent_and_preserves_input(version):
    raw_fields = BASE_SPEC | {"version": version, "data": {"clean_rule": "structure"}}
    original_fields = copy.deepcopy(raw_fields)
    migrated_fields = migrate_stored_spec(raw_fields)
    assert raw_fields == original_fields and migrate_stored_spec(migrated_fields) == migrated_fields
    assert migrated_fields["data"]["clean_rule"] == "structure" and "quantize" not in migrated_fields["backbone"]


@pytest.mark.parametrize("task", [{"kind": "detect"}, {"Kind": "Detect"}])
def test_version_1_detector_counts_difficult_boxes(task):
    assert migrate_spec(BASE_SPEC | {"version": 1, "task": task})["task"]["difficult"] == "count"


def test_version_1_sgd_checkpoint_keeps_momentum_and_best_epoch():
    moments = {"mean": 0.5, "square": 0.0, "step": 7}
    state = {"version": 1, "model": {}, "optimizer": {"weight": moments}, "history": [{}, {}], "best": (1, {"loss": 2})}
    migrated_state = migrate_checkpoint(state, "sgd")
    assert migrated_state["optimizer"] == {"weight": {"momentum_buffer": 0.5}}
    assert migrated_state["best"] == migrated_state["last"] == (1, {"loss": 2}, None)


def test_model_pickled_with_version_2_spec_keeps_predictions():
    model = hybridc.load(STORED_DIRECTORY / "2" / "run", "torch")
    x = torch.ones(1, model.spec.input.steps, 2, *model.spec.input.size)
    expected = model(x)
    model.spec = copy.deepcopy(model.spec)
    for section, name in (model.spec.backbone, "if_synaptic_current"), (model.spec.head, "variance_floor"):
        del vars(section)[name]  # Version 2 did not have these fields.
    unpickled_model = pickle.loads(pickle.dumps(model))
    assert unpickled_model.spec.head.variance_floor == 0 and torch.equal(unpickled_model(x), expected)


def test_stored_run_accepts_camera_column_override():
    run_directory = STORED_DIRECTORY / "2" / "run"
    assert hybridc.load(run_directory, "torch", overrides={"data.camera_column": True}).spec.data.camera_column
