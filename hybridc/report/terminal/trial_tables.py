"""Terminal tables of a sweep's trials, laid out so that no word is split at a width of 80 columns."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from hybridc.display.numbers import format_metric
from hybridc.sweeping.results.trials import Trial

VALUES_HEADING = "sampled values"


def format_sampled_values(trial: Trial) -> str:
    """Format the values of `trial` as `key=value` pairs, keyed by the last one or two parts of each path."""
    suffix_counts = Counter(path.rpartition(".")[2] for path in trial.values)
    assignments = []
    for path, value in trial.values.items():
        key = path.rpartition(".")[2]
        if suffix_counts[key] > 1 or path.startswith("backbone.edges."):
            key = ".".join(path.split(".")[-2:])
        assignments.append(f"{key}={format_metric('', value)}")
    return " ".join(assignments)


def build_table(headings: Sequence[str], text_heading: str | None = None) -> Table:
    """Return an empty table.

    Args:
        headings: The headings of the leading columns.
        text_heading: The heading of an optional last column, which takes the remaining width.
    """
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(
            heading, justify="left" if heading == "state" else "right", no_wrap=bool(text_heading), overflow="fold"
        )
    if text_heading:
        table.add_column(text_heading, overflow="fold")
    return table


def build_values_table(trials: Sequence[Trial]) -> Table:
    """Return a table of the sampled values of `trials`."""
    table = build_table(["trial"], VALUES_HEADING)
    for trial in trials:
        table.add_row(str(trial.number), Text(format_sampled_values(trial)))
    return table


@dataclass(frozen=True)
class TruncatedLine:
    """A table cell that truncates `text` to one line, at a word boundary."""

    text: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self.text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = textwrap.shorten(
            self.text, options.max_width, placeholder=" …", break_long_words=False, break_on_hyphens=False
        )
        yield Text(line, no_wrap=True)
