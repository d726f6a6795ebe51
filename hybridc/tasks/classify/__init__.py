"""The classification task, which predicts one class per sample."""

from typing import ClassVar, Literal

from pydantic import Field, field_validator

from hybridc.spec.fields import Integer, Number
from hybridc.spec.parsing.document import Document
from hybridc.spec.task import Task, TaskContext


class Classify(Task):
    """The `task` section of a classifier."""

    display_name = "a classifier"
    scores: ClassVar[dict[str, Literal["max", "min"]]] = {"accuracy": "max"}
    datasets = ("nmnist", "ncars", "dvsgesture", "shapes", "rectangles")
    inference_fields = evaluation_fields = ("exit_confidence",)
    label_applies_to_all_outputs = True
    supports_soft_labels = True
    output = "hybridc.tasks.classify.output:Classifier"
    labels = "hybridc.tasks.classify.labels:ClassLabeller"
    objective = "hybridc.tasks.classify.objective:ClassifyObjective"
    views = "hybridc.tasks.classify.views:ClassifyViews"

    classes: Integer = Field(le=100_000)
    """The number of classes. For detection, the background is not counted."""
    exit_confidence: Number | None = Field(None, gt=0, lt=1)
    """Classification: `eval` and `run` exit early, at the first output whose top probability reaches this."""

    @field_validator("classes")
    @classmethod
    def _validate_class_count(cls, class_count: int) -> int:
        if class_count < 2:
            raise ValueError(
                f"a classifier needs at least 2 classes, got {class_count}\nIncrease `classes`, or add `kind: detect`."
            )
        return class_count

    @property
    def output_size(self) -> int:
        return self.classes

    def check(self, spec: TaskContext, document: Document) -> None:
        super().check(spec, document)
        weights = spec.train.class_weights
        if isinstance(weights, tuple) and (len(weights) != self.classes or not any(weights)):
            cause = f"expected a weight for each of the {self.classes} classes, with at least one above 0"
            remedy = "List the weights in class order, or set the field to balanced."
            document.report_error(("train", "class_weights"), cause, remedy)
        if spec.data.split.by != "time":
            cause = "does not apply to a classifier, whose recordings are not cut into windows"
            document.report_error(("data", "split", "by"), cause, "Remove it.")
