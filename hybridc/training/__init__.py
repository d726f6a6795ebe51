"""Training, evaluation and conversion of networks."""

from hybridc.training.conversion import convert
from hybridc.training.evaluation.run import evaluate
from hybridc.training.run import train
from hybridc.training.seeds import train_seeds
from hybridc.training.trainer import DivergenceError, NoSpikesError, Trainer

__all__ = ["DivergenceError", "NoSpikesError", "Trainer", "convert", "evaluate", "train", "train_seeds"]
