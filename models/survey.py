"""What an export's fitted tables say about each other."""

from __future__ import annotations

import statistics
from dataclasses import replace

from opcost.models.export import Export
from opcost.models.table_check import with_table_check
from opcost.models.transfer_fitting import with_transfer

_SPARSE_SHARE_OF_USUAL_ROWS = 0.03


def with_survey(export: Export) -> Export:
    """Flag the tables that contradict their neighbours, and learn from the rest how GPUs differ. Refits nothing."""
    return with_transfer(with_table_check(_with_sparse_marks(export)))


def _with_sparse_marks(export: Export) -> Export:
    op_names = {entry.op for entry in export.entries}
    usual_rows = {name: statistics.median(e.rows for e in export.entries if e.op == name) for name in op_names}
    entries = [
        replace(entry, is_sparse=entry.rows < _SPARSE_SHARE_OF_USUAL_ROWS * usual_rows[entry.op])
        for entry in export.entries
    ]
    return replace(export, entries=tuple(entries))
