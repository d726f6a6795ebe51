"""Terminal progress bars with an estimate of the remaining time."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SPEED_WINDOW_SECONDS = 600  # long enough to average over training and validation


class ProgressDisplay:
    """A context manager that shows a progress bar for the most recently reported activity.

    Args:
        console: The output console. The bar is disabled if it is not a terminal.
    """

    def __init__(self, console: Console) -> None:
        self.console = console
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=SPEED_WINDOW_SECONDS,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._activity_task = self.bars.add_task("", visible=False)
        self._activity = ""

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def update_progress(self, activity: str, completed_count: int, total_count: int) -> None:
        """Update the bar. Pass this method as a `progress` callback.

        Args:
            activity: The bar's label. A new label restarts the bar.
            completed_count: The number of completed work items.
            total_count: The total number of work items; 0 if unknown.
        """
        if activity != self._activity:
            self._activity = activity
            self.bars.remove_task(self._activity_task)
            self._activity_task = self.bars.add_task(activity)
        self.bars.update(self._activity_task, completed=completed_count, total=total_count or None)
