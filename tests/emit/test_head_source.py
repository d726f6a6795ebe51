"""The emitted head: its standard blocks, its windows and its ops."""

import pytest
import torch

from hybridc.graph import analyze_graph
from hybridc.graph.ops import OPS
from support.small_specs import make_graph, make_model, make_spec

BLOCK = {"blocks": 1, "pool": False}


def build_head(stacks, interval_count=4, **head):
    graph = make_graph(
        make_spec(
            {"a": {"channels": 3}}, (6, 5), 20, outputs={"count": interval_count}, head={"stacks": stacks, **head}
        )
    )
    return graph, make_model(graph).head, torch.rand(3, interval_count, 3, 6, 5)


def test_standard_head_matches_paper():
    _, head, counts = build_head([BLOCK, {"blocks": 1}], dropout=0)
    first_layers, second_layers = (stack.layers for stack in head.stacks)

    def apply_block(x, convolution):
        return convolution(torch.nn.functional.batch_norm(x, None, None, training=True)).relu()

    interval_sum = apply_block(counts.flatten(0, 1), first_layers["conv1"]).unflatten(0, (3, 4)).sum(1)
    features = torch.nn.functional.avg_pool2d(apply_block(interval_sum, second_layers["conv1"]), 2)
    torch.testing.assert_close(head(counts), head.classifier(features.flatten(1)))


@pytest.mark.parametrize(
    ("windows", "used_interval_count"),
    [([], 4), ([None], 4), ([1, None], 4), ([1, 1], 1), ([1, 3], 3), ([1, 2, None], 4), ([1, 2, 2], 3), ([1, 9, 3], 4)],
)
def test_windows_select_intervals_and_step_matches_forward(windows, used_interval_count):
    _, head, counts = build_head([BLOCK | {"window": window} for window in windows])
    logits = head.eval()(counts.requires_grad_())
    logits.sum().backward()
    assert (
        counts.grad.transpose(0, 1).flatten(1).any(1).tolist()
        == [False] * (4 - used_interval_count) + [True] * used_interval_count
    )
    state = None
    for count in counts.unbind(1):
        stream_logits, state = head.step(count, state)
    torch.testing.assert_close(stream_logits, logits)


def test_dropout_mask_is_shared_across_intervals():
    _, head, _ = build_head([{"layers": {"drop": {"op": "dropout", "rate": 0.3}}}])
    output = head.stacks[0](torch.ones(200 * 4, 3, 6, 5), 200)
    assert torch.equal(output, output[:, :1].expand_as(output)) and not torch.equal(output[0], output[1])
    assert (output == 0).float().mean() == pytest.approx(0.3, abs=0.015)
    assert output.max() == pytest.approx(1 / 0.7)


def test_single_sample_batch_trains_with_single_pixel_maps():
    _, head, counts = build_head([{"blocks": 4, "channels": 16}], interval_count=1)
    head(counts[:1]).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert head.stacks[0].layers["conv1"].weight.grad.any()


@pytest.mark.parametrize("op", OPS)
def test_op_shapes_and_parameter_counts_match_analysis(op):
    layers = {
        "activation": {"op": "relu", "from": ["input", "branch"]},
        "branch": {"channels": 5, "from": "input", "bias": False},
        "keys": {"op": op, "from": ["activation", "activation"], "merge": "add"}
        | ({"channels": 4} if OPS[op].needs_channels else {}),
    }
    graph, head, counts = build_head([{"layers": layers}])
    assert head.stacks[0](counts.flatten(0, 1), 3, {}).shape[2:] == graph.head.stacks[0].shape
    assert analyze_graph(graph).head_parameters == sum(parameter.numel() for parameter in head.parameters())
    assert head(counts).shape == (3, 3)
