"""The `data` section: the dataset, its splits, and the preprocessing and augmentation of its recordings."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from hybridc.migrations import UNCORRECTED_VALUES
from hybridc.plugins import DATASETS
from hybridc.spec.base import Section
from hybridc.spec.fields import MarginPair, Text
from hybridc.spec.parsing.document import normalize_key

MAX_SENSOR_SIDE = 16384
# Matches a subject word at the start of a name or camel-case component, or a standalone S or P, followed by a number.
_SUBJECT_TEMPLATE = r"(?:(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{})[ _-]?|(?<![A-Za-z\d])[SsP])(\d+)"
SUBJECT_WORDS = "user|subject|subj|sub|participant|person|speaker|signer|patient|performer|actor|volunteer"
SUBJECT_PATTERN = _SUBJECT_TEMPLATE.format(SUBJECT_WORDS)
BASIC_SUBJECT_PATTERN = UNCORRECTED_VALUES["data.split.subject"]
"""Identifies subject directories when data.extended_layouts is false."""

Side = Annotated[int, Field(ge=1, le=MAX_SENSOR_SIDE)]


class SplitSpec(Section):
    validation: float = Field(0.1, gt=0, lt=1)
    """The fraction of the training recordings held out for validation, unless the dataset has that split."""
    test: float = Field(0.2, gt=0, lt=1)
    """The fraction of all recordings held out for testing, unless the dataset has that split."""
    by: Literal["time", "random"] = "time"
    """How windows of long recordings are split. `time` holds out entire recordings or, if there are too few, the end of
    each. `random` assigns individual windows, so neighboring windows can be in different splits."""
    seed: int = Field(0, ge=0)
    """The random seed of the splits and of data.limit. It is independent of train.seed."""
    subject: str | None = Field(SUBJECT_PATTERN, max_length=400)
    """A regular expression that extracts the subject from a recording's path. Each subject is in only one split."""
    subject_column: Text | None = Field("auto", min_length=1, max_length=200)
    """The column of label tables and label files that contains the subject. `auto` matches names such as subject,
    user_id or speaker. With null, no column is used."""
    draw: Literal["hash", "shuffle"] = "hash"
    """How splits are drawn. `hash` hashes the subject or content, so adding a file does not reassign other files.
    `shuffle` is a seeded shuffle, the default in specs of version 1."""
    exclude_inherited: bool = True
    """Exclude samples and subjects from validation and test if the run in train.weights_from, backbone_from or teacher
    has seen them. With false, the splits ignore that run, and a score on such data is `unverified`."""
    folds: int | None = Field(None, ge=2, le=1000)
    """The number of cross-validation folds, into which subjects, or else recordings, are divided."""
    fold: int = Field(0, ge=0)
    """The fold that is the test split or, if the dataset provides one, the validation split. The index starts at 0."""

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold {self.fold} is out of range\nSet `folds`, and set `fold` between 0 and folds - 1.")
        if self.folds and (self.draw, self.by) != ("hash", "time"):
            raise ValueError("folds require splits by entire subjects or recordings\nSet `draw: hash` and `by: time`.")
        return self

    @field_validator("subject")
    @classmethod
    def _validate_subject_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(
                f"invalid regular expression: {error}\nWrite it in single quotes, as in 'user(\\d+)'."
            ) from None
        return pattern


class AugmentSpec(Section):
    """Random transforms of training samples, resampled on each access. All are disabled by default."""

    shift: MarginPair = (0, 0)
    """Translate samples by up to this many input pixels: one number, or [vertical, horizontal]."""
    flip: bool = False
    """Mirror half of the samples left to right."""
    flip_vertical: bool = False
    """Mirror half of the samples top to bottom."""
    invert: bool = False
    """Swap ON and OFF in half of the samples."""
    zoom: float = Field(0, ge=0, lt=1)
    """Scale each axis about the center by a factor within 1 ± zoom."""
    rotate: float = Field(0, ge=0, le=180)
    """Rotate about the input's center by up to this many degrees in either direction."""
    cutout: float = Field(0, ge=0, le=1)
    """Erase the events in a random rectangle whose sides are up to this fraction of the input's."""
    drop: float = Field(0, ge=0, lt=1)
    """Drop a random fraction of each sample's events, between 0 and this value."""
    time_shift_ms: float = Field(0, ge=0, le=1e9)
    """Start the time window up to this many ms earlier or later."""
    speed: float = Field(0, ge=0, lt=1)
    """Scale the playback speed by a factor within 1 ± speed."""
    random_window: bool = False
    """Place the time window at random within a recording that is longer than the window."""
    join: float = Field(0, ge=0, le=1)
    """The fraction of windows that start at a random time and continue into another sample of the same class. This
    prepares the model for streaming inference."""


def is_axis_order(letters: str) -> bool:
    """Return whether `letters` is a permutation of t, x and, optionally, y and p.

    Args:
        letters: One letter per axis or column, such as `xytp`.
    """
    return {"t", "x"} <= set(letters) <= set("txyp") and len(set(letters)) == len(letters)


def _validate_axes(letters: str) -> str:
    if not is_axis_order(letters):
        raise ValueError(
            f"{letters} is not an order of t, x, y and p\nList t, x and optionally y and p once each, as in xytp."
        )
    return letters


Axes = Annotated[str, AfterValidator(_validate_axes)]


class RasterSpec(Section):
    """The layout of arrays that are dense rasters of spike counts."""

    axes: Axes
    """The array's axes in order, such as `tx` for (steps, channels) or `tpyx` for frames with two polarities."""
    dt_ms: float = Field(ge=0.001, le=1e6)
    """The duration of one step of the raster in ms."""


class DataSpec(Section):
    dataset: str = Field("folder", max_length=200, examples=["folder", *DATASETS.built_in])
    """`folder`, a built-in dataset (nmnist, ncars, dvsgesture, shapes, rectangles, wall, composed) or a plug-in."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for a plug-in dataset."""
    path: Path | None = None
    """The dataset's directory. Without it, N-MNIST is downloaded; shapes, rectangles and wall are simulated."""
    layout: Literal["auto", "classes", "subjects"] = "auto"
    """The meaning of a classification dataset's top-level directories: `classes`, or `subjects` that contain class
    directories. `auto` uses a label table if there is one, and otherwise infers the layout from the directory names."""
    extended_layouts: bool = True
    """Read splits, subjects and classes from all supported columns, metadata files and directories. Runs and sweeps
    stored in versions 1 and 2 have false, which ignores some of them, and so keep their splits."""
    classes: tuple[Text, ...] | None = Field(None, min_length=1)
    """Use only these classes, in this order."""
    limit: int | None = Field(None, ge=2)
    """Train on a stratified subset of this many samples. With split.draw: shuffle, validation counts towards it."""
    fit: Literal["pad", "crop", "stretch"] = "pad"
    """How recordings are fitted to input.size. `pad` keeps coordinates and rejects larger recordings, `crop` keeps
    their center, and `stretch` rescales them."""
    sensor: tuple[Side, Side] | None = None
    """The sensor's [height, width], for files that do not specify it. Default: the dataset's, or else the extent of
    each recording's events."""
    infer_sensor: bool = True
    """Also read the sensor size from a Prophesee system ID, or from a width and height stored with the events."""
    clean: bool = True
    """Remove the events of hot pixels and noise bursts, in training and in inference."""
    clean_rule: Literal["structure", "rate"] = "structure"
    """How `clean` identifies noise. `structure` tests the events' distribution in space and time. `rate` uses
    thresholds on the event rate, which also remove dense signal; runs and sweeps stored in version 2 have it."""
    start_ms: float = Field(0, ge=0, le=1e9)
    """The start of the time window, in ms from the start of each recording."""
    time_origin: Literal["auto", "zero", "first_event"] = "auto"
    """The origin of a recording's time axis: time zero or its first event. `auto` selects zero, unless the first
    timestamp is so large that the clock must have started before the recording."""
    check_duration: bool = True
    """Reject a dataset whose recordings each fall into a single step, which indicates a wrong time unit."""
    latest_start_ms: float | None = Field(None, ge=0, le=1e9)
    """The longest delay of a first event in the training data. With `time_origin: auto`, a recording with a much longer
    delay starts at its first event. A loaded model takes the value from its run's manifest."""
    min_events: int | None = Field(None, ge=0)
    """In a stream, a window with fewer events is assigned no class. A loaded model takes the value from its run's
    manifest."""
    allow_empty_windows: bool = False
    """Accept a recording whose events all lie outside the time window. By default that is an error."""
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    """The unit of the timestamps in text files and arrays that do not specify it."""
    columns: Axes | None = None
    """The column order, such as `xytp` or `tx`, of text files and arrays that do not specify it."""
    camera: Text | None = None
    """The camera to read from files that contain several: a substring of its path or topic, such as `left`, or a value
    of the camera column. `all` ignores that column."""
    camera_column: bool = True
    """Read the camera column of text files and arrays. Runs stored in versions 1 and 2 ignore it."""
    raster: RasterSpec | None = None
    """The layout of the arrays, if they are dense rasters instead of event lists."""
    label_time_unit: Literal["s", "ms", "us", "ns"] | None = None
    """The unit of time in label files whose header specifies none. Required if more than one unit is possible."""
    label_origin: Literal["clock", "first_event"] | None = None
    """Whether times in label files are on the events' clock, or relative to the first event. Required if both are
    possible."""
    split: SplitSpec = SplitSpec()
    augment: AugmentSpec = AugmentSpec()

    @field_validator("dataset")
    @classmethod
    def _normalize_builtin_name(cls, name: str) -> str:
        return normalize_key(name) if normalize_key(name) in ("folder", *DATASETS.built_in) else name

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        if options and info.data.get("dataset") in ("folder", *DATASETS.built_in):
            raise ValueError(f"only a plug-in takes options, but the dataset is {info.data['dataset']}\nRemove them.")
        return options
