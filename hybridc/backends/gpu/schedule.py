"""The input-independent plan of a backbone on the GPU: each layer's kernels, and the order in which they run."""

from collections import Counter

import triton

from hybridc.backends.gpu.convolutions import Convolution
from hybridc.backends.gpu.kernels import build_neuron_kernels
from hybridc.backends.gpu.pooling import MaxPool
from hybridc.graph import Graph
from hybridc.graph.backbone import INPUT, BackboneGraph

BLOCK_STEP_RANGE = (8, 256)  # the minimum and maximum number of steps in a block
MAX_BLOCK_VALUES = 1 << 25  # the target number of floats in memory for one block of steps


class Schedule:
    """The kernels and execution order of a backbone.

    Args:
        graph: Network with a lowered backbone.

    Attributes:
        first_grad_writers: See `_find_first_grad_writers`.
        stages: In execution order, the layers of each stage and the number of steps that they can process at once.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.backbone = graph, graph.backbone
        self.kernels = {layer.name: build_neuron_kernels(layer.neuron) for layer in self.backbone.layers}
        self.first_grad_writers = _find_first_grad_writers(self.backbone)
        self.convolutions: dict[str, Convolution | MaxPool] = {}
        for layer in self.backbone.layers:
            overwritten_sources = [source for source, name in self.first_grad_writers.items() if name == layer.name]
            if layer.op == "max_pool":
                self.convolutions[layer.name] = MaxPool(self.backbone, layer, overwritten_sources)
            else:
                self.convolutions[layer.name] = Convolution(self.backbone, layer, graph.precision, overwritten_sources)
        self.stages = []
        for layers in self.backbone.stages:
            names = {layer.name for layer in layers}
            # A cycle can process as many steps at once as its shortest nonzero delay.
            delays = [edge.delay for layer in layers for edge in layer.edges if edge.source in names and edge.delay]
            self.stages.append((layers, min(delays, default=BLOCK_STEP_RANGE[1])))

    def compute_block_steps(self, batch_size: int, step_count: int, *, needs_grad: bool) -> int:
        """Return the number of steps per block.

        Args:
            batch_size: Number of samples.
            step_count: Number of steps to divide evenly into blocks.
            needs_grad: Whether a backward pass follows. It stores all layers' gradients at once, whereas a forward
                pass stores one layer's drives.
        """
        value_count = (sum if needs_grad else max)(shape.size for shape in self.backbone.shapes.values())
        min_steps, max_steps = BLOCK_STEP_RANGE
        step_limit = min(max(MAX_BLOCK_VALUES // (batch_size * value_count), min_steps), max_steps)
        return triton.cdiv(step_count, triton.cdiv(step_count, step_limit))


def _find_first_grad_writers(backbone: BackboneGraph) -> dict[str, str]:
    """Map a source to the layer that is the first to write its gradient for all steps of a block, if there is one.

    That layer overwrites the gradient buffer, which then needs no zeroing.
    """
    writers, visited_names = {}, {INPUT, *backbone.outputs}
    for stage in backbone.stages[::-1]:
        visited_names |= {layer.name for layer in stage}
        read_counts = Counter(edge.source for layer in stage for edge in layer.edges)
        for layer in stage:
            for edge in layer.edges:
                covers_block = read_counts[edge.source] == 1 and edge.delay == backbone.ring_lengths[edge.source]
                if covers_block and edge.source not in visited_names:
                    writers[edge.source] = layer.name
        visited_names |= read_counts.keys()
    return writers
