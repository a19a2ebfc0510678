"""The one way that opcost replaces a file."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from opcost.errors import InputError

PARTIAL_SUFFIX = ".partial"


def replace_file(path: Path, write: Callable[[Path], object], *, scratch: Path | None = None) -> None:
    """Let `write` fill a hidden file, then rename it to `path`.

    So a reader, a full disk or a kill at any moment finds the old content or the new, whole. Only a kill leaves the
    hidden file behind; its name ends in `PARTIAL_SUFFIX`. It lies beside `path`, or in `scratch`, which must be on the
    same file system. A failure is an `InputError` that names `path` and the cause.
    """
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be renamed over
            write(path)
        else:
            _write_and_rename(path, write, scratch or path.parent)
    except OSError as error:
        cause = str(error.strerror or error).lower()
        raise InputError(f"{path}: cannot be written ({cause}). Nothing there was changed.") from error


def replace_bytes(path: Path, content: bytes, *, scratch: Path | None = None) -> None:
    replace_file(path, lambda file: file.write_bytes(content), scratch=scratch)


def _write_and_rename(path: Path, write: Callable[[Path], object], scratch: Path) -> None:
    # A process id is not enough: threads share one, and containers on one volume repeat them.
    partial = scratch / f".{path.name[:64]}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only now
        if path.is_file():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
