"""The output layer of a classifier."""

from hybridc.tasks.output import LinearOutput


class Classifier(LinearOutput):
    """A linear layer that outputs one logit per class."""

    name = "logits"
