"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_SECONDS_BETWEEN_LINES = 10
# A terminal shows one bar. Work inside other work reports in lines.
_bar = threading.Lock()
Item = TypeVar("Item")


def progress(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    if sys.stderr.isatty() and total > 1 and _bar.acquire(blocking=False):
        from rich.console import Console
        from rich.progress import track

        try:
            yield from track(items, description=title, total=total, console=Console(stderr=True), transient=True)
        finally:
            _bar.release()
        return
    reported = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if done < total and time.monotonic() - reported > _SECONDS_BETWEEN_LINES:
            print(f"{title}: {done} of {total}", file=sys.stderr, flush=True)
            reported = time.monotonic()
