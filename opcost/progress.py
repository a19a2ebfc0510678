"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_FRAMES = 0.1
# A terminal shows one bar. Work inside other work reports in lines.
_bar = threading.Lock()
Item = TypeVar("Item")
# Takes the steps that are done, and all the steps.
Report = Callable[[int, int], None]
# Takes the work's title, the same two, and a text.
Watcher = Callable[[str, int, int, str], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """It gets the reports in place of stderr, and can end the work by raising."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _time_left(seconds: float) -> str:
    return f"about {seconds / 60:.0f} min left" if seconds > 90 else f"about {max(seconds, 1):.0f} s left"


@contextmanager
def _display(title: str) -> Iterator[tuple[float, Callable[[int, int, str], None]]]:
    """How many seconds to leave between two reports, and what shows one."""
    if watcher := _watcher.get():
        yield _SECONDS_BETWEEN_FRAMES, partial(watcher, title)
        return
    if not (sys.stderr.isatty() and _bar.acquire(blocking=False)):
        yield (
            _SECONDS_BETWEEN_LINES,
            lambda done, total, text: print(f"{title}: {done} of {total}, {text}", file=sys.stderr, flush=True),
        )
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    text_column = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
    columns = (TextColumn(title, markup=False), BarColumn(20), text_column)
    try:
        # A thread that refreshed it would keep the work from being forked.
        with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
            task = bar.add_task("")
            yield (
                _SECONDS_BETWEEN_FRAMES,
                lambda done, total, text: bar.update(task, completed=done, total=total, description=text, refresh=True),
            )
    finally:
        _bar.release()


@contextmanager
def reporting(title: str, best_so_far: Callable[[], str] = str) -> Iterator[Report]:
    """For work whose number of steps changes as it goes."""
    started = reported = time.monotonic()
    with _display(title) as (pause_s, show):

        def report(done: int, total: int) -> None:
            nonlocal reported
            now = time.monotonic()
            if 0 < done < total and now - reported > pause_s:
                best = best_so_far()
                left = _time_left((now - started) * (total - done) / done)
                show(done, total, f"{left}; best so far: {best}" if best else left)
                reported = now

        yield report


def progress(items: Iterable[Item], total: int, title: str, best_so_far: Callable[[], str] = str) -> Iterator[Item]:
    if total <= 1:
        yield from items
        return
    with reporting(title, best_so_far) as report:
        for done, item in enumerate(items, start=1):
            yield item
            report(done, total)
