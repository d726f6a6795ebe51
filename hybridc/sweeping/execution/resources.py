"""Resource requests of trials, and the number of trials that a set of nodes can run concurrently."""

import math
import os
from collections.abc import Mapping, Sequence

from hybridc.errors import Diagnostic, InputError
from hybridc.graph import build_graph
from hybridc.graph.analysis.memory import GIB, estimate_memory_bytes
from hybridc.spec import Spec
from hybridc.sweeping.config.schema import Resources

WORKER_OVERHEAD_BYTES = 0.4 * GIB  # Python, Ray and torch
MEMORY_SAFETY_FACTOR = 1.5

type ResourceBundle = Mapping[str, float]
"""Amounts by Ray resource name, such as CPU, GPU and memory."""


def count_usable_cores() -> int:
    """Return the number of cores in the CPU affinity mask. Ray honors a container's CPU quota, but not this mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def estimate_worker_memory(spec: Spec) -> float:
    """Return a conservative estimate of the bytes that a worker needs to train `spec`.

    It is rounded up to a power of two, because Tune reuses a worker only for an identical resource request.
    """
    training_bytes = estimate_memory_bytes(build_graph(spec), spec.train.batch_size, on_cpu=spec.train.device == "cpu")
    total_bytes = WORKER_OVERHEAD_BYTES + MEMORY_SAFETY_FACTOR * training_bytes
    return max(GIB, 2 ** math.ceil(math.log2(total_bytes)))


def build_resource_request(spec: Spec, resources: Resources, nodes: Sequence[ResourceBundle]) -> dict[str, float]:
    """Return the Ray resources to request for one trial.

    A memory estimate that exceeds every node is capped, so that the trial has the largest node exclusively.

    Args:
        spec: The trial's spec.
        resources: The `resources` section of the sweep.
        nodes: The total resources of each live node.

    Raises:
        InputError: If no node satisfies `resources`.
    """
    gpus = float(spec.train.device.startswith("cuda")) if resources.gpus is None else resources.gpus
    memory_bytes = (resources.memory_gb or 0) * GIB
    amounts = {"CPU": resources.cpus, "GPU": gpus, "memory": memory_bytes}
    request = {name: amount for name, amount in amounts.items() if amount}
    eligible_nodes = [node for node in nodes if count_trial_slots(request, [node])]
    if not eligible_nodes:
        requirement = f"{resources.cpus} cores, {gpus:g} GPUs"
        requirement += f" and {resources.memory_gb:g} GB" if memory_bytes else ""
        cause = f"no node has the {requirement} that a trial requires"
        raise InputError(Diagnostic(cause, "Lower `resources` in the sweep."))
    max_node_bytes = max(node.get("memory", 0) for node in eligible_nodes)
    return request | {"memory": int(memory_bytes or min(estimate_worker_memory(spec), max_node_bytes))}


def count_trial_slots(request: ResourceBundle, nodes: Sequence[ResourceBundle]) -> int:
    """Return the number of trials that can run concurrently.

    Args:
        request: The resources of one trial.
        nodes: The total resources of each node.
    """
    return sum(min(int(node.get(name, 0) / amount) for name, amount in request.items()) for node in nodes)
