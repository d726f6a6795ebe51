"""SIGINT handling for loops in library code, where a finalizer or a bare `except` can discard KeyboardInterrupt."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def record_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises KeyboardInterrupt if SIGINT has arrived. A custom SIGINT handler is preserved."""
    is_interrupted = False

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    def raise_if_interrupted() -> None:
        if is_interrupted:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    replaces_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if replaces_handler:
        signal.signal(signal.SIGINT, handle_signal)
    try:
        yield raise_if_interrupted
    finally:
        if replaces_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
