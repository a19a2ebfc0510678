"""`opcost fit`: a predictor from a user's op tables, alone or on top of another."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from opcost.files.op_tables.rows import TableDefaults
from opcost.files.op_tables.tables import OpTable, QualityReport, build_tables, require_rows
from opcost.models.adaptation_fitting import MAX_ADAPTED_ROWS, adapt_table
from opcost.models.bank import OpBank
from opcost.models.export import Export
from opcost.models.training import Recipe, TrainedTable, run_parallel, train_table
from opcost.pipeline.ops.reading import combine_fingerprints, fingerprint, read_files

_logger = logging.getLogger(__name__)


def read_tables(paths: Sequence[Path], defaults: TableDefaults) -> list[OpTable]:
    """Clean tables, with a warning for every kind of row that was merged, flagged or left out."""
    report = QualityReport()
    tables = require_rows(build_tables(read_files(paths, defaults, report), report), report)
    for (origin, outcome), rows in report.counts.items():
        if outcome != "kept":
            _logger.warning("%s: %s (%s).", origin, outcome, "1 row" if rows == 1 else f"{rows:,} rows")
    return tables


def _fit_table(table: OpTable, recipe: Recipe, base: Export | None) -> TrainedTable:
    if base is None:
        return train_table(table, recipe)
    return adapt_table(table, OpBank(base), recipe.seed)


def fit_tables(tables: Sequence[OpTable], recipe: Recipe, base: Export | None) -> Export:
    """The new tables are the export's top layer.

    With the default model type, a table that is too small for trees becomes a correction of the base.
    """
    may_adapt = recipe.name == Recipe().name
    tasks = [(table, recipe, base if may_adapt and len(table.rows) <= MAX_ADAPTED_ROWS else None) for table in tables]
    trained = run_parallel(_fit_table, tasks, len(tables), "Fitting tables")
    fingerprints = [fingerprint(table) for table in tables]
    if base is None:
        base = Export().with_sections(config={"seed": recipe.seed, "model": {"name": recipe.name}})
    else:
        fingerprints.append(base.sections.get("data_fingerprint", ""))
    export = base.with_tables(result.stored for result in trained)
    return export.with_sections(data_fingerprint=combine_fingerprints(fingerprints))
