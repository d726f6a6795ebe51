"""Knowledge distillation (Hinton et al. 2015): a loss term that matches the outputs of another run."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hybridc.data import EventBatch
from hybridc.errors import Diagnostic, InputError
from hybridc.runs import Run, load, stored
from hybridc.spec import Spec


class Teacher:
    """The model of `train.teacher`.

    Args:
        spec: The student's spec, whose `input` and `task.kind` must equal the teacher's.
        class_names: The student's classes. The teacher must have the same ones, in any order.

    Raises:
        InputError: If the teacher is incompatible with the student.
    """

    def __init__(self, spec: Spec, class_names: Sequence[str]) -> None:
        assert spec.train.teacher
        self.train_config, run = spec.train, Run.open(spec.train.teacher)
        differences = stored.iterate_differences(
            _get_interface(run.spec, run.class_names), _get_interface(spec, class_names)
        )
        remedy = "The teacher receives the student's batches: give both the same input and classes."
        diagnostics = [
            Diagnostic(f"the teacher has {field_path} = {teacher_value}, not {student_value}", remedy, run.path)
            for field_path, teacher_value, student_value in differences
        ]
        if diagnostics:
            raise InputError(*diagnostics)
        self.model = load(run, device=spec.train.device)
        self._class_indices = [run.class_names.index(name) for name in class_names]

    def blend_loss(self, task_loss: Tensor, x: EventBatch, logits: Tensor) -> Tensor:
        """Return the weighted mean of `task_loss` and the KL divergence from the teacher's softened probabilities.

        Args:
            task_loss: The student's scalar loss.
            x: The student's input, of shape (batch, steps, channels, height, width).
            logits: The student's output, of shape (batch, classes).
        """
        weight, temperature = self.train_config.teacher_weight, self.train_config.teacher_temperature
        with torch.no_grad():
            soft_targets = (self.model(x)[..., self._class_indices] / temperature).softmax(-1)
        divergence = functional.kl_div((logits / temperature).log_softmax(-1), soft_targets, reduction="batchmean")
        return (1 - weight) * task_loss + weight * temperature**2 * divergence


def _get_interface(spec: Spec, class_names: Sequence[str]) -> dict[str, object]:
    """Return the fields in which teacher and student must agree."""
    input_fields = {name: getattr(spec.input, name) for name in ("size", "channels", "dt_ms", "steps")}
    return {"input": input_fields, "task.kind": spec.task.kind, "classes": sorted(class_names)}
