"""Hooks, torch.compile and tracers, which cannot observe the kernels."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import hybridc
from support.engine_checks import make_random_input
from support.small_specs import make_spec

SPEC = make_spec({"a": {"channels": 2}}, size=4, steps=4, head={"stacks": [{}], "dropout": 0})


def build_model_and_inputs(backend):
    torch.manual_seed(0)
    model = hybridc.compile(SPEC, backend=backend).eval()
    first_input, second_input = (make_random_input(model, seed, density=0.3) for seed in range(2))
    assert not model.backbone(first_input).equal(model.backbone(second_input))
    return model, first_input, second_input


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("hook_kind", ["forward_hook", "forward_pre_hook"])
def test_layer_hook_is_called_at_each_step(backend, hook_kind):
    model, x, _ = build_model_and_inputs(backend)
    expected, default_backend, calls = model(x), model.backend, []
    with getattr(model.backbone.layers["a"], f"register_{hook_kind}")(lambda *arguments: calls.append(arguments)):
        torch.testing.assert_close(model(x), expected)
        assert len(calls) == 4 and model.backend == "torch"
    assert model.backend == "torch"
    model(x)
    assert model.backend == default_backend


@pytest.mark.parametrize("method", ["forward", "step", "to"])
def test_backend_and_reason_describe_latest_call(method):
    model, x, _ = build_model_and_inputs("auto")
    assert (model.backend, model.backend_reason) == ("event", "the backbone spikes")
    model(torch.nn.Conv2d(2, 2, 1)(x.flatten(0, 1)).view_as(x))
    assert (model.backend, model.backend_reason) == ("torch", "the input needs a gradient")
    getattr(model, method)("cpu" if method == "to" else x)
    assert (model.backend, model.backend_reason) == ("event", "the backbone spikes")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_explicit_kernel_backend_rejects_hooks_and_tracing(tmp_path):
    model, x, _ = build_model_and_inputs("event")
    with pytest.raises(hybridc.HybridcError, match="tracing"):
        make_fx(model)(x)
    with pytest.raises(hybridc.HybridcError, match="tracing"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False)
    model.backbone.layers["a"].register_forward_hook(print)
    with pytest.raises(hybridc.HybridcError, match="layer 'a' has a hook"):
        model(x)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("training", [False, True])
def test_traced_model_matches_model_on_new_input(backend, training):
    model, x, other_input = build_model_and_inputs(backend)
    model.train(training)
    torch.testing.assert_close(make_fx(model)(x)(other_input), model(other_input))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["event", "torch"])
def test_torch_compile_compiles_head_and_preserves_gradients(backend):
    model, x, _ = build_model_and_inputs(backend)
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled_model, weight = torch.compile(model.train(), backend=record_graph), model.backbone.layers["a"].weight
    expected, actual = (torch.autograd.grad(module(x).square().sum(), weight) for module in (model, compiled_model))
    torch.testing.assert_close(expected, actual)
    assert expected[0].any() and any("linear" in code for code in graphs)
