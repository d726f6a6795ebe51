"""The minimum variance of the norms in the head and the backbone."""

import pytest
import torch
from torch import nn

import hybridc
from support.small_specs import make_graph, make_model, make_spec

BACKBONE_LAYERS = {"a": {"channels": 4, "delay": 0}}
NORM, CONVOLUTION = {"op": "norm"}, {"op": "conv", "channels": 4}
HEADS = {
    "default": {},
    "affine": {"stacks": [{"layers": {"n": NORM, "c": CONVOLUTION}}]},
    "after_max_pool": {"stacks": [{"layers": {"p": {"op": "max_pool"}, "n": NORM, "c": CONVOLUTION}}]},
    "after_depthwise": {"stacks": [{"layers": {"d": {"op": "depthwise"}, "n": NORM, "c": CONVOLUTION}}]},
    "second_stack": {"stacks": [{"layers": {"p": {"op": "avg_pool"}}}, {}]},
}


def build_head(head, overrides=None):
    """Return the head of the emitted source, in training mode."""
    return make_model(make_graph(make_spec(BACKBONE_LAYERS, size=12, head=head), overrides)).head


def draw_counts(mean_count=0.5):
    return torch.poisson(torch.full((8, 1, 4, 12, 12), mean_count), torch.Generator().manual_seed(0))


def compute_gradient_norms(head, counts):
    loss = nn.functional.cross_entropy(head(counts.requires_grad_()), torch.arange(8) % 3)
    return torch.autograd.grad(loss, counts)[0].square().sum((0, 1, 3, 4)).sqrt()


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize(("mean_count", "remaining_spikes"), [(0.02, 0), (0.5, 0), (0.5, 1), (20.0, 1)])
def test_silent_channel_gradient_has_same_order_as_other_channels(head, mean_count, remaining_spikes):
    counts = draw_counts(mean_count)
    counts[:, :, 0] = 0
    counts[0, 0, 0, 5, 5] = remaining_spikes
    floored_norms = compute_gradient_norms(build_head(head), counts)
    unfloored_norms = compute_gradient_norms(build_head(head, {"head.variance_floor": 0}), counts)
    assert floored_norms[0] < 6 * floored_norms[1:].mean() and unfloored_norms[0] > 10 * unfloored_norms[1:].mean()


def test_gradient_is_not_amplified_if_all_channels_are_silent():
    norm, x = build_head({}).stacks[0].layers["norm1"], torch.zeros(8, 4, 3, 3, requires_grad=True)
    grad_output = torch.randn_like(x)
    (gradient,) = torch.autograd.grad(norm(x), x, grad_output)
    torch.testing.assert_close(gradient, grad_output - grad_output.mean((0, 2, 3), keepdim=True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_norm_equals_batch_norm_above_floor(momentum):
    norm, reference = build_head(HEADS["affine"]).stacks[0].layers["n"], nn.BatchNorm2d(4, momentum=momentum)
    norm.momentum = momentum
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    norm.load_state_dict(reference.state_dict())
    for mean_count in (0.5, 2.0):
        x, grad_output = draw_counts(mean_count)[:, 0].requires_grad_(), torch.randn(8, 4, 12, 12)
        actual, expected = (
            (output := module(x), torch.autograd.grad(output, (x, *module.parameters()), grad_output))
            for module in (norm, reference)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())


def test_running_variance_of_silent_channel_converges_to_floor():
    norm, counts = build_head({}).stacks[0].layers["norm1"], draw_counts()[:, 0]
    counts[:, 0] = 0
    for _ in range(200):
        norm(counts)
    assert float(norm.running_var[0]) == pytest.approx(0.1 * float(counts.var((0, 2, 3)).mean()), rel=1e-4)


@pytest.mark.parametrize(("op", "silent_channels"), [("depthwise", [0]), ("pool", [0]), ("depthwise", [0, 1, 2, 3])])
def test_backbone_norm_does_not_amplify_silent_channel(op, silent_channels):
    def compute_gain(variance_floor):
        torch.manual_seed(0)
        spec = make_spec(
            BACKBONE_LAYERS | {"b": {"op": op, "norm": True, "delay": 0}}, size=8, steps=4, head={"stacks": []}
        )
        backbone = hybridc.compile(spec, {"backbone.variance_floor": variance_floor}, backend="torch").backbone
        x, layer = (torch.rand(4, 4, 2, 8, 8) < 0.2).float(), backbone.layers["b"]
        backbone.calibrate(x, 0.1)
        initial_weight = layer.effective_weight().detach()
        backbone.layers["a"].weight.data[silent_channels] = 0
        layer.norm.momentum = 1.0
        backbone(x)
        return layer.effective_weight()[0].norm() / initial_weight[0].norm()

    assert compute_gain(0.1) < 8 and compute_gain(0) > 50
