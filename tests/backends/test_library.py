"""Tests for exporting a backbone as an object file with a C header."""

import subprocess
from functools import partial

import pytest

import hybridc
from hybridc.backends.event.kernels.backward import build_backward
from hybridc.backends.event.kernels.forward import build_forward
from hybridc.backends.event.kernels.pipeline import build_pipeline
from hybridc.backends.event.llvm.jit import compile_object_file
from hybridc.backends.event.plan.layout import Layout
from hybridc.backends.library import CPU_TARGETS, build_library_files
from hybridc.errors import HybridcError
from hybridc.graph import build_graph, load_spec
from support.engine_checks import build_converted_pair
from support.linked_library import assert_library_matches_model, build_calibrated_model, require_toolchain
from support.random_graphs import make_random_spec, randomize_neurons
from support.small_specs import make_spec

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("cpu", "seed"),
    [pytest.param("native", 7, marks=FULL), ("x86-64", 2), pytest.param("aarch64", 3, marks=FULL), ("aarch64", 4)],
)
def test_library_spikes_match_model(cpu, seed, tmp_path):
    assert_library_matches_model(*build_calibrated_model(make_random_spec(seed), seed), tmp_path, cpu)


@pytest.mark.parametrize(("cpu", "seed"), [pytest.param("native", 5, marks=FULL), ("aarch64", 6)])
def test_library_supports_random_neuron_models(cpu, seed, tmp_path):
    assert_library_matches_model(
        *build_calibrated_model(randomize_neurons(make_random_spec(seed), seed), seed), tmp_path, cpu, tolerance=1e-5
    )


@pytest.mark.parametrize("cpu", [pytest.param("native", marks=FULL), "aarch64"])
def test_library_supports_tile_skipping(cpu, tmp_path):
    layers = {"large": {"channels": 8}, "small": {"channels": 3, "stride": 4}}
    model, x = build_calibrated_model(make_spec(layers, (100, 90), 12, head={"stacks": []}), density=0.002)
    assert model.backbone.backends.select_backend()[0].program.layout.maps["large"].skips_tiles
    assert_library_matches_model(model, x, tmp_path, cpu)


def test_library_supports_biases_norms_and_multiple_outputs(tmp_path):
    layers = {"a": {"channels": 3, "bias": True, "dilation": 2}, "b": {"channels": 5, "stride": 2, "norm": True}}
    head_layers = {"merge": {"op": "linear", "channels": 4, "from": ["backbone.a", "backbone.b"]}}
    spec = make_spec(layers, (7, 6), 12, head={"stacks": [{"layers": head_layers}]})
    assert_library_matches_model(*build_calibrated_model(spec), tmp_path)


def test_library_supports_converted_network(tmp_path):
    model, _, x = build_converted_pair(0, "event")
    assert_library_matches_model(model, x, tmp_path)


@pytest.mark.parametrize("cpu", ["x86-64", "aarch64"])
def test_library_imports_and_exports_only_expected_symbols(cpu, tmp_path):
    require_toolchain(cpu)
    model = hybridc.compile(make_spec({"a": {"channels": 3, "neuron": {"model": "resonate"}}}, 6, 8))
    (tmp_path / "backbone.o").write_bytes(build_library_files(model.graph, model.backbone.layers, cpu)["backbone.o"])
    nm_output = subprocess.run(["nm", tmp_path / "backbone.o"], capture_output=True, text=True, check=True).stdout
    symbol_types = {name: kind for *_, kind, name in map(str.split, nm_output.splitlines())}
    assert {name for name, kind in symbol_types.items() if kind == "U"} <= {"memcpy", "memset"}
    exported_names = {
        name.removeprefix("backbone_") for name, kind in symbol_types.items() if kind.isupper() and kind != "U"
    }
    assert exported_names == {"create", "reset", "push", "advance", "spikes", "counts"}
    assert not set(symbol_types.values()) & set("bBdD"), "writable data symbols would be shared between states"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "magic"), [pytest.param("aarch64", b"\x7fELF", marks=FULL), ("apple-m1", b"\xcf\xfa\xed\xfe")]
)
def test_all_kernels_compile_for_arm(cpu, magic):
    target = CPU_TARGETS[cpu]
    backbone = build_graph(load_spec(randomize_neurons(make_random_spec(3), 3))).backbone
    layout = Layout(backbone, target)
    for build_module in (
        lambda module: build_pipeline(module, layout, build_forward(module, layout, recording=False)),
        partial(build_forward, layout=layout, recording=True),
        partial(build_backward, layout=layout),
    ):
        assert compile_object_file(target, build_module).startswith(magic)


def test_unsupported_backbone_is_rejected():
    model = hybridc.compile(make_spec({"a": {"channels": 2}}, 6, 8, neuron={"model": "relu"}))
    with pytest.raises(HybridcError, match=r"does not spike.*--to onnx"):
        build_library_files(model.graph, model.backbone.layers)
