"""Estimates for the rows of an op table."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.errors import InputError, unknown_name
from opcost.estimate.context import Context
from opcost.estimate.forward.pricing import total
from opcost.features.op_rows import SOURCE, ParsedTable, TableDefaults, label_groups
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Op, Shape
from opcost.features.progress import progress
from opcost.models.bank import OpBank
from opcost.models.catalog import Source
from opcost.models.grid import chunks_of
from opcost.models.ranges import Basis, Latency

_CHUNK_ROWS = 10_000
_logger = logging.getLogger(__name__)


def table_defaults(context: Context, gpu: str | Path | None, **flags: str | None) -> TableDefaults:
    """What flags supply, and the GPUs that the predictor knows by name."""
    known = tuple(context.export.gpus.values())
    return TableDefaults(gpu=context.gpu(gpu) if gpu else None, known_gpus=known, **flags)


def _predict(bank: OpBank, op: Op, source: Source, shape: Shape) -> Latency:
    if op.parts and not shape["part"]:
        return total([bank.predict(op, source, {**shape, "part": part}) for part in op.parts], [1.0] * len(op.parts))
    return bank.predict(op, source, shape)


def estimate_ops(bank: OpBank, parsed: ParsedTable) -> pd.DataFrame:
    """`predicted_ms`, `low_ms`, `high_ms` and `basis` for each row, in order. Rows of unknown ops get an `error`."""
    if parsed.unknown_ops and not parsed.parts:
        raise InputError(f"{parsed.sheet.origin}: {unknown_name('op', next(iter(parsed.unknown_ops)), OPS)}")
    tasks = []
    for part in parsed.parts:
        for (gpu, engine, version), rows in part.rows.groupby(SOURCE):
            source = Source(part.gpus[str(gpu)], str(engine), str(version))
            tasks += [(part.op, source, rows.iloc[chunk]) for chunk in chunks_of(len(rows), _CHUNK_ROWS)]
    latency_ms, log_width = np.full((2, len(parsed.sheet.cells)), np.nan)
    basis, missing_units = np.full(len(latency_ms), None), set()
    for op, source, rows in progress(tasks, len(tasks), "Estimating"):
        for members, shape in label_groups(op, rows):
            answer, positions = _predict(bank, op, source, shape), rows.position.to_numpy()[members]
            latency_ms[positions], log_width[positions] = answer.ms, answer.log_width
            basis[positions] = np.array([each.label for each in Basis])[answer.basis]
            if not source.gpu.supports(pipe := op.work(shape).pipe):
                missing_units.add((source.gpu.name, pipe))
    for gpu, pipe in sorted(missing_units):
        _logger.warning("%s has no %s unit: those rows are estimated weight-only, in bf16 arithmetic.", gpu, pipe)
    spread = np.exp(log_width)
    answers = pd.DataFrame(
        {"predicted_ms": latency_ms, "low_ms": latency_ms / spread, "high_ms": latency_ms * spread, "basis": basis}
    )
    if parsed.unknown_ops:
        answers["error"] = pd.Series("this op is not modelled", index=answers.index).where(np.isnan(latency_ms))
    return answers
