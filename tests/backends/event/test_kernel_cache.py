"""Tests for the on-disk cache of compiled kernels."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import hybridc
from hybridc import neurons
from hybridc.backends.event import program
from hybridc.backends.event.llvm import jit
from support.engine_checks import assert_matches_reference, build_model_pair, make_random_input

SPEC = {"input": {"size": 6, "steps": 12}, "backbone": {"layers": {"conv": {"channels": 4}}}, "task": {"classes": 2}}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDC_CACHE", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def compiled_targets(monkeypatch):
    """A list that receives the target of each compilation."""
    targets, compile_module = [], jit._compile_module

    def record_compilation(target, build_module):
        targets.append(target)
        return compile_module(target, build_module)

    monkeypatch.setattr(jit, "_compile_module", record_compilation)
    return targets


@torch.no_grad()
def count_spikes(overrides=None):
    torch.manual_seed(0)
    model = hybridc.compile(SPEC, overrides)
    return model.backbone(make_random_input(model, 0, density=0.3)).sum().item()


def test_only_new_architecture_triggers_compilation(cache_directory, compiled_targets):
    assert count_spikes() == count_spikes() > 0
    count_spikes({"neuron.tau_mem_ms": 5, "train.lr": 0.1, "outputs.count": 2})
    assert len(compiled_targets) == 1
    count_spikes({"backbone.layers.conv.delay": 2})
    assert len(compiled_targets) == 2


def flip_one_bit(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content[:500] + b"\xcc" * 99 + content[599:],
        flip_one_bit,
    ],
)
def test_corrupt_file_is_replaced(cache_directory, compiled_targets, corrupt_content):
    expected = count_spikes()
    (cache_file,) = cache_directory.iterdir()
    cache_file.write_bytes(corrupt_content(cache_file.read_bytes()))
    assert count_spikes() == count_spikes() == expected
    assert len(compiled_targets) == 2


def test_valid_file_of_different_architecture_is_replaced(cache_directory, compiled_targets):
    expected = count_spikes()
    (cache_file,) = cache_directory.iterdir()
    count_spikes({"backbone.layers.conv.delay": 2})
    (other_file,) = set(cache_directory.iterdir()) - {cache_file}
    cache_file.write_bytes(other_file.read_bytes())
    assert count_spikes() == expected
    assert len(compiled_targets) == 3


def test_unwritable_cache_is_ignored(cache_directory, compiled_targets):
    cache_directory.write_text("not a directory")
    assert count_spikes() == count_spikes() > 0
    assert len(compiled_targets) == 2


def test_different_cpu_triggers_compilation(cache_directory, compiled_targets, monkeypatch):
    expected, generic_target = count_spikes(), dataclasses.replace(jit.get_host_target(), cpu="generic", features="")
    monkeypatch.setattr(program, "get_host_target", lambda: generic_target)
    assert count_spikes() == expected
    assert compiled_targets[1] == generic_target


def test_unsupported_cpu_level_is_rejected(monkeypatch):
    monkeypatch.setenv("HYBRIDC_CPU", "pentium")
    with pytest.raises(hybridc.HybridcError, match="HYBRIDC_CPU=pentium"):
        count_spikes()


@pytest.mark.slow
def test_concurrent_processes_populate_cold_cache(cache_directory, compiled_targets):
    script = (
        "import torch, hybridc; torch.manual_seed(0); torch.set_grad_enabled(False)\n"
        f"print(hybridc.compile({SPEC}).backbone(torch.ones(1, 12, 2, 6, 6)).sum().item())"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    (result,) = {float(process.communicate()[0]) for process in processes}
    assert result > 0
    assert len(list(cache_directory.iterdir())) == 1
    count_spikes()
    assert not compiled_targets


def test_cache_size_is_bounded(cache_directory, monkeypatch):
    monkeypatch.setattr(jit, "MAX_CACHE_FILES", 10)
    for delay in range(12):
        count_spikes({"backbone.layers.conv.delay": delay})
    assert len(list(cache_directory.iterdir())) == 10


@pytest.mark.parametrize("power", [1, 2])
def test_redefined_custom_surrogate_matches_reference(power, monkeypatch):
    def compute_slope(math, excess, threshold, *, slope=3.0):
        return 1 / (1 + slope * (abs(excess) if power == 1 else excess * excess))

    monkeypatch.setitem(neurons.SURROGATES, "compute_slope", None)
    hybridc.surrogate(compute_slope)
    model, reference = build_model_pair(SPEC | {"neuron": {"surrogate": {"kind": "compute_slope", "slope": 2}}})
    _, gradients = assert_matches_reference(model, reference, make_random_input(model, 0))
    assert gradients["layers.conv.weight"].any()
