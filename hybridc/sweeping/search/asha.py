"""Asynchronous successive halving (ASHA) with multiple objectives.

Trials are ranked by Pareto dominance, because ranking by accuracy alone would stop the low-cost networks of the Pareto
front. The decision depends only on recorded learning curves, so resuming a sweep does not change it.
"""

import math
from collections.abc import Sequence

from hybridc.spec.task import Task
from hybridc.sweeping.config.schema import Asha, SweepSpec
from hybridc.sweeping.results.pareto import Metrics, compute_costs, find_violations, is_dominated_by
from hybridc.sweeping.results.trials import Trial


def select_best_epoch(curve: Sequence[Metrics], task: Task) -> Metrics:
    """Return the metrics of the epoch with the best score. The lower loss breaks ties.

    Args:
        curve: The validation metrics after each epoch.
        task: Defines the score and its direction.
    """
    score_name = f"mean_{task.metric}" if f"mean_{task.metric}" in curve[0] else task.metric
    return max(curve, key=lambda metrics: (task.sign * metrics[score_name], -metrics["loss"]))


def should_stop(trial: Trial, trials: Sequence[Trial], config: SweepSpec, task: Task) -> bool:
    """Return whether a trial is at a rung and outside the fraction of trials that continues.

    Args:
        trial: A running trial. Only the curve of its first seed is used.
        trials: All first-stage trials, including `trial`.
        config: Provides the objectives, the constraints and the ASHA settings.
        task: Defines the score by which a trial's best epoch is selected.
    """
    asha, epoch = config.search.asha, len(trial.curves[0])
    if asha is None or not _is_rung(epoch, asha):
        return False

    def compute_rung_costs(peer: Trial) -> tuple[float, ...]:
        metrics = {**peer.metrics, **select_best_epoch(peer.curves[0][:epoch], task)}
        return *compute_costs(metrics, config.objectives), sum(find_violations(metrics, config.constraints).values())

    def count_dominating_peers(costs: tuple[float, ...]) -> int:
        return sum(is_dominated_by(costs, other_costs) for other_costs in peer_costs)

    peer_costs = [compute_rung_costs(peer) for peer in trials if peer.curves and len(peer.curves[0]) >= epoch]
    rank = count_dominating_peers(compute_rung_costs(trial))
    better_peer_count = sum(count_dominating_peers(costs) < rank for costs in peer_costs)
    return better_peer_count >= math.ceil(len(peer_costs) / asha.reduction)


def _is_rung(epoch: int, asha: Asha) -> bool:
    rung = asha.grace_epochs
    while rung < epoch:
        rung *= asha.reduction
    return rung == epoch
