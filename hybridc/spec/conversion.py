"""The `convert` section, which describes the rate-coded spiking form of a ReLU network."""

from pathlib import Path

from pydantic import Field

from hybridc.spec.fields import CompactSection, Integer, Number

DEFAULT_STEPS_PER_FRAME = 32
DEFAULT_PERCENTILE = 99.9


class ConvertSpec(CompactSection):
    run: Path | None = None
    """The run directory of the trained ReLU network to convert."""
    steps_per_frame: Integer = Field(DEFAULT_STEPS_PER_FRAME, ge=1, le=10_000)
    """The number of spiking steps for each step of the ReLU network. Delays are multiplied by it."""
    percentile: Number = Field(DEFAULT_PERCENTILE, gt=0, le=100)
    """The percentile of a layer's positive activations that is scaled to a rate of one spike per step."""
