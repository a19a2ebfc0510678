"""Score each GPU's tables as if it had never been measured, and again after a few of its own rows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial

import pandas as pd

from opcost.features.engine_names import release
from opcost.files.op_tables.tables import OpTable
from opcost.models.adaptation_fitting import adapt_table
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime
from opcost.models.export import Export
from opcost.models.training import run_parallel
from opcost.models.transfer_fitting import leaving_out
from opcost.pipeline.ops.table_fits import score_rows
from opcost.pipeline.workspace import TableFile

OWN_ROWS = 64
COLUMNS = ["op", "gpu", "engine", "own_rows", "mean_error_pct", "median_error_pct", "in_range_pct"]
_OPS = ("gemm", "context_attention", "generation_attention")
_MIN_ROWS = OWN_ROWS + 25
_SCORED_ROWS = 1500


def score_transfer(table: OpTable, others: Export, seed: int) -> list[dict[str, object]]:
    """Predict a table from other GPUs alone, then again with a few of its own rows, on the same hidden rows."""
    shuffled = table.rows.sample(frac=1, random_state=seed)
    own = replace(table, rows=shuffled.iloc[:OWN_ROWS])
    scored = shuffled.iloc[OWN_ROWS : OWN_ROWS + _SCORED_ROWS]
    adapted = others.with_tables([adapt_table(own, OpBank(others), seed).stored])
    results: list[dict[str, object]] = []
    for own_rows, export in ((0, others), (OWN_ROWS, adapted)):
        scores = score_rows(table, scored, partial(OpBank(export).predict, table.op, Runtime(table.gpu, table.engine)))
        results.append(
            {"op": table.op.name, "gpu": table.gpu.name, "engine": table.engine, "own_rows": own_rows, **scores}
        )
    return results


def _newest_tables(files: list[TableFile]) -> list[TableFile]:
    """One for each op, GPU and engine that another GPU can stand in for."""
    newest = {}
    for file in sorted(files, key=lambda file: release(file.version)):
        has_donor = any(other.op == file.op and other.gpu.name != file.gpu.name for other in files)
        if file.op in _OPS and file.rows > _MIN_ROWS and has_donor:
            newest[file.op, file.gpu.name, file.engine] = file
    return [newest[key] for key in sorted(newest)]


def _score_gpu(tables: list[OpTable], others: Export, seed: int) -> list[dict[str, object]]:
    others = leaving_out(others, tables[0].op.name, tables[0].gpu.name)
    return [row for table in tables for row in score_transfer(table, others, seed)]


def _one_op(export: Export, op_name: str) -> Export:
    """Only what a worker needs."""
    entries = tuple(entry for entry in export.entries if entry.op == op_name)
    return replace(export, entries=entries, contents={entry.sha256: export.read(entry) for entry in entries})


def score_left_out_gpus(files: list[TableFile], export: Export, seed: int, jobs: int) -> pd.DataFrame:
    """Neither the GPU's tables nor what the transfer learned from them take part in its score."""
    groups: dict[tuple[str, str], list[TableFile]] = defaultdict(list)
    for file in _newest_tables(files):
        groups[file.op, file.gpu.name].append(file)
    tasks = (([file.load() for file in group], _one_op(export, op), seed) for (op, _), group in groups.items())
    by_gpu = run_parallel(_score_gpu, tasks, len(groups), "Leaving GPUs out", jobs)
    return pd.DataFrame([row for rows in by_gpu for row in rows], columns=COLUMNS)
