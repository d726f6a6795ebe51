"""The root model of a spec, and its `input`, `outputs` and `stream` sections."""

import math
from typing import Annotated, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from hybridc.migrations import FORMAT_VERSION, migrate_spec
from hybridc.spec.conversion import ConvertSpec
from hybridc.spec.data import DataSpec
from hybridc.spec.fields import (
    MAX_INTERVALS,
    MAX_STEPS,
    Channels,
    CompactSection,
    Integer,
    Milliseconds,
    Number,
    SizePair,
    Text,
)
from hybridc.spec.layers import BackboneSpec, HeadSpec
from hybridc.spec.neuron import NeuronSpec
from hybridc.spec.parsing.yaml_text import YamlValue
from hybridc.spec.task import Task
from hybridc.spec.train import TrainSpec


def convert_ms_to_steps(time_ms: float, dt_ms: float) -> int:
    """Convert a time to an integer number of steps.

    Args:
        time_ms: The time to convert.
        dt_ms: The length of a step.

    Raises:
        ValueError: If `time_ms` is not a multiple of `dt_ms`. The message has a line each for the cause and the remedy.
    """
    steps = time_ms / dt_ms
    if not math.isclose(steps, round(steps), rel_tol=1e-9):
        nearest_multiples = f"{math.floor(steps) * dt_ms:g} or {math.ceil(steps) * dt_ms:g}"
        raise ValueError(
            f"{time_ms:g} ms is not a multiple of dt_ms={dt_ms:g}\nWrite {nearest_multiples}, or change dt_ms."
        )
    return round(steps)


class InputSpec(CompactSection):
    size: SizePair
    """The input's [height, width] in pixels, or one number for both."""
    channels: Channels = 2
    """The number of input channels. With 2, channel 0 counts OFF events and channel 1 ON events; with 1, it counts
    both."""
    frames: Integer | None = Field(None, ge=1, le=MAX_INTERVALS)
    """The number of frames, one per step, into which duration_ms is divided. The network then runs until the last frame
    has reached the output."""
    standardize: bool = False
    """Normalize each sample's event counts to (count - mean) / (6 * standard deviation) + 0.5, clipped to [0, 1]."""
    dt_ms: Number = Field(1.0, ge=1e-3, le=1e6)
    """The time step in ms. Step t counts the events of [t * dt, (t + 1) * dt) from the start of the sample."""
    duration_ms: Annotated[Milliseconds, Field(gt=0)] | None = None
    """The length of a sample in ms, instead of `steps`. It is independent of dt_ms."""
    steps: Integer = Field(default=0, ge=0, le=MAX_STEPS, validate_default=True, json_schema_extra={"default": None})
    """The length of a sample in time steps. One of this, duration_ms and frames is required."""

    @model_validator(mode="before")
    @classmethod
    def _derive_time_step(cls, raw_fields: YamlValue) -> YamlValue:
        if not isinstance(raw_fields, dict) or None in (raw_fields.get("frames"), raw_fields.get("duration_ms")):
            return raw_fields
        if "dt_ms" in raw_fields:
            raise ValueError("has frames, duration_ms and dt_ms\nSpecify only two of them.")
        try:
            dt_ms = float(raw_fields["duration_ms"]) / int(raw_fields["frames"])
            return raw_fields | {"dt_ms": min(max(dt_ms, 1e-3), 1e6)}
        except (ArithmeticError, TypeError, ValueError):
            return raw_fields  # The field validators report the invalid value.

    @field_validator("duration_ms")
    @classmethod
    def _validate_duration(cls, duration_ms: float | None, info: ValidationInfo) -> float | None:
        if duration_ms and "dt_ms" in info.data and convert_ms_to_steps(duration_ms, info.data["dt_ms"]) > MAX_STEPS:
            raise ValueError(f"exceeds the limit of {MAX_STEPS:,} steps\nReduce it, or increase dt_ms.")
        return duration_ms

    @field_validator("steps")
    @classmethod
    def _resolve_steps(cls, steps: int, info: ValidationInfo) -> int:
        if not {"dt_ms", "duration_ms", "frames"} <= info.data.keys():  # One of these fields is invalid.
            return steps
        if info.data["frames"]:
            if steps:
                raise ValueError(
                    "is derived from frames and the backbone's delays\nSpecify only one of steps and frames."
                )
            return info.data["frames"]  # load_spec adds the backbone's shortest delay.
        if info.data["duration_ms"] is None:
            if steps == 0:
                raise ValueError("a sample has no length\nSet input.steps to 1 or more, or set input.duration_ms.")
            return steps
        expected_steps = convert_ms_to_steps(info.data["duration_ms"], info.data["dt_ms"])
        if steps not in (0, expected_steps):
            raise ValueError(f"is {steps}, but duration_ms implies {expected_steps}\nSpecify only one of them.")
        return expected_steps

    def _is_serialized(self, key: str) -> bool:
        is_derived = {"steps": self.frames or self.duration_ms, "dt_ms": self.frames and self.duration_ms}
        return not is_derived.get(key)


Intervals = Annotated[tuple[tuple[Milliseconds, Milliseconds], ...], Field(min_length=1, max_length=MAX_INTERVALS)]


class OutputsSpec(CompactSection):
    count: Integer = Field(1, ge=1, le=MAX_INTERVALS)
    """The number n of intervals over which the output spikes are summed. Their boundaries are at floor(i * steps /
    n)."""
    intervals_ms: Intervals | None = None
    """The [start, stop) of each output interval in ms, instead of `count`. They are multiples of dt_ms and may
    overlap."""
    per_frame: bool = False
    """Emit one output per step instead of per interval, from the first step at which input reaches the output layer."""

    @model_validator(mode="after")
    def _validate_exclusive_fields(self) -> Self:
        if self.intervals_ms is not None and "count" in self.model_fields_set:
            raise ValueError("has both count and intervals_ms\nSpecify only one of them.")
        if self.per_frame and (self.intervals_ms is not None or "count" in self.model_fields_set):
            raise ValueError("has both intervals and per_frame\nSpecify only one of them.")
        return self

    def _is_serialized(self, key: str) -> bool:
        return key != "count" or (self.intervals_ms is None and not self.per_frame)


class StreamSpec(CompactSection):
    reset: bool = True
    """Whether a stream resets voltages and delayed spikes every input.steps, as training does for each sample."""


class Spec(CompactSection):
    version: Integer = FORMAT_VERSION
    """The version of the spec format. In a spec of an older version, omitted fields take that version's defaults."""
    name: Text = Field("network", min_length=1, max_length=200)
    """The network's name, which also names its run directory. Default: the file's name."""
    input: InputSpec
    neuron: NeuronSpec = NeuronSpec()
    backbone: BackboneSpec
    outputs: OutputsSpec = OutputsSpec()
    head: HeadSpec = HeadSpec()
    task: SerializeAsAny[Task]
    stream: StreamSpec = StreamSpec()
    data: DataSpec = DataSpec()
    train: TrainSpec = TrainSpec()
    convert: ConvertSpec | None = None
    """The settings of an ANN-to-SNN conversion. `hybridc convert` writes this section."""

    @field_validator("version")
    @classmethod
    def _validate_version(cls, version: int) -> int:
        if not 1 <= version <= FORMAT_VERSION:
            cause = f"version {version} is unsupported; this release reads versions 1 to {FORMAT_VERSION}"
            raise ValueError(f"{cause}\nUpgrade hybridc, or write {FORMAT_VERSION}.")
        return version

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, raw_fields: YamlValue) -> YamlValue:
        return migrate_spec(raw_fields)
