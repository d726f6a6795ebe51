"""Rendering of self-contained HTML pages, and validation of their output paths."""

from dataclasses import dataclass
from pathlib import Path

import jinja2

from hybridc.display.numbers import format_metric
from hybridc.errors import Diagnostic, InputError
from hybridc.runs.stored import write_text

HTML_SUFFIXES = (".html", ".htm", "")

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("hybridc.report.html"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Cell:
    """A cell of a sortable HTML table."""

    text: str
    number: float | None = None
    """The sort key of a numeric cell. Other cells are sorted by `text`."""
    link: str | None = None

    @classmethod
    def from_value(cls, value: object, metric: str = "") -> "Cell":
        """Return a cell that displays `value` in the format of `metric`, and that sorts numerically if possible."""
        number = value if isinstance(value, int | float) and not isinstance(value, bool) else None
        return cls(format_metric(metric, value), number)


def validate_output_path(path: Path) -> None:
    """Raise an InputError if `path` has a suffix other than `HTML_SUFFIXES`, or is a file other than a report."""
    if path.suffix.lower() not in HTML_SUFFIXES:
        cause = f"unsupported suffix {path.suffix}; a report is an HTML file"
        raise InputError(Diagnostic(cause, f"Use --out {path.with_suffix('.html')}.", path))
    if path.is_file():
        with path.open("rb") as file:
            if b'name="generator" content="hybridc"' not in file.read(500):
                cause = "the output file already exists and is not a report of hybridc"
                raise InputError(Diagnostic(cause, "Specify another path with --out.", path))


def write_page(path: Path, template_name: str, **context: object) -> None:
    """Render a template to a file.

    Args:
        path: The output file.
        template_name: The name of a file in templates/.
        **context: The template's variables.
    """
    write_text(path, _ENVIRONMENT.get_template(template_name).render(context))
