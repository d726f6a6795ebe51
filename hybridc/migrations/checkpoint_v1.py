"""Checkpoints from version 1 to 2, which adopted `torch.optim` and added weight averaging and `train.keep`."""

from hybridc.migrations.records import Record


def migrate_checkpoint(state: Record, optimizer_name: str) -> Record:
    """Return the trainer state in version 2.

    Args:
        state: The content of the checkpoint.
        optimizer_name: The run's `train.optimizer`.
    """
    if "last" in state:
        return state
    # Version 1 always selects the best epoch. Unless that is the last one, only weights.pt has its weights.
    epoch, metrics = state["best"]
    best_snapshot = epoch, metrics, state["model"] if epoch == len(state["history"]) else None
    optimizer = {name: _migrate_moments(moments, optimizer_name) for name, moments in state["optimizer"].items()}
    return state | {"optimizer": optimizer, "average": {}, "best": best_snapshot, "last": best_snapshot}


def _migrate_moments(moments: Record, optimizer_name: str) -> Record:
    """Map one parameter's `mean`, `square` and `step` to the keys of `torch.optim`."""
    if not moments:
        return moments
    if optimizer_name == "sgd":
        return {"momentum_buffer": moments["mean"]}
    return {"step": moments["step"], "exp_avg": moments["mean"], "exp_avg_sq": moments["square"]}
