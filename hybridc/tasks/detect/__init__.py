"""The object detection task, with a single-shot detector head (SSD, Liu et al. 2016)."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hybridc.spec.fields import MAX_SIDE, Integer, LayerName, Number, ensure_list
from hybridc.spec.parsing.document import Document
from hybridc.spec.task import Task, TaskContext, check_timed_labels

MAX_MAPS = 16

_Pixels = Annotated[Number, Field(ge=0.5, le=4 * MAX_SIDE)]
_Fraction = Annotated[Number, Field(gt=0, lt=1)]
PriorSizes = tuple[_Pixels, _Pixels, Annotated[Number, Field(ge=1, le=16)]]


class Detect(Task):
    """The `task` section of a detector."""

    display_name = "a detector"
    scores: ClassVar[dict[str, Literal["max", "min"]]] = {"map": "max", "coco_map": "max"}
    datasets = ("wall", "composed")
    inference_fields = ("nms_iou", "min_score")
    evaluation_fields = ("nms_iou", "difficult", "protocol")
    output = "hybridc.tasks.detect.output:Detector"
    labels = "hybridc.tasks.detect.labels:BoxLabeller"
    objective = "hybridc.tasks.detect.objective:DetectObjective"
    views = "hybridc.tasks.detect.views:DetectViews"

    classes: Integer = Field(ge=1, le=100_000)
    """The number of classes. For detection, the background is not counted."""
    maps: Annotated[tuple[LayerName, ...] | None, BeforeValidator(ensure_list)] = Field(
        None, min_length=1, max_length=MAX_MAPS
    )
    """Detection: the layers of the last stack whose feature maps predict boxes. Default: the map after its first conv
    and the map after each block."""
    priors: Literal["tuned", "paper", "ssd"] = "tuned"
    """Detection: how the prior (anchor) boxes are sized. `tuned` fits them to the training boxes, `paper` does so by
    the objective of Kugele et al. 2021, and `ssd` takes SSD's sizes."""
    prior_sizes: tuple[PriorSizes, ...] | None = Field(None, min_length=1, max_length=MAX_MAPS)
    """Detection: fixed prior boxes, as [s, S, ratio] for each feature map. `hybridc priors` prints them."""
    match_iou: _Fraction = 0.5
    """Detection: the IoU threshold for matching a prior box to a ground-truth box."""
    negatives: Number = Field(3.0, gt=0, le=1000)
    """Detection: the number of hard negatives mined for each matched prior box."""
    nms_iou: _Fraction = 0.45
    """Detection: the IoU threshold for non-maximum suppression."""
    min_score: _Fraction = 0.3
    """Detection: the minimum confidence of a box that `run` and `report` show. The mAP does not depend on it."""
    difficult: Literal["ignore", "count"] = "ignore"
    """Detection: whether the mAP ignores the boxes that VOC files mark as difficult. Training always uses them."""
    protocol: Literal["all", "gen1", "1mpx"] = "all"
    """Detection: which boxes are scored. gen1 and 1mpx follow Prophesee's protocol, which leaves out small boxes and
    the first 0.5 s of each recording."""

    @model_validator(mode="after")
    def _validate_exclusive_prior_fields(self) -> Self:
        if self.prior_sizes is not None and "priors" in self.model_fields_set:
            raise ValueError("has both priors and prior_sizes, which are mutually exclusive\nRemove one of them.")
        return self

    @property
    def output_size(self) -> int:
        return self.classes

    def check(self, spec: TaskContext, document: Document) -> None:
        super().check(spec, document)
        check_timed_labels(self, spec.data, document)

    def _is_serialized(self, key: str) -> bool:
        return key != "priors" or self.prior_sizes is None
