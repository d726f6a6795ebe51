"""The root of the IR, which combines the backbone, the output intervals and the head."""

from dataclasses import dataclass
from functools import cached_property

from hybridc.graph.backbone import BackboneGraph
from hybridc.graph.head import HeadGraph
from hybridc.spec.task import Task


@dataclass(frozen=True)
class Graph:
    """A validated network with all shapes inferred.

    Attributes:
        name: The name of the spec.
        dt_ms: The length of a network step.
        steps: The number of network steps per sample.
        backbone: The layers that run at every step.
        intervals: The [start, stop) steps over which the backbone's output is summed, in the order of the spec.
        head: The layers that run on the interval sums.
        task: The `task` section of the spec.
        stream_reset: Whether a stream resets the backbone's state every `steps` steps.
        steps_per_frame: The number of network steps for which each input frame is repeated.
        standardized_frames: The number of leading frames from which input standardization computes a sample's mean and
            standard deviation, or 0 if it is disabled.
        precision: The precision of convolution operands on a GPU.
        variance_floor: `backbone.variance_floor`, or 0 if no backbone layer has a norm.
        counts_pooled_spikes: If false, operation counts treat a layer after a pool without neurons as dense.
    """

    name: str
    dt_ms: float
    steps: int
    backbone: BackboneGraph
    intervals: tuple[tuple[int, int], ...]
    head: HeadGraph
    task: Task
    stream_reset: bool
    steps_per_frame: int = 1
    standardized_frames: int = 0
    precision: str = "float32"
    variance_floor: float = 0.0
    counts_pooled_spikes: bool = True

    @property
    def frame_count(self) -> int:
        """The number of input frames per sample."""
        return self.steps // self.steps_per_frame

    @cached_property
    def idle_steps(self) -> int:
        """The number of leading steps that only buffer the input, because no layer's output at them is read.

        It is positive only if all layers are stateless and have no delays between them, as in the `ffann` family.
        """
        layers = self.backbone.layers
        if any(not layer.neuron.is_stateless or self.backbone.ring_lengths[layer.name] for layer in layers):
            return 0
        return min(start for start, _ in self.intervals)
