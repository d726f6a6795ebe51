"""Rendering of the Jinja templates in emit/templates."""

from functools import cache
from importlib import resources

import jinja2


def render_template(template_name: str, **context: object) -> str:
    """Return a rendered template, without leading or trailing whitespace.

    Args:
        template_name: Path relative to emit/templates.
        **context: The template's variables.
    """
    return _get_environment().get_template(template_name).render(**context).strip()


def read_module_body(package: str, filename: str) -> str:
    """Return the source that follows `import torch` in a module, for inclusion in model.py.

    Args:
        package: Dotted name of the package that contains the module.
        filename: Name of the module's file.
    """
    source = resources.files(package).joinpath(filename).read_text(encoding="utf-8")
    return source.partition("import torch\n")[2].strip()


@cache
def _get_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("hybridc.emit"),
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
