"""Estimates for the rows of an op table."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.errors import InputError, unknown_name
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Op, Shape
from opcost.files.op_tables.rows import RUNTIME, ParsedTable, TableDefaults, label_groups
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime
from opcost.models.explanation import Explanation, explain_row
from opcost.models.grid import chunks_of
from opcost.models.ranges import Basis, Latency
from opcost.progress import progress
from opcost.serving.forward.pricing import total
from opcost.spec.op_table import OpTableSpec

_CHUNK_ROWS = 10_000
_logger = logging.getLogger(__name__)


def table_defaults(context: Context, given: OpTableSpec) -> TableDefaults:
    """What flags supply, and the GPUs that the predictor knows by name."""
    flags: dict[str, Any] = vars(OpTableSpec.of(given)) | {"gpu": context.gpu(given.gpu) if given.gpu else None}
    return TableDefaults(known_gpus=tuple(context.export.gpus.values()), **flags)


def _predict(bank: OpBank, op: Op, runtime: Runtime, shape: Shape) -> Latency:
    if op.parts and not shape["part"]:
        return total([bank.predict(op, runtime, {**shape, "part": part}) for part in op.parts], [1.0] * len(op.parts))
    return bank.predict(op, runtime, shape)


def _require_known_op(parsed: ParsedTable) -> None:
    if parsed.unknown_ops and not parsed.parts:
        raise InputError(f"{parsed.sheet.origin}: {unknown_name('op', next(iter(parsed.unknown_ops)), OPS)}")


def _by_runtime(parsed: ParsedTable) -> Iterator[tuple[Op, Runtime, pd.DataFrame]]:
    for part in parsed.parts:
        for (gpu, engine, version), rows in part.rows.groupby(RUNTIME):
            yield part.op, Runtime(part.gpus[str(gpu)], str(engine), str(version)), rows


def _notes(bank: OpBank, op: Op, runtime: Runtime, shape: Shape) -> list[str]:
    notes = bank.notes(op, runtime, shape)
    if not runtime.gpu.supports(pipe := op.work(shape).pipe):
        notes.append(
            f"{runtime.gpu.name} has no {pipe} unit: those rows are estimated weight-only, in bf16 arithmetic."
        )
    return notes


def estimate_ops(bank: OpBank, parsed: ParsedTable) -> pd.DataFrame:
    """`predicted_ms`, `low_ms`, `high_ms` and `basis` for each row, in order. Rows of unknown ops get an `error`."""
    _require_known_op(parsed)
    tasks = [
        (op, runtime, rows.iloc[chunk])
        for op, runtime, rows in _by_runtime(parsed)
        for chunk in chunks_of(len(rows), _CHUNK_ROWS)
    ]
    latency_ms = np.full(len(parsed.sheet.cells), np.nan)
    log_width = np.full(len(latency_ms), np.nan)
    basis = np.full(len(latency_ms), None)
    notes = set()
    for op, runtime, rows in progress(tasks, len(tasks), "Estimating"):
        for members, shape in label_groups(op, rows):
            answer = _predict(bank, op, runtime, shape)
            positions = rows.position.to_numpy()[members]
            latency_ms[positions] = answer.ms
            log_width[positions] = answer.log_width
            basis[positions] = np.array([each.label for each in Basis])[answer.basis]
            notes.update(_notes(bank, op, runtime, shape))
    for note in sorted(notes):
        _logger.warning("%s", note)
    spread = np.exp(log_width)
    answers = pd.DataFrame(
        {"predicted_ms": latency_ms, "low_ms": latency_ms / spread, "high_ms": latency_ms * spread, "basis": basis}
    )
    if parsed.unknown_ops:
        answers["error"] = pd.Series([f"{name} is not modelled" for name in parsed.op_names]).where(
            np.isnan(latency_ms)
        )
    return answers


@dataclass(frozen=True, kw_only=True)
class ExplainedRow:
    row: int  # as messages number the file's rows
    gpu: str
    measured_ms: float | None
    notes: list[str]
    kernel: Explanation


def explain_ops(bank: OpBank, parsed: ParsedTable, positions: Collection[int]) -> list[ExplainedRow]:
    """Explain the rows at these positions, in order. An op whose tables time its parts gets one item for each."""
    _require_known_op(parsed)
    explained = []
    for op, runtime, rows in _by_runtime(parsed):
        chosen = rows[rows.position.isin(positions)]
        for number in range(len(chosen)):
            _, shape = next(label_groups(op, chosen.iloc[[number]]))
            is_whole = not op.parts or bool(shape["part"])
            measured_ms = float(chosen.latency_ms.iloc[number])
            for each in [shape] if is_whole else [shape | {"part": part} for part in op.parts]:
                item = ExplainedRow(
                    row=int(chosen.index[number]),
                    gpu=runtime.gpu.name,
                    measured_ms=measured_ms if is_whole and measured_ms > 0 else None,
                    notes=_notes(bank, op, runtime, each),
                    kernel=explain_row(bank, op, runtime, each),
                )
                explained.append(item)
    return sorted(explained, key=lambda item: item.row)
