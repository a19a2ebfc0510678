"""At the command line, Ctrl-C asks a search to end with what it has. A second one ends the program."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED_NOTE = "the search was interrupted, so this is only the best that it had found."
EXIT_INTERRUPTED = 130
_asked = threading.Event()


def is_interrupted() -> bool:
    return _asked.is_set()


def _ask_to_end(*_: object) -> None:
    _asked.set()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.write(2, b"\nEnding the search with what it has found. Press Ctrl-C again to quit.\n")


@contextmanager
def ending_early_on_interrupt() -> Iterator[None]:
    """The exit status tells a script that the answer is incomplete."""
    before = signal.signal(signal.SIGINT, _ask_to_end)
    try:
        yield
        if is_interrupted():
            raise SystemExit(EXIT_INTERRUPTED)
    except KeyboardInterrupt:
        os.write(2, b"error: interrupted before there was an answer.\n")
        raise SystemExit(EXIT_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGINT, before)
        _asked.clear()
