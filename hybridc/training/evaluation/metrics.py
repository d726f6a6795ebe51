"""Computation of a model's scores, loss and operation counts in one pass over a split."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from hybridc.data import Split
from hybridc.data.events import Progress
from hybridc.errors import HybridcError
from hybridc.graph import count_operations
from hybridc.graph.analysis.op_counts import compute_head_cost
from hybridc.graph.ops import Cost
from hybridc.model import Model
from hybridc.plugins import METRICS
from hybridc.spec.plugin import PluginSpec
from hybridc.tasks import build_objective
from hybridc.training.evaluation.timeline import compute_timeline
from hybridc.training.records import Metrics

COST_METRICS = ("synops", "macs", "ops", "bandwidth_mev_s", "bandwidth_mb_s")


@torch.no_grad()
def compute_metrics(
    model: Model,
    split: Split,
    progress: Progress | None = None,
    progress_label: str = "validating",
    *,
    has_custom_head: bool = False,
    over_time: bool = False,
    indices: np.ndarray | None = None,
) -> Metrics:
    """Return the task's scores, the loss, the firing rates and the mean costs per sample, as JSON values.

    Args:
        model: The model to evaluate. It is left in eval mode.
        split: The samples to evaluate on.
        progress: Called after each batch.
        progress_label: The activity that is passed to `progress`.
        has_custom_head: Measure the head's cost by running it, even if `model.has_custom_head` is false.
        over_time: Also return the score and cost at each output, if the task's label applies to all outputs.
        indices: The (samples,) indices of a subset of `split`. Defaults to all samples.
    """
    indices = np.arange(len(split)) if indices is None else indices
    model.eval()
    objective, task, train_config = build_objective(model), model.spec.task, model.spec.train
    averages_outputs = train_config.output_weights != "last"
    over_time = over_time and task.label_applies_to_all_outputs
    predictions, targets, sample_scores, loss = [], [], [], 0.0
    maps: dict[str, np.ndarray] = {}
    for start in range(0, len(indices), train_config.batch_size):
        batch_indices = indices[start : start + train_config.batch_size]
        x, labels = split.build_labeled_batch(batch_indices)
        rollout = model.backbone.rollout(x, maps=True)
        outputs = model.head(rollout.counts)
        targets.append(torch.from_numpy(labels))
        batch_loss = float(objective.compute_criterion(outputs, targets[-1].to(outputs.device)))
        loss += batch_loss * len(batch_indices) / len(indices)
        predictions.append(objective.predictions(outputs).cpu())
        if over_time or averages_outputs:
            interval_outputs = model.each_output(rollout.counts) if len(model.graph.intervals) > 1 else outputs[:, None]
            sample_scores.append(objective.compute_sample_scores(interval_outputs.cpu(), targets[-1]).numpy())
        for name, totals in (rollout.maps or {}).items():
            maps[name] = maps.get(name, 0) + totals.astype(np.float64)
        if progress:
            progress(progress_label, start + len(batch_indices), len(indices))
    operations = count_operations(model.graph, maps, len(indices))
    costs = {name: float(getattr(operations, name)) for name in COST_METRICS}
    custom_head_cost = None
    if has_custom_head or model.has_custom_head:
        custom_head_cost = _measure_head_cost(model.head, rollout.counts[:1])
        graph_head_cost = compute_head_cost(model.graph.head)
        costs["macs"] += custom_head_cost.macs - graph_head_cost.macs
        costs["ops"] += custom_head_cost.ops - graph_head_cost.ops
    metrics = {
        "samples": len(indices),
        **objective.compute_split_metrics(split, indices, torch.cat(predictions), torch.cat(targets)),
        **({f"mean_{task.metric}": float(np.concatenate(sample_scores).mean())} if averages_outputs else {}),
        "loss": loss,
        **costs,
        "rates": {name: float(rate) for name, rate in operations.rates.items()},
    }
    if over_time:
        metrics |= compute_timeline(model, split, np.concatenate(sample_scores), costs["ops"], custom_head_cost)
    for name, metric in bind_metric_plugins(train_config.metrics).items():
        if name in metrics:
            raise HybridcError(f"{name!r} is a built-in metric\n  Register the plug-in under another name.")
        metrics[name] = float(metric(torch.cat(predictions), objective.get_plugin_targets(torch.cat(targets))))
    return metrics


def bind_metric_plugins(plugins: Iterable[PluginSpec]) -> dict[str, Callable[[Tensor, Tensor], Tensor | float]]:
    """Return each metric plug-in as a function of (predictions, targets), by name.

    Args:
        plugins: The value of `train.metrics`.
    """
    return {plugin.kind: METRICS.bind(plugin.kind, 2, plugin.options) for plugin in plugins}


def get_history_columns(metrics: Metrics) -> dict[str, float]:
    """Return the `validation_*` columns of a history row.

    Args:
        metrics: The validation metrics. Only those of type float become columns.
    """
    return {f"validation_{name}": value for name, value in metrics.items() if isinstance(value, float)}


def _measure_head_cost(head: nn.Module, counts: Tensor) -> Cost:
    """Count the matrix products and convolutions of `head` on `counts` of shape (1, intervals, ...)."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # FlopCounterMode does not count fused recurrent and attention kernels, so they are disabled.
    previous_flags = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False  # type: ignore[assignment]
    try:
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            head(counts.detach().clone())
    finally:
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = previous_flags
    return Cost(counter.get_total_flops() // 2, counter.get_total_flops())
