"""Exceptions that the tracer raises and handles internally. Users see a `HybridcError` instead."""

from hybridc.imports.builder.nodes import Node


class UnsupportedError(Exception):
    """An operation cannot be imported. The message is a predicate whose subject is the current module."""


class TaintedValueError(Exception):
    """A tensor derives from an unsupported operation. This is fatal only if the network's output depends on it.

    Args:
        node: The node of the unsupported operation.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.node = node


class CallingConventionError(Exception):
    """The module does not accept its input in the layout that was tried."""
