"""Dispatch of training hooks to the plug-ins of `train.callbacks`."""

from collections.abc import Iterable

from hybridc.plugins import CALLBACKS
from hybridc.spec.plugin import PluginSpec
from hybridc.training.records import HistoryRow


class CallbackList:
    """The callbacks of one training. Each may define on_start(trainer), on_epoch(trainer, row) and on_end(trainer).

    Args:
        plugins: The value of `train.callbacks`.
        trainer: The first argument of every hook. This class only forwards it.
    """

    def __init__(self, plugins: Iterable[PluginSpec], trainer: object) -> None:
        self._trainer = trainer
        self._pending_callbacks: list[object] = [CALLBACKS.bind(plugin.kind, 0, plugin.options)() for plugin in plugins]
        self._active_callbacks: list[object] = []

    def on_start(self) -> None:
        """Call `on_start` of each callback that has not started yet."""
        while self._pending_callbacks:
            self._call_hook(self._pending_callbacks[0], "on_start")
            self._active_callbacks.append(self._pending_callbacks.pop(0))

    def on_epoch(self, row: HistoryRow) -> None:
        """Call `on_epoch` of each started callback.

        Args:
            row: The epoch's history row. Each callback receives a copy.
        """
        for callback in self._active_callbacks:
            self._call_hook(callback, "on_epoch", dict(row))

    def on_end(self) -> None:
        """Call `on_end` of each started callback once, in reverse order."""
        while self._active_callbacks:
            self._call_hook(self._active_callbacks.pop(), "on_end")

    def _call_hook(self, callback: object, hook_name: str, *arguments: object) -> None:
        if hasattr(callback, hook_name):
            getattr(callback, hook_name)(self._trainer, *arguments)
