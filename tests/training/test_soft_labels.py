"""CutMix, class weights and distillation."""

import numpy as np
import pytest
import torch

from hybridc.data import EventBatch, load_data
from hybridc.data.batching.cutmix import apply_cutmix
from hybridc.errors import HybridcError
from hybridc.graph import load_spec
from hybridc.training import Trainer, evaluate, train
from support.tiny_training import DIRECTORY_SPEC, TINY_SPEC, make_samples


@pytest.mark.parametrize("shape", [(5, 6, 7), (1, 1, 30)])
def test_cutmix_replaces_box_and_reports_event_fraction(shape):
    steps, height, width = shape
    dense = torch.zeros(40, steps, 2, height, width)
    dense[0::2, :, 0], dense[1::2, :, 1] = 1, 2  # the channel and value identify the source sample
    mixed_batch, fractions = apply_cutmix(EventBatch.from_dense(dense), 0.5, np.random.default_rng(0))
    assert 10 < np.count_nonzero(fractions) < 30
    for index, sample in enumerate(mixed_batch.to_dense()):
        original_events, inserted_events = sample[:, index % 2], sample[:, 1 - index % 2]
        assert torch.equal(original_events > 0, inserted_events == 0)
        assert fractions[index] == pytest.approx(float(inserted_events.sum() / sample.sum()))
        assert inserted_events.count_nonzero() == np.prod(
            [len(axis.unique()) for axis in inserted_events.nonzero(as_tuple=True)]
        )


def build_labels_and_targets(overrides):
    recordings = make_samples(30, ("bar",)) + [(events, 1) for events, _ in make_samples(10, ("pillar",), seed=1)]
    spec = load_spec(DIRECTORY_SPEC, overrides)
    trainer = Trainer(
        spec,
        load_data(spec, {"train": recordings, "validation": make_samples(4, seed=2), "test": make_samples(2, seed=3)}),
    )
    split = trainer.data.train
    return split.labels, trainer.objective.build_training_batch(split, np.arange(len(split)), np.random.default_rng(0))[
        1
    ]


def test_cutmix_targets_blend_with_previous_sample():
    labels, targets = build_labels_and_targets({"train.mix": 1})
    np.testing.assert_allclose(targets.sum(1), 1, rtol=1e-6)
    assert np.array_equal(targets[np.arange(40), labels] < 1, labels != np.roll(labels, 1))


@pytest.mark.parametrize(("weights", "expected_totals"), [("balanced", [20, 20]), ([1, 9], [10, 30])])
def test_class_weights_scale_target_totals(weights, expected_totals):
    assert build_labels_and_targets({"train.class_weights": weights})[1].sum(0) == pytest.approx(expected_totals)


def test_student_matches_teacher_and_excludes_teacher_samples_from_test(tmp_path):
    mislabeled_samples = [(events, 1 - label) for events, label in make_samples(160)]
    teacher = train(DIRECTORY_SPEC, mislabeled_samples, tmp_path / "teacher")
    data = {"train": make_samples(120, seed=1), "validation": make_samples(30, seed=2), "test": make_samples(160)}
    overrides = {"train.teacher": teacher.path, "train.teacher_weight": 1, "train.keep": "last"}
    student = train(DIRECTORY_SPEC, data, tmp_path / "student", overrides=overrides)
    assert student.metrics["validation"]["accuracy"] <= 0.25
    assert evaluate(student, data)["samples"] == evaluate(teacher, mislabeled_samples)["samples"] < 60
    with pytest.raises(HybridcError, match=r"the teacher has input\.steps = 12, not 13"):
        train(DIRECTORY_SPEC, data, tmp_path / "other", overrides=overrides | {"input.steps": 13})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.class_weights": [1, 2, 3]}, "each of the 2 classes"),
        ({"train.class_weights": "inverse"}, "Write balanced"),
        ({"train.mix": 0.5, "task.kind": "detect", "data.dataset": "wall"}, "does not apply to a detector"),
        ({"train.mix": 0.5, "train.loss": "mine"}, "does not apply to a plug-in loss"),
    ],
)
def test_inapplicable_options_are_rejected(overrides, message):
    with pytest.raises(HybridcError, match=message):
        load_spec(TINY_SPEC, overrides)
