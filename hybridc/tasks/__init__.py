"""The built-in tasks, one per package, and the base classes through which all other code uses a task."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hybridc.model import Model
    from hybridc.tasks.objective import Objective


def build_objective(model: "Model") -> "Objective":
    """Instantiate the objective of a model's task.

    Args:
        model: The model to train or evaluate.
    """
    return model.spec.task.load_component("objective")(model)
