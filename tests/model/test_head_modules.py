"""The head calls its layers' modules, including those that the user has replaced, patched or hooked."""

import pytest
import torch
from torch import nn

import hybridc
from support.small_specs import make_spec

HEAD = {"stacks": [{"layers": {"c": {"op": "conv", "channels": 4}, "r": {"op": "relu"}}}]}


class Conv2d(nn.Conv2d):
    """A subclass with the name of its base class, as torch.ao.nn.qat.Conv2d is."""

    def forward(self, x):
        return -super().forward(x)


def build_model_and_counts(density):
    torch.manual_seed(0)
    model = hybridc.compile(make_spec({"a": {"channels": 4}}, size=34, steps=2, head=HEAD), backend="torch").eval()
    return model, (torch.rand(2, 1, 4, 34, 34) < density).float()


def assert_head_matches(model, counts, convolve):
    expected = model.head.classifier(convolve(counts[:, 0]).relu().flatten(1))
    for grad_enabled in (True, False):
        with torch.set_grad_enabled(grad_enabled):
            torch.testing.assert_close(model.head(counts), expected)


@pytest.mark.parametrize("density", [0.001, 0.1])
@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (Conv2d, {"padding": 1}),
        (nn.Conv2d, {"padding": 1, "padding_mode": "circular"}),
        (nn.Conv2d, {"padding": "same"}),
        (nn.Conv2d, {"padding": 1, "groups": 2}),
    ],
)
def test_replaced_layer_runs_with_and_without_gradients(module_class, options, density):
    model, counts = build_model_and_counts(density)
    model.head.stacks[0].layers["c"] = replacement = module_class(4, 4, 3, **options).eval()
    assert_head_matches(model, counts, replacement)


def test_assigned_forward_runs_with_and_without_gradients():
    model, counts = build_model_and_counts(0.1)
    layer = model.head.stacks[0].layers["c"]
    layer.forward = lambda x: -nn.Conv2d.forward(layer, x)
    assert_head_matches(model, counts, layer.forward)


def test_global_forward_hook_runs_with_and_without_gradients():
    model, counts = build_model_and_counts(0.1)
    layer = model.head.stacks[0].layers["c"]
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: -y if module is layer else y):
        assert_head_matches(model, counts, lambda x: -layer.forward(x))
