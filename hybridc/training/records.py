"""Types of the records that training and evaluation store."""

from typing import Any, TypedDict

from torch import Tensor

type Metrics = dict[str, Any]
"""A JSON object of results. Tasks and plug-ins add keys, so the set of keys is open."""

type HistoryRow = Metrics
"""One epoch's row of history.csv: `epoch`, `lr`, `seconds`, and the `train_*` and `validation_*` scalars."""

type OptimizerState = dict[str, dict[str, Tensor | float]]
"""The `torch.optim` state of each parameter, by parameter name."""


class Checkpoint(TypedDict):
    """The content of checkpoint.pt, without its `version`."""

    model: dict[str, Tensor]
    optimizer: OptimizerState
    average: dict[str, Tensor]  # empty unless train.averaging is set
    band: tuple[Tensor, Tensor] | None  # the rate band's initial rates and lower bounds, each of shape (layers,)
    prepared: Metrics  # `Trainer.setup_info`
    history: list[HistoryRow]
    best: tuple[int, Metrics, dict[str, Tensor] | None]  # the fields of an `EpochResult`
    last: tuple[int, Metrics, dict[str, Tensor] | None]


class SeedSummary(TypedDict):
    """The content of seeds.json, without its `version`."""

    split: str
    samples: int
    notes: list[str]
    runs: list[Metrics]  # `seed`, `folder`, `at_chance`, and each metric of `mean`
    mean: dict[str, float]
    standard_error: dict[str, float]
