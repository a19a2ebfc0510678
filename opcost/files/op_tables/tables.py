"""Parsed rows to clean tables: one per op, GPU, engine and version, with one row per shape."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from opcost.errors import InputError, unknown_name
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats, Op, Shape
from opcost.files.op_tables.rows import RUNTIME, OpRows, ParsedTable, label_groups
from opcost.hardware.gpus import Gpu

# A thousandfold slip lands far outside these multiples of the physical estimate; real kernels stay inside.
_PLAUSIBLE_MEDIAN_RATIO = (1 / 50, 100)
_PLAUSIBLE_ROW_RATIO = (1 / 100, 400)
# Clocks boost a little past their data-sheet value.
_LIMIT_TOLERANCE = 1.05
Item = TypeVar("Item")
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpTable:
    """`rows` has `kernel`, the op's labels and numbers, and `latency_ms`."""

    op: Op
    gpu: Gpu
    engine: str
    version: str
    rows: pd.DataFrame

    @property
    def name(self) -> str:
        return "/".join(part for part in (self.op.name, self.gpu.name, self.engine, self.version) if part)


@dataclass
class QualityReport:
    """Counts of rows by (file or table, what happened to them)."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, origin: str, outcome: str, rows: int) -> None:
        if rows:
            self.counts[origin, outcome] += int(rows)

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for (_, outcome), rows in self.counts.items():
            totals[outcome] += rows
        return totals

    def to_frame(self) -> pd.DataFrame:
        rows = [(*key, count) for key, count in sorted(self.counts.items())]
        return pd.DataFrame(rows, columns=["source", "outcome", "rows"])


def per_row(op: Op, rows: pd.DataFrame, function: Callable[[Shape], Any]) -> Floats:
    """Apply a function of one set of labels to rows that have several."""
    values = np.empty(len(rows))
    for positions, shape in label_groups(op, rows):
        values[positions] = function(shape)
    return values


def measured_parts(parsed: ParsedTable, report: QualityReport) -> list[OpRows]:
    """The rows of one file that can be learned from. Everything left out is counted."""
    sheet = parsed.sheet
    for reason, count in sheet.skipped.items():
        report.add(sheet.origin, f"skipped: {reason}", count)
    for name, count in parsed.unknown_ops.items():
        report.add(sheet.origin, f"skipped: op '{name}' is not modelled", count)
    if parsed.parts and parsed.latency_header is None:
        raise InputError(
            f"{sheet.origin}: the column 'latency' (ms) is missing; 'latency_us' and the like also work. Name any"
            " other column of times or of TFLOP/s with --column and --unit."
        )
    parts = []
    for part in parsed.parts:
        latency_ms = part.rows.latency_ms
        report.add(part.origin, "skipped: blank latency", latency_ms.isna().sum())
        report.add(part.origin, "skipped: zero latency", (latency_ms == 0).sum())
        if (latency_ms == 0).mean() > 0.5:
            report.add(part.origin, "skipped: most of the table is zero", (latency_ms > 0).sum())
        elif (latency_ms > 0).any():
            parts.append(OpRows(part.op, part.rows[latency_ms > 0], part.gpus, part.origin))
            check_units(parts[-1], str(parsed.latency_header))
    return parts


def check_units(part: OpRows, header: str) -> None:
    """Refuse latencies about a thousand times off the physical estimate, and point out such single rows."""
    for name, rows in part.rows[part.rows.latency_ms > 0].groupby("gpu"):
        gpu = part.gpus[str(name)]
        estimate_ms = per_row(part.op, rows, lambda shape, gpu=gpu: part.op.terms(shape, gpu).estimate_ms())  # type: ignore[misc]
        ratio = rows.latency_ms.to_numpy() / estimate_ms
        median = float(np.median(ratio))
        if not _PLAUSIBLE_MEDIAN_RATIO[0] < median < _PLAUSIBLE_MEDIAN_RATIO[1]:
            row = rows.index[np.argsort(ratio)[len(ratio) // 2]]
            gap = f"{median:,.0f} times" if median > 1 else f"1/{1 / median:,.0f} of"
            raise InputError(
                f"{part.origin}, row {row}, column '{header}': latencies are about {gap} the physical estimate for"
                f" {gpu.name}, which looks like a unit mistake. Name the column latency_s, latency_ms or latency_us,"
                " or give --unit."
            )
        # A difference of two timings can be as small as it likes.
        too_fast = (ratio < _PLAUSIBLE_ROW_RATIO[0]) & (part.op.name != "compute_scale")
        odd = np.flatnonzero(too_fast | (ratio > _PLAUSIBLE_ROW_RATIO[1]))
        if len(odd):
            place = f"{part.origin}, row {rows.index[odd[0]]}, column '{header}'"
            _logger.warning(
                "%s: %d rows are so far off the physical estimate that their unit may be wrong.", place, len(odd)
            )


def require_rows(tables: list[Item], report: QualityReport) -> list[Item]:
    if tables:
        return tables
    for origin, outcome in report.counts:
        if outcome.startswith("skipped: op "):
            raise InputError(f"{origin}: " + str(unknown_name("op", outcome.split("'")[1], OPS)))
    causes = "; ".join(f"{rows:,} {outcome}" for outcome, rows in report.totals().items())
    raise InputError(f"no usable rows in {', '.join(sorted({origin for origin, _ in report.counts}))}: {causes}.")


def build_tables(parts: Iterable[OpRows], report: QualityReport, *, drop_impossible: bool = False) -> list[OpTable]:
    """Versions stay apart. Repeats of a shape become their median, so that no split can separate them."""
    grouped: dict[tuple[str, ...], list[pd.DataFrame]] = defaultdict(list)
    gpus: dict[str, Gpu] = {}
    for part in parts:
        gpus |= part.gpus
        for source, rows in part.rows.groupby(RUNTIME):
            grouped[(part.op.name, *map(str, source))].append(rows)
    tables = []
    for (op_name, gpu_name, engine, version), frames in sorted(grouped.items()):
        op, rows = OPS[op_name], pd.concat(frames)
        merged = rows.groupby([*op.labels, "kernel", *op.numbers], as_index=False)[["latency_ms"]].median()
        table = OpTable(op, gpus[gpu_name], engine, version, merged)
        report.add(table.name, "merged: repeat of a shape", len(rows) - len(merged))
        table = _check_limits(table, report, drop_impossible)
        report.add(table.name, "kept", len(table.rows))
        if len(table.rows):
            tables.append(table)
    return tables


def _check_limits(table: OpTable, report: QualityReport, drop: bool) -> OpTable:
    op, gpu, rows = table.op, table.gpu, table.rows
    limit_ms = per_row(op, rows, lambda shape: op.hardware_limit_ms(shape, gpu))
    impossible = rows.latency_ms.to_numpy() * _LIMIT_TOLERANCE < limit_ms
    report.add(table.name, f"{'skipped' if drop else 'flagged'}: faster than the hardware allows", impossible.sum())
    return OpTable(op, gpu, table.engine, table.version, rows[~impossible].reset_index(drop=True)) if drop else table
