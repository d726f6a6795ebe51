"""Tests of the sparse backward pass of a detector's output convolutions."""

import pytest
import torch

from support.small_specs import make_graph, make_model, make_spec


@pytest.mark.parametrize("gradient_density", [0, 0.15, 1])
def test_box_conv_gradients_match_conv2d(gradient_density):
    graph = make_graph(make_spec({"a": {"channels": 3}}, (6, 9), task={"kind": "detect", "classes": 2}))
    conv, x = make_model(graph).head.detector.convs[0], torch.randn(8, 3, 6, 9, requires_grad=True)
    actual, expected = conv(x), torch.conv2d(x, conv.weight, conv.bias, padding=1)
    grad_output = torch.randn_like(expected) * (torch.rand(8, 1, 6, 9) < gradient_density)
    assert actual.equal(expected) and type(actual.grad_fn) is not type(expected.grad_fn)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(output, [x, conv.weight, conv.bias], grad_output) for output in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)
