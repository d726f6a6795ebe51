"""Registries of tasks, datasets, heads, losses, metrics and callbacks.

A spec can only name what is registered here. Code is loaded by `--plugin`, by an installed entry point or by the
caller's own import, and never by a spec.
"""

import difflib
import hashlib
import inspect
import pickle
import pkgutil
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridc.errors import Diagnostic, HybridcError, InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "hybridc.plugins"

_loaded_sources: dict[Path, bytes] = {}  # The source code of each loaded plug-in file.


def resolve_reference(target: Any) -> Any:
    """Import the object that `target` names if it is a "module:attribute" string; otherwise return `target`."""
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


class Registry:
    """The plug-ins of one kind, by name.

    Args:
        kind: The kind's name, for error messages.
        built_in: "module:attribute" references by name, which are imported on first use.
    """

    def __init__(self, kind: str, **built_in: str) -> None:
        self.kind, self.built_in = kind, built_in
        self.registered: dict[str, Any] = {}

    def register(self, target: Any = None, *, name: str | None = None) -> Any:
        """Register a function or class. Use as `@register` or `@register("name")`.

        Args:
            target: The function or class, or the name to register the decorated object under.
            name: The name; by default, that of `target`.
        """
        if target is None or isinstance(target, str):
            return lambda plugin: self.register(plugin, name=target or name)
        name = name or target.__name__
        if name in self.built_in:
            raise HybridcError(f"{name!r} is a built-in {self.kind}\n  Register the plug-in under another name.")
        # The same module may define it again, as when a notebook's cell runs twice.
        if name in self.registered and _get_module_name(self.registered[name]) != _get_module_name(target):
            raise HybridcError(f"two plug-ins define the {self.kind} {name!r}\n  Rename one of them.")
        self.registered[name] = target
        return target

    def __iter__(self) -> Iterator[str]:
        load_entry_points()
        return iter([*self.built_in, *self.registered])

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in list(self)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise InputError(self.make_unknown_name_diagnostic(name))
        return resolve_reference(self.built_in.get(name) or self.registered[name])

    def make_unknown_name_diagnostic(self, name: str) -> Diagnostic:
        """Build the diagnostic for the unregistered plug-in `name`, with the closest match or all valid names."""
        if matches := difflib.get_close_matches(name[:100], valid_names := list(self), n=1, cutoff=0.7):
            suggestion = f"Did you mean {matches[0]!r}? "
        else:
            suggestion = f"Choose from: {', '.join(valid_names)}. " if valid_names else ""
        remedy = "If it is a plug-in, load it: hybridc --plugin FILE.py COMMAND ..., or import it in Python."
        return Diagnostic(f"unknown {self.kind} {name[:100]!r}", suggestion + remedy)

    def bind(self, name: str, argument_count: int, options: Mapping[str, Any]) -> Callable[..., Any]:
        """Return a plug-in with its options bound, after validating them against its signature.

        Args:
            name: The plug-in's name.
            argument_count: The number of positional arguments that it is called with.
            options: Keyword arguments from the spec.
        """
        function = self[name]
        signature = inspect.signature(function)
        try:
            signature.bind(*[None] * argument_count, **options)
        except TypeError as error:
            option_names = ", ".join(list(signature.parameters)[argument_count:])
            remedy = f"Its options are: {option_names}." if option_names else "It takes no options."
            raise InputError(Diagnostic(f"the {self.kind} {name!r} cannot be called: {error}", remedy)) from None
        return lambda *arguments: function(*arguments, **options)


TASKS = Registry(
    "task",
    classify="hybridc.tasks.classify:Classify",
    detect="hybridc.tasks.detect:Detect",
    regress="hybridc.tasks.regress:Regress",
)
DATASETS = Registry(
    "dataset",
    nmnist="hybridc.data.datasets.loaders:load_nmnist",
    ncars="hybridc.data.datasets.loaders:load_ncars",
    dvsgesture="hybridc.data.datasets.loaders:load_gesture",
    shapes="hybridc.data.datasets.loaders:load_shapes",
    rectangles="hybridc.data.datasets.loaders:load_rectangles",
    wall="hybridc.tasks.detect.labels:load_wall",
    composed="hybridc.tasks.detect.datasets.composed:ComposedCatalog",
)
HEADS = Registry("head")
LOSSES = Registry("loss")
METRICS = Registry("metric")
CALLBACKS = Registry(
    "callback",
    tensorboard="hybridc.training.loggers:TensorBoard",
    mlflow="hybridc.training.loggers:MLflow",
    wandb="hybridc.training.loggers:WeightsAndBiases",
)
REGISTRIES = {registry.kind: registry for registry in (TASKS, DATASETS, HEADS, LOSSES, METRICS, CALLBACKS)}

task, dataset, head, loss, metric, callback = (registry.register for registry in REGISTRIES.values())


def load_entry_points() -> None:
    """Import the modules that installed packages list under `hybridc.plugins`."""
    while _get_pending_entry_points():
        entry_point = _get_pending_entry_points().pop(0)  # Pop first: loading may recurse into this function.
        try:
            entry_point.load()
        except Exception as error:
            description = f"{entry_point.name!r} ({entry_point.value})"
            cause = f"the installed plug-in {description} failed to load: {_format_exception(error)}"
            raise InputError(Diagnostic(cause, "Fix or uninstall its package.")) from error


@cache
def _get_pending_entry_points() -> "list[EntryPoint]":
    from importlib.metadata import entry_points

    return list(entry_points(group=ENTRY_POINT_GROUP))


def load_plugin_file(file: str | PathLike[str]) -> None:
    """Execute a Python file, unless the same source is loaded already.

    Args:
        file: The plug-in file. Like a script, it can import the modules in its directory.
    """
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
        raise InputError(Diagnostic(cause, "Pass a Python file to --plugin.", file)) from None
    _execute_source(path, source)


def _execute_source(path: Path, source: bytes) -> None:
    if _loaded_sources.get(path) == source:
        return
    module = types.ModuleType(_make_module_name(path))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _extend_sys_path([str(path.parent)])
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = line_numbers[-1] if line_numbers else getattr(error, "lineno", None)
        cause = f"the plug-in failed to load: {_format_exception(error)}"
        raise InputError(Diagnostic(cause, "Run the file with Python for the full traceback.", path, line)) from error
    _loaded_sources[path] = source


def _make_module_name(path: Path) -> str:
    return f"hybridc_plugin_{hashlib.sha256(str(path).encode()).hexdigest()[:12]}"


def _get_module_name(target: object) -> str | None:
    return getattr(target, "__module__", None)


def _extend_sys_path(directories: list[str]) -> None:
    sys.path += [directory for directory in directories if directory not in sys.path]


def _format_exception(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


@dataclass(frozen=True)
class PluginBundle:
    """A snapshot of this process's plug-ins, for a worker in another process or on another machine."""

    path: list[str]
    files: dict[Path, bytes]
    pickled_registries: bytes
    """The plug-ins that imported code registered. Unpickling them requires `path` in `sys.path`."""

    @classmethod
    def capture(cls, dumps: Callable[[object], bytes]) -> "PluginBundle":
        """Capture the loaded plug-ins, with `dumps` as the pickling function."""
        file_modules = set(map(_make_module_name, _loaded_sources))
        registries = {
            kind: {
                name: target
                for name, target in registry.registered.items()
                if _get_module_name(target) not in file_modules
            }
            for kind, registry in REGISTRIES.items()
        }
        path = [str(Path(directory).absolute()) for directory in sys.path] if any(registries.values()) else []
        return cls(path, dict(_loaded_sources), dumps(registries))

    def restore(self) -> None:
        """Load the captured plug-ins into this process."""
        _extend_sys_path(self.path)
        for path, source in self.files.items():
            _execute_source(path, source)
        for kind, plugins in pickle.loads(self.pickled_registries).items():
            REGISTRIES[kind].registered |= plugins
