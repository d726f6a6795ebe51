"""Tests of the host memory estimate."""

import pytest
import torch

import hybridc
from hybridc.graph.analysis.memory import estimate_memory_bytes
from support.small_specs import make_random_frames, make_spec


@pytest.mark.parametrize("family", ["densenet", "vgg"])
@pytest.mark.parametrize("neuron", ["lif", "relu"])
def test_torch_backend_estimate_covers_saved_tensors(family, neuron):
    model = hybridc.compile(make_spec(family, size=16, steps=20, neuron={"model": neuron}), backend="torch")
    saved_bytes = {}

    def record_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        logits = model(make_random_frames(model.graph, batch=4))
    estimated_bytes = estimate_memory_bytes(model.graph, 4, backend="torch") - estimate_memory_bytes(
        model.graph, 4, on_cpu=False
    )
    assert logits.requires_grad and 1 < estimated_bytes / sum(saved_bytes.values()) < 3
