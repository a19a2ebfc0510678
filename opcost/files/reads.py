"""The files that a command has read, so that it never writes its results over one of them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

# By device and inode, which links and other spellings of a path share.
_read_files: ContextVar[set[tuple[int, int]] | None] = ContextVar("read_files", default=None)


@contextmanager
def recording_reads() -> Iterator[None]:
    """Wrap one command. Inputs are named in many places, such as a cell of a runs file, but all are read in one."""
    token = _read_files.set(set())
    try:
        yield
    finally:
        _read_files.reset(token)


def record_read(status: os.stat_result) -> None:
    files = _read_files.get()
    if files is not None:
        files.add((status.st_dev, status.st_ino))


def was_read(path: Path) -> bool:
    if not path.is_file():
        return False
    status = path.stat()
    return (status.st_dev, status.st_ino) in (_read_files.get() or ())


def file_stamp(label: str | Path) -> tuple[int, int, int] | None:
    """Part of a cache key, so that an edited file is read again."""
    try:
        status = (Path(label) / "config.json" if Path(label).is_dir() else Path(label)).stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def locate(label: str, folder: Path | None) -> str:
    """A path in a file starts at that file's folder. Any other label is a name."""
    # Unlike `Path.exists`, this does not raise for a name that is too long.
    if folder is not None and os.path.exists(folder / label):  # noqa: PTH110
        return str(folder / label)
    return label
