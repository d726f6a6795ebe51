"""Formatting of generated expressions, such that Black and Ruff leave them unchanged at any line length from 88."""

from collections.abc import Iterable
from dataclasses import dataclass

from hybridc.graph.ops import ModuleCall

LINE_LENGTH = 88
METHOD_INDENT = 8  # the indentation of a method's body


@dataclass(frozen=True)
class Brackets:
    """Comma-separated items between two delimiters. They are formatted on one line if they fit, else one per line."""

    opening: str
    items: tuple["Code", ...]
    closing: str


Code = str | Brackets


def quote_string(text: str) -> str:
    """Return an ASCII string literal of any `text`."""
    return '"' + text.encode("unicode_escape").decode("ascii").replace('"', r"\x22") + '"'


def add_prefix(prefix: str, code: Code) -> Code:
    """Return `code` with `prefix`, such as "x = ", at the start of its first line."""
    return prefix + code if isinstance(code, str) else Brackets(prefix + code.opening, code.items, code.closing)


def build_call(function: str, *arguments: Code, **keywords: Code) -> Code:
    """Return a call of `function` with positional `arguments` and `keywords`."""
    keyword_arguments = (add_prefix(f"{name}=", value) for name, value in keywords.items())
    return Brackets(f"{function}(", (*arguments, *keyword_arguments), ")")


def build_constructor_call(module_call: ModuleCall, class_name: str | None = None, **extra_keywords: Code) -> Code:
    """Return the expression that constructs a module, sets its norm's options and freezes its parameters.

    Args:
        module_call: Class and arguments of the module.
        class_name: Class to construct instead of `module_call.name`.
        **extra_keywords: Additional arguments of the constructor.
    """
    keywords = {name: repr(value) for name, value in module_call.keywords.items()}
    code = build_call(class_name or module_call.name, *map(repr, module_call.arguments), **keywords, **extra_keywords)
    if module_call.norm_options:
        norm_options = {name: repr(value) for name, value in module_call.norm_options.items()}
        code = build_call("configure_norm", code, **norm_options)
    if module_call.frozen:
        code = build_call("freeze_parameters", code, *map(quote_string, module_call.frozen))
    return code


def build_sum(terms: list[str]) -> Code:
    """Return the sum of one or more `terms`."""
    return build_call("sum", build_list(terms[1:]), start=terms[0]) if terms[1:] else terms[0]


def build_flatten(source: str) -> str:
    """Return the expression that reshapes `source` from (batch, C, H, W) to (batch, C * H * W, 1, 1)."""
    return f"{source}.flatten(1)[..., None, None]"


def build_list(items: Iterable[Code]) -> Code:
    """Return a list literal of `items`."""
    return Brackets("[", tuple(items), "]")


def build_dict(items: Iterable[tuple[str, Code]]) -> Code:
    """Return a dict literal of `items`, which are pairs of an unquoted string key and a value."""
    return Brackets("{", tuple(add_prefix(f"{quote_string(key)}: ", value) for key, value in items), "}")


def format_code(code: Code, indent: int = 0, suffix: str = "") -> str:
    """Return the text of an expression or statement, wrapped to `LINE_LENGTH`.

    Args:
        code: Code to format.
        indent: Number of spaces before each line.
        suffix: Text to append to the last line.
    """
    indentation = " " * indent
    line = indentation + _format_single_line(code) + suffix
    if isinstance(code, str) or len(line) <= LINE_LENGTH or not code.items:
        return line
    item_lines = (format_code(item, indent + 4, ",") for item in code.items)
    return "\n".join([indentation + code.opening, *item_lines, indentation + code.closing + suffix])


def format_layer_assignments(constructors: Iterable[tuple[str, Code]]) -> str:
    """Return the statements of `__init__` that fill `self.layers`.

    Args:
        constructors: Pairs of a layer's name and the expression that constructs it.
    """
    assignments = (add_prefix(f"self.layers[{quote_string(name)}] = ", code) for name, code in constructors)
    return "\n".join(format_code(assignment, METHOD_INDENT) for assignment in assignments)


def _format_single_line(code: Code) -> str:
    if isinstance(code, str):
        return code
    return code.opening + ", ".join(map(_format_single_line, code.items)) + code.closing
