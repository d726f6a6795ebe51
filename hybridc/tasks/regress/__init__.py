"""The regression task, which predicts a vector per recording or per labeled time of a recording."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    StrictBool,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from hybridc.spec.fields import Integer, Number, Text, ensure_list
from hybridc.spec.parsing.document import Document
from hybridc.spec.task import Task, TaskContext

MAX_OUTPUTS = 4096
SPATIAL_AUGMENTATIONS = ("flip", "flip_vertical", "zoom", "rotate")  # in addition to `shift`, which is a pair
CLASS_ONLY_FIELDS = (("data", "classes"), ("data", "augment", "join"), ("train", "label_smoothing"))


class Regress(Task):
    """The `task` section of a regressor."""

    display_name = "a regressor"
    scores: ClassVar[dict[str, Literal["max", "min"]]] = {"mae": "min", "rmse": "min"}
    output = "hybridc.tasks.regress.output:Regressor"
    labels = "hybridc.tasks.regress.labels:TargetLabeller"
    objective = "hybridc.tasks.regress.objective:RegressObjective"
    views = "hybridc.tasks.regress.views:RegressViews"

    outputs: Integer = Field(ge=1, le=MAX_OUTPUTS)
    """Regression: the number of values to predict."""
    columns: Annotated[tuple[Text, ...] | None, BeforeValidator(ensure_list)] = None
    """Regression: the label files' columns to predict, by name or by number from 0. Default: all but the time."""
    rate_hz: Number | None = Field(None, gt=0, le=1e6)
    """Regression: the rate in Hz of the rows of label files that have no time column. The first row is at time 0."""
    positions: StrictBool | tuple[tuple[Integer, Integer], ...] | None = None
    """Regression: which outputs are pixel positions: true for x, y, x, y, ..., false for none, or pairs as [[0, 1]]."""

    @field_validator("positions", mode="wrap")
    @classmethod
    def _validate_positions(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Replace pydantic's error for each member of the union with a single error."""
        try:
            return validate(value)
        except ValidationError:
            remedy = "Use true, false, or pairs of output indices such as [[0, 1]]."
            raise ValueError(f"invalid value {value!r:.60}\n{remedy}") from None

    @model_validator(mode="after")
    def _validate_output_references(self) -> Self:
        if self.columns is not None and not len(self.columns) == len(set(self.columns)) == self.outputs:
            raise ValueError(
                f"`columns` is {list(self.columns)}; expected {self.outputs} distinct columns\n"
                "List one column per output."
            )
        if self.positions is True and self.outputs % 2:
            raise ValueError(
                f"`positions` is true, but `outputs` is {self.outputs}; expected an even number\n"
                "List the pairs, as in positions: [[0, 1]]."
            )
        indices = [index for pair in self.position_pairs for index in pair]
        if len(set(indices) & set(range(self.outputs))) < len(indices):
            raise ValueError(
                f"`positions` has a repeated or out-of-range index in {indices}\n"
                f"Use distinct output indices from 0 to {self.outputs - 1}."
            )
        return self

    @property
    def position_pairs(self) -> list[tuple[int, int]]:
        """The output indices of the x and y coordinates of each position."""
        if self.positions is True:
            return [(index, index + 1) for index in range(0, self.outputs, 2)]
        return list(self.positions or ())

    @property
    def output_size(self) -> int:
        return self.outputs

    def check(self, spec: TaskContext, document: Document) -> None:
        super().check(spec, document)
        augment = spec.data.augment
        moves_events = any(augment.shift) or any(getattr(augment, name) for name in SPATIAL_AUGMENTATIONS)
        if self.positions is None and moves_events:
            cause = "data.augment moves the events, but `positions` does not specify whether the targets move with them"
            remedy = "Add `positions: true` if the targets are pixel positions, and `positions: false` otherwise."
            document.report_error(("task",), cause, remedy)
        for field_path in CLASS_ONLY_FIELDS:
            if document.get_value(*field_path):
                document.report_error(field_path, "applies to classes, and a regressor has none", "Remove it.")
