"""Measures one benchmark case with each setup."""

import networkx as nx
import numpy as np
import psutil
import torch

import hybridc
from benchmarks.peers import SETUPS, Peer
from benchmarks.timing import (
    PeakMemory,
    build_inference_step,
    build_training_step,
    measure_best_seconds,
    run_in_subprocess,
)
from hybridc.emit import load_module

MICRO_BATCH_SIZE = 8  # the activations of a micro-batch of this size fit in the CPU cache
MULTI_STEP_BYTES = 40  # approximate memory per neuron, sample and step


def rebuild_model(case, weights):
    model = hybridc.compile(case.build_spec())
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return model


def export_weights(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def build_backbone(model, setup, micro_batch_size):
    if setup in ("events", "dense"):
        return model.backbone
    if setup != "emitted":
        return Peer(model, setup, micro_batch_size)
    emitted_model = load_module(model.graph).Model()
    emitted_model.load_state_dict(model.state_dict())
    model.backbone = emitted_model.backbone
    return lambda x: torch.cat([emitted_model.backbone(micro_batch) for micro_batch in x.split(micro_batch_size)])


def build_streaming_step(model, backbone, x):
    """Return a function that streams `x` one step per call and computes the prediction."""
    chunks = x.split(1, 1) if isinstance(x, torch.Tensor) else [x.window(t, t + 1) for t in range(x.shape[1])]

    def stream_model():
        state = None
        for chunk in chunks:
            _, state = model.step(chunk, state)

    @torch.inference_mode()
    def stream_peer():
        state, counts = backbone.create_initial_state(1), 0
        for chunk in chunks:
            spikes, state = backbone.step(chunk[:, 0], state)
            counts = counts + spikes
        model.head(counts[:, None])

    return stream_peer if isinstance(backbone, Peer) else stream_model


def measure_setup(case, weights, events, setup, micro_batch_size):
    """Return the timings and memory of one setup, and its spike counts for the first sample."""
    model = rebuild_model(case, weights)
    x = events if setup == "events" else events.to_dense()
    backbone = build_backbone(model, setup, micro_batch_size)
    step = build_training_step(model, backbone, x)
    memory = PeakMemory()
    result = {
        "setup": setup,
        "piece": micro_batch_size,
        "train": measure_best_seconds(step),
        "memory": memory.get_increase_mb(),
    }
    result["infer"] = measure_best_seconds(build_inference_step(model, backbone, x))
    if case.stream and setup not in ("sj-multi", "emitted"):
        result["stream"] = measure_best_seconds(build_streaming_step(model, backbone, x))
    model.load_state_dict(rebuild_model(case, weights).state_dict())  # restores the norm statistics
    with torch.inference_mode():
        return result, backbone(x.select([0]) if setup == "events" else x[:micro_batch_size])[0].numpy()


def run_case(case, data_directory, peers=SETUPS):
    """Return the firing rate, and each setup's seconds per batch and training memory in MB."""
    model, events = case.build_model_and_input(data_directory)
    with torch.no_grad():
        rollout = model.eval().backbone.rollout(events)
    neuron_update_count = case.batch * case.steps * sum(layer.shape.size for layer in model.graph.backbone.layers)
    configurations = [("events", case.batch), ("dense", case.batch)]
    for setup in [*SETUPS, "emitted"] if case.headline else SETUPS:
        if setup == "sj-multi" and MULTI_STEP_BYTES * neuron_update_count > 0.8 * psutil.virtual_memory().available:
            continue
        is_recurrent = not nx.is_directed_acyclic_graph(model.graph.backbone.digraph)
        if (setup == "sj-multi" and is_recurrent) or (setup in SETUPS and setup not in peers):
            continue
        if setup == "sj-compiled" and any(layer.learns_delays for layer in model.graph.backbone.layers):
            continue  # it recompiles at each step until the delay buffer is full, and exceeds the recompile limit
        if setup == "snntorch" and model.graph.backbone.output.neuron.model != "lif":
            continue
        # In multi-step mode, a full batch is slower than micro-batches and may not fit in memory.
        micro_batch_sizes = {min(case.batch, MICRO_BATCH_SIZE)} if setup == "sj-multi" else {case.batch}
        if case.headline and setup == "sj-compiled":
            micro_batch_sizes.add(MICRO_BATCH_SIZE)
        configurations += [(setup, micro_batch_size) for micro_batch_size in micro_batch_sizes]
    results, expected = [], rollout.counts[0].numpy()
    for setup, micro_batch_size in configurations:
        result, counts = run_in_subprocess(measure_setup, case, export_weights(model), events, setup, micro_batch_size)
        # Rounding can flip a spike, which propagates. A different network would differ far more.
        result["differs"] = float(np.abs(counts - expected).sum() / expected.sum())
        if result["differs"] > 0.05:
            raise SystemExit(f"{setup} does not compute the same network: {result['differs']:.1%} of the counts differ")
        results.append(result)
    return {"rate": float(rollout.spikes.sum()) / neuron_update_count, "results": results}
