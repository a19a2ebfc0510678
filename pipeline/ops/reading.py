"""A user's op tables from files and folders, and a fingerprint of their rows."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from opcost.files.op_tables.rows import OpRows, TableDefaults, read_op_table
from opcost.files.op_tables.tables import OpTable, QualityReport, measured_parts
from opcost.files.tabular import find_files

_logger = logging.getLogger(__name__)


def read_files(paths: Iterable[Path], defaults: TableDefaults, report: QualityReport) -> list[OpRows]:
    files, passed_over = find_files(paths)
    if passed_over:
        names = ", ".join(sorted({file.name for file in passed_over})[:5])
        _logger.warning("Passing over %d files that are not tables, such as %s.", len(passed_over), names)
    return [part for file in files for part in measured_parts(read_op_table(file, defaults), report)]


def fingerprint(table: OpTable) -> str:
    """A hash of the clean rows, so it is the same for any file format or row order."""
    rows = pd.util.hash_pandas_object(table.rows, index=False).to_numpy().tobytes()
    return combine_fingerprints([hashlib.sha256(table.name.encode() + rows).hexdigest()])


def combine_fingerprints(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:16]
