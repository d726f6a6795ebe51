"""Checks the plug-in references of a spec against the registries."""

from collections.abc import Iterator
from typing import NamedTuple

from hybridc.errors import InputError
from hybridc.plugins import CALLBACKS, DATASETS, HEADS, LOSSES, METRICS, Registry
from hybridc.spec.data import DataSpec
from hybridc.spec.layers import HeadSpec
from hybridc.spec.parsing.document import Document
from hybridc.spec.parsing.yaml_text import FieldPath, YamlMapping
from hybridc.spec.train import TrainSpec


class _PluginReference(NamedTuple):
    registry: Registry
    field_path: FieldPath
    argument_count: int  # The number of positional arguments that precede the options.
    name: str
    options: YamlMapping


def check_plugins(train_config: TrainSpec, head: HeadSpec, data: DataSpec, document: Document) -> None:
    """Report plug-ins that are not registered or do not accept their options.

    Only references that come from a file or an override are checked.

    Args:
        train_config: The section that refers to the loss, metrics and callbacks.
        head: The section that refers to the head module.
        data: The section that refers to the dataset.
        document: The source of the spec, which receives the diagnostics.
    """
    for registry, field_path, argument_count, name, options in _iterate_references(train_config, head, data):
        is_overridden = any(path[:2] == field_path[:2] for path in document.overridden_paths)
        if (document.file or is_overridden) and name not in registry.built_in:
            try:
                registry.bind(name, argument_count, options)
            except InputError as error:
                document.report_error(field_path, error.diagnostics[0].cause, error.diagnostics[0].remedy)


def _iterate_references(train_config: TrainSpec, head: HeadSpec, data: DataSpec) -> Iterator[_PluginReference]:
    if loss := train_config.loss:
        yield _PluginReference(LOSSES, ("train", "loss"), 2, loss.kind, loss.options)
    if module := head.module:
        yield _PluginReference(HEADS, ("head", "module"), 2, module.kind, module.options)
    for index, metric in enumerate(train_config.metrics):
        yield _PluginReference(METRICS, ("train", "metrics", index), 2, metric.kind, metric.options)
    for index, callback in enumerate(train_config.callbacks):
        yield _PluginReference(CALLBACKS, ("train", "callbacks", index), 0, callback.kind, callback.options)
    if data.dataset != "folder":
        yield _PluginReference(DATASETS, ("data", "dataset"), 1, data.dataset, data.options)
