"""`opcost fit`: a predictor from a user's op tables, alone or on top of another."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from opcost.features.op_rows import TableDefaults
from opcost.features.tables import QualityReport, Table, build_tables, require_rows
from opcost.models.adaptation_fitting import MAX_ADAPTED_ROWS, adapt_table
from opcost.models.bank import OpBank
from opcost.models.export import Export
from opcost.models.training import Recipe, TrainedTable, run_parallel, train_table
from opcost.pipeline.stages.ingest import combine_fingerprints, fingerprint, read_files

_logger = logging.getLogger(__name__)


def _fit_table(table: Table, base: Export | None, seed: int) -> TrainedTable:
    if base is not None and len(table.rows) <= MAX_ADAPTED_ROWS:
        return adapt_table(table, OpBank(base), seed)
    return train_table(table, Recipe(seed=seed))


def fit_files(paths: Sequence[Path], defaults: TableDefaults, base: Export | None, seed: int = 0) -> Export:
    """The new tables are the export's top layer."""
    report = QualityReport()
    tables = require_rows(build_tables(read_files(paths, defaults, report), report), report)
    for (origin, outcome), rows in report.counts.items():
        if outcome != "kept":
            _logger.warning("%s: %s (%s).", origin, outcome, f"{rows:,} row{'s' * (rows > 1)}")
    trained = run_parallel(_fit_table, [(table, base, seed) for table in tables], len(tables), "Fitting tables")
    export = base or Export().with_sections(config={"seed": seed, "model": {"name": Recipe().name}})
    earlier = [base.sections.get("data_fingerprint", "")] if base else []
    combined = combine_fingerprints([*earlier, *(fingerprint([table]) for table in tables)])
    return export.with_tables(result.stored for result in trained).with_sections(data_fingerprint=combined)
