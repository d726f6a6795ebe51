"""The base class of the `task` section. Each kind of task is a subclass that refers to the task's components."""

from typing import Any, ClassVar, Literal, Protocol

from pydantic import ValidatorFunctionWrapHandler, model_validator

from hybridc import plugins
from hybridc.spec.data import DataSpec
from hybridc.spec.fields import CompactSection
from hybridc.spec.parsing.document import Document, find_key, normalize_key
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping, YamlValue
from hybridc.spec.train import TrainSpec

DEFAULT_KIND = "classify"
ComponentName = Literal["output", "labels", "objective", "views"]
type ComponentClass = Any
"""A subclass of `Output`, `Labeller`, `Objective` or `Views`, whose packages this one must not import."""


class TaskContext(Protocol):
    """The sections of a `Spec` that a task is checked against."""

    @property
    def data(self) -> DataSpec: ...

    @property
    def train(self) -> TrainSpec: ...


class Task(CompactSection):
    """The base class of tasks. A subclass adds its fields, and is registered in `plugins.TASKS` under its kind."""

    kind: str = DEFAULT_KIND
    """The kind of task: classify, detect, regress, or the name of a plug-in."""

    display_name: ClassVar[str] = "this task"
    """The noun phrase for a network with this task in error messages."""
    scores: ClassVar[dict[str, Literal["max", "min"]]]
    """The evaluation metrics with their optimization directions. The first one selects the checkpoint."""
    datasets: ClassVar[tuple[str, ...]] = ()
    """The built-in datasets that provide labels for this task."""
    inference_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of this section that `run --set` may override."""
    evaluation_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of this section that `eval --set` may override."""
    label_applies_to_all_outputs: ClassVar[bool] = False
    """Whether a sample's label is the target of every output interval, or only of the last one."""
    supports_soft_labels: ClassVar[bool] = False
    """Whether the outputs are class logits, as CutMix, class weights and distillation require."""

    # Each component is a class or a "module:Class" string. A string avoids importing PyTorch to validate a spec.
    output: ClassVar[ComponentClass] = "hybridc.tasks.output:LinearOutput"
    labels: ClassVar[ComponentClass] = "hybridc.tasks.labels:SequenceLabeller"
    objective: ClassVar[ComponentClass]
    views: ClassVar[ComponentClass] = "hybridc.tasks.views:Views"

    def load_component(self, name: ComponentName) -> ComponentClass:
        """Return the class of a component, importing it if necessary.

        Args:
            name: The class attribute that refers to the component.
        """
        return plugins.resolve_reference(getattr(type(self), name))

    @property
    def output_size(self) -> int:
        """The number of output features of the default output layer."""
        raise NotImplementedError(f"{type(self).__name__} must define `output_size` or a custom `output`")

    def check(self, spec: TaskContext, document: Document) -> None:
        """Report the fields of other sections that are incompatible with this task.

        Args:
            spec: The spec that contains this section.
            document: The source of the spec, which receives the diagnostics.
        """
        dataset = spec.data.dataset
        if spec.train.output_weights != "last" and not self.label_applies_to_all_outputs:
            cause = f"the labels of {self.display_name} apply to its last output only"
            document.report_error(("train", "output_weights"), cause, "Remove it.")
        for name in ("mix", "class_weights", "teacher"):
            if getattr(spec.train, name) and not self.supports_soft_labels:
                document.report_error(("train", name), f"does not apply to {self.display_name}", "Remove it.")
        if dataset == "folder" or dataset in self.datasets:
            return
        for kind in plugins.TASKS:
            if dataset in plugins.TASKS[kind].datasets:
                remedy = f"Set task.kind to {kind}, or choose from: {', '.join(['folder', *self.datasets])}."
                document.report_error(("data", "dataset"), f"{dataset} has no labels for {self.display_name}", remedy)
                return

    @property
    def metric(self) -> str:
        """The name of the score that selects the checkpoint."""
        return next(iter(self.scores))

    @property
    def sign(self) -> int:
        """1 if `metric` is maximized, and -1 if it is minimized."""
        return 1 if self.scores[self.metric] == "max" else -1

    @classmethod
    def get_variants(cls) -> list[type["Task"]]:
        """Return the concrete classes that a field of this type accepts."""
        return [plugins.TASKS[kind] for kind in plugins.TASKS] if cls is Task else [cls]

    @model_validator(mode="wrap")
    @classmethod
    def _dispatch_on_kind(cls, raw_fields: YamlValue, handler: ValidatorFunctionWrapHandler) -> "Task":
        """Validate `raw_fields` with the subclass that is registered under their `kind`."""
        if cls is not Task or not isinstance(raw_fields, dict):
            return handler(raw_fields)
        kind = _get_kind(raw_fields)
        fields = {key: value for key, value in raw_fields.items() if key != find_key(raw_fields, "kind")}
        if kind not in plugins.TASKS:
            diagnostic = plugins.TASKS.make_unknown_name_diagnostic(kind)
            raise ValueError(f"{diagnostic.cause}\n{diagnostic.remedy}")
        task_class = plugins.TASKS[kind]
        if unknown_keys := [key for key in fields if normalize_key(key) not in task_class.model_fields]:
            for other_kind in plugins.TASKS:
                other_fields = plugins.TASKS[other_kind].model_fields
                if misplaced_keys := [key for key in unknown_keys if normalize_key(key) in other_fields]:
                    cause = f"{task_class.display_name} has no {', '.join(misplaced_keys)}"
                    raise ValueError(f"{cause}\nSet `kind: {other_kind}`, or remove these fields.")
        return task_class.model_validate(fields | {"kind": kind})


def _get_kind(raw_fields: YamlMapping) -> str:
    """Return the kind of a task section. Only the names of built-in tasks are case-insensitive."""
    kind = str(raw_fields.get(find_key(raw_fields, "kind"), DEFAULT_KIND))
    return normalize_key(kind) if normalize_key(kind) in plugins.TASKS.built_in else kind


def check_timed_labels(task: Task, data: DataSpec, document: Document) -> None:
    """Report the fields that would move the end of a time window away from its label's timestamp.

    Args:
        task: A task whose windows end at the timestamps of their labels.
        data: The section to check.
        document: The source of the spec, which receives the diagnostics.
    """
    augmentations = ("time_shift_ms", "speed", "random_window", "join")
    field_paths: list[FieldPath] = [("data", "augment", name) for name in augmentations if getattr(data.augment, name)]
    if data.start_ms:
        field_paths.append(("data", "start_ms"))
    for field_path in field_paths:
        cause = f"the windows of {task.display_name} end at the times of their labels"
        document.report_error(field_path, cause, "Remove it.")
