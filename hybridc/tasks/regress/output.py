"""The output layer of a regressor."""

from dataclasses import replace

from hybridc.graph.head import OutputSource
from hybridc.spec.task import Task
from hybridc.tasks.output import LinearOutput

REGRESSOR_SOURCE = '''\
class Regressor(nn.Module):
    """Rescales the standardized outputs of `layer` to the units of the targets."""

    def __init__(self, layer, output_count):
        super().__init__()
        self.layer = layer
        self.register_buffer("mean", torch.zeros(output_count))
        self.register_buffer("std", torch.ones(output_count))

    def forward(self, x):
        return self.mean + self.std * self.layer(x)'''


class Regressor(LinearOutput):
    """A linear layer, followed by the inverse of the standardization of the targets."""

    def emit_source(self, task: Task) -> OutputSource:
        linear_source = super().emit_source(task)
        module = f"Regressor({linear_source.module}, {self.out_features})"
        return replace(linear_source, attribute="regressor", module=module, definitions=REGRESSOR_SOURCE)
