"""A layer's `frozen`, `keep_zeros` and `dropout`, and the pools with fixed weights."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

import hybridc
from hybridc.errors import InputError
from hybridc.graph import analyze_graph, count_operations
from support.small_specs import make_random_frames, make_spec

CONV = {"channels": 4, "delay": 0}
NO_NEURON = {"neuron": {"model": "none"}, "delay": 0}


def compile_layers(layers, head_layers=None, backend="torch"):
    torch.manual_seed(0)
    head = {"stacks": [{"layers": head_layers}] if head_layers else []}
    return hybridc.compile(make_spec(layers, 4, 6, head=head), backend=backend)


@pytest.mark.parametrize("backend", ["torch", "event"])
def test_frozen_tensors_and_zero_weights_do_not_change(backend):
    layers = {
        "a": CONV | {"bias": True, "keep_zeros": True, "frozen": "bias"},
        "b": CONV | {"norm": True, "frozen": ["weight", "norm.bias"]},
    }
    head_layers = {"n": {"op": "norm", "frozen": "weight"}, "c": {"channels": 2, "keep_zeros": True, "frozen": "bias"}}
    model = compile_layers(layers, head_layers, backend)
    for layer in (model.backbone.layers["a"], model.head.stacks[0].layers["c"]):
        layer.weight.data[:, 0] = 0
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert sum(parameter.numel() for parameter in model.parameters()) == analyze_graph(model.graph).parameters
    previous_state, optimizer = copy.deepcopy(model.state_dict()), torch.optim.AdamW(model.parameters(), 0.01)
    model(make_random_frames(model.graph, 4)).square().sum().backward()
    optimizer.step()
    updated_state = model.state_dict()
    unchanged_keys = {
        key.split("layers.")[-1] for key in updated_state if updated_state[key].equal(previous_state[key])
    }
    assert {"a.bias", "b.weight", "b.norm.bias", "n.weight", "c.bias"} <= unchanged_keys
    assert not {"a.weight", "b.norm.weight", "n.bias", "c.weight"} & unchanged_keys
    assert all(
        (updated_state[key] == 0).equal(previous_state[key] == 0)
        for key in updated_state
        if key.endswith(("a.weight", "c.weight"))
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"frozen": "bias"}, "'a' has no bias"), ({"resample": True}, "but no dropout")],
)
def test_options_without_effect_are_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        compile_layers({"a": CONV | fields})


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("mask_per", ["value", "channel"])
@pytest.mark.parametrize("in_head", [False, True])
def test_dropout_mask_has_requested_axes(in_head, mask_per, resample):
    options, identity = {"mask_per": mask_per, "resample": resample}, {"op": "identity"} | NO_NEURON
    head = {"stacks": [{"layers": {"d": {"op": "dropout", "rate": 0.5} | options}}]}
    layers = {"a": identity if in_head else identity | options | {"dropout": 0.5}}
    torch.manual_seed(0)
    model = hybridc.compile(make_spec(layers, 4, 6, head=head, outputs={"count": 6}), backend="torch")

    def run_dropout():
        counts = model.backbone(torch.ones(8, 6, 2, 4, 4))
        return model.head.stacks[0].layers["d"](counts.flatten(0, 1), 8).view_as(counts) if in_head else counts

    mask = run_dropout()
    assert mask.unique().tolist() == [0, 2]
    assert bool(mask.std(1).any()) == resample
    assert bool(mask.std((3, 4)).any()) == (mask_per == "value")
    model.eval()
    assert run_dropout().unique().tolist() == [1]


def test_dropout_requires_torch_backend_only_in_training():
    model = compile_layers({"a": CONV | {"dropout": 0.5}}, backend="auto")
    x = make_random_frames(model.graph)
    model(x)
    assert model.backend == "torch" and "'a' has dropout" in model.backend_reason
    model.eval()(x)
    assert model.backend == "event"


@pytest.mark.parametrize("backend", ["torch", "event"])
def test_fixed_pools_compute_sums_and_channel_means(backend):
    pools = {"sum": {"op": "sum_pool"}, "mean": {"op": "channel_avg_pool", "channels": 2}}
    model = compile_layers({"a": CONV} | {name: pool | NO_NEURON for name, pool in pools.items()}, backend=backend)
    outputs = {name: x.flatten(0, 1) for name, x in model.backbone.raster(make_random_frames(model.graph)).items()}
    assert outputs["a"].any() and outputs["sum"].equal(4 * functional.avg_pool2d(outputs["a"], 2))
    assert outputs["mean"].equal(outputs["sum"].view(-1, 2, 2, 2, 2).mean(2))
    head_layers = compile_layers({"a": CONV}, pools).head.stacks[0].layers
    assert head_layers["mean"](head_layers["sum"](outputs["a"])).equal(outputs["mean"])


@pytest.mark.parametrize(
    "pools",
    [
        [{"op": "sum_pool"}],
        [{"op": "avg_pool"}],
        [{"op": "global_avg_pool"}],
        [{"op": "avg_pool"}, {"op": "identity"}, {"op": "avg_pool"}],
    ],
)
def test_pooled_spikes_cost_one_accumulation_per_target(pools):
    layers = {f"p{index}": pool | NO_NEURON for index, pool in enumerate(pools)}
    model = compile_layers(layers | {"a": CONV | {"kernel": 1}})
    x = make_random_frames(model.graph, 1)
    operations = count_operations(model.graph, model.backbone.rollout(x, maps=True).maps, 1)
    assert operations.macs == analyze_graph(model.graph).head_macs
    assert operations.synops == pytest.approx(float(x.sum()) * (len(pools) + 4))


def test_stored_runs_count_pooled_spikes_as_dense():
    model = compile_layers({"pool": {"op": "avg_pool"} | NO_NEURON, "a": CONV})
    maps = model.backbone.rollout(make_random_frames(model.graph, 1), maps=True).maps
    stored_graph = hybridc.compile(model.spec, {"backbone.count_pooled_spikes": False}).graph
    assert count_operations(stored_graph, maps, 1).macs > count_operations(model.graph, maps, 1).macs
