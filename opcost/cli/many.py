"""Commands that answer many rows: op tables, runs files and sweeps, compared with measurements where there are any."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opcost.cases.kinds import KINDS
from opcost.cases.op_rows import estimate_ops
from opcost.cases.tables import (
    RunKind,
    estimate_cases,
    join_answers,
    measured_columns,
    parse_cases,
    read_runs,
    report_skipped,
)
from opcost.cli.output import Destination, for_json, write_rows
from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.files.op_tables.rows import TableDefaults, read_op_table
from opcost.files.op_tables.tables import check_units
from opcost.files.sheet import Sheet
from opcost.models.grid import chunks_of
from opcost.report.page import Page, Table, number
from opcost.report.terminal import print_page

_SHOWN_ROWS = 50
_WORST_ROWS = 5
_WORST_METRICS = 4
_SHOWN_COLUMNS = 8
_JSON_CHUNK_ROWS = 20_000
_COST_COLUMNS = ["cost_per_hour", "cost_per_million_tokens"]
# Further off than this, a typical measurement is in seconds where milliseconds were meant, or the like.
_UNIT_MISTAKE = 100
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """One metric over all rows. NaN stands for no measurement, no answer or no range."""

    measured: Floats
    predicted: Floats
    low: Floats
    high: Floats

    @property
    def error_pct(self) -> Floats:
        return 100 * (self.predicted / self.measured - 1)

    def summary(self) -> dict[str, float | None]:
        known = np.isfinite(self.error_pct)
        error_pct = self.error_pct[known]
        in_range = (self.low <= self.measured) & (self.measured <= self.high)
        return {
            "rows": len(error_pct),
            "mean_error_pct": float(np.abs(error_pct).mean()),
            "median_error_pct": float(np.median(np.abs(error_pct))),
            "bias_pct": float(np.median(error_pct)),
            "in_range_pct": None if np.isnan(self.low).all() else float(100 * in_range[known].mean()),
        }


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, float) and np.isfinite(value):
        return str(int(value)) if value.is_integer() else number(value)
    return str(value)


def _telling_columns(cells: pd.DataFrame) -> list[Any]:
    """The inputs that tell rows apart."""
    inputs = [name for name in cells if not str(name).lower().startswith(("measured", "latency"))]
    return ([name for name in inputs if cells[name].astype("str").nunique() > 1] or inputs)[:_SHOWN_COLUMNS]


def _worst_rows(cells: pd.DataFrame, metric: str, comparison: Comparison) -> Table:
    error_pct = comparison.error_pct
    known = np.flatnonzero(np.isfinite(error_pct))
    with np.errstate(divide="ignore"):  # a count may be predicted as 0
        distance = np.abs(np.log1p(error_pct[known] / 100))
    columns = _telling_columns(cells)
    rows = [
        [
            str(cells.index[row]),
            *map(_cell, cells[columns].iloc[row]),
            number(comparison.measured[row]),
            number(comparison.predicted[row]),
            f"{error_pct[row]:+.1f}%",
        ]
        for row in known[np.argsort(-distance)[:_WORST_ROWS]]
    ]
    header = ["row", *map(str, columns), "measured", "predicted", "error"]
    return Table(f"Worst rows: {metric}", header, rows, text_columns=len(columns) + 1)


def _compare(cells: pd.DataFrame, comparisons: Mapping[str, Comparison]) -> tuple[dict[str, Any], list[Table]]:
    """The errors by metric, and the tables that show them."""
    scored = {metric: each for metric, each in comparisons.items() if np.isfinite(each.error_pct).any()}
    if not scored:
        return {}, []
    summaries = {metric: each.summary() for metric, each in scored.items()}
    rows = []
    for metric, summary in summaries.items():
        count, *shares = summary.values()
        rows.append([metric, f"{count:,}", *("-" if share is None else f"{share:.1f}%" for share in shares)])
    header = ["metric", "rows", "mean error", "median error", "median bias", "in 90% range"]
    worst = [_worst_rows(cells, metric, each) for metric, each in scored.items()]
    return summaries, [Table("Against the measurements", header, rows), *worst[:_WORST_METRICS]]


def _warn_of_failures(sheet: Sheet, answers: pd.DataFrame) -> None:
    if "error" not in answers:
        return
    failed = np.flatnonzero(answers["error"].notna())
    if len(failed):
        first = f"Row {sheet.cells.index[failed[0]]}: {answers['error'].iloc[failed[0]]}"
        _logger.warning("%d of %d rows have no answer; see their `error` cell. %s", len(failed), len(answers), first)


def _warn_of_units(sheet: Sheet, errors: Mapping[str, Any]) -> None:
    for metric, summary in errors.items():
        ratio = 1 + summary["bias_pct"] / 100
        if ratio > 0 and max(ratio, 1 / ratio) > _UNIT_MISTAKE:
            gap = f"{max(ratio, 1 / ratio):,.0f} times too {'small' if ratio > 1 else 'large'}"
            _logger.warning("%s: the measured %s looks about %s. Check its unit.", sheet.origin, metric, gap)


def _listing(rows: pd.DataFrame, columns: list[Any]) -> Table:
    title = f"First {_SHOWN_ROWS} of {len(rows):,} rows; --out writes them all" if len(rows) > _SHOWN_ROWS else ""
    cells = [list(map(_cell, row)) for row in rows[columns].head(_SHOWN_ROWS).to_numpy()]
    return Table(title, list(map(str, columns)), cells, 0)


def _print_rows_as_json(errors: Mapping[str, Any], rows: pd.DataFrame) -> None:
    """A row a line, and a chunk at a time: as Python objects, a million rows would take gigabytes."""
    print(f'{{"errors": {json.dumps(errors)},\n"rows": [')
    for part in chunks_of(len(rows), _JSON_CHUNK_ROWS):
        lines = for_json(rows.iloc[part]).to_json(orient="records", lines=True).rstrip("\n")
        print(lines.replace("\n", ",\n") + ("," if part.stop < len(rows) else ""))
    print("]}")


def _deliver(
    sheet: Sheet, answers: pd.DataFrame, shown: Sequence[str], comparisons: Mapping[str, Comparison], to: Destination
) -> None:
    rows = join_answers(sheet.cells, answers)
    errors, comparison_tables = _compare(sheet.cells, comparisons)
    _warn_of_failures(sheet, answers)
    _warn_of_units(sheet, errors)
    inputs = [name for name in _telling_columns(sheet.cells) if name in rows and name not in shown]
    listing = _listing(rows, [*inputs, *shown])
    to.write_report(Page(sheet.origin, [*comparison_tables, listing]))
    if to.out:
        write_rows(rows, to.out)
        _logger.info("Wrote %s rows to %s.", f"{len(rows):,}", to.out)
    if to.as_json:
        _print_rows_as_json(errors, rows)
    else:
        print_page(Page("", comparison_tables if to.out else [listing, *comparison_tables]))


def estimate_op_file(context: Context, path: Path, defaults: TableDefaults, to: Destination) -> None:
    parsed = read_op_table(path, defaults)
    report_skipped(parsed.sheet)
    measured = np.full(len(parsed.sheet.cells), np.nan)
    for part in parsed.parts:
        check_units(part, str(parsed.latency_header))
        measured[part.rows.position.to_numpy()] = part.rows.latency_ms.replace(0, np.nan)
    answers = estimate_ops(context.bank, parsed)
    predicted, low, high = (answers[name].to_numpy() for name in ("predicted_ms", "low_ms", "high_ms"))
    comparisons = {"latency_ms": Comparison(measured, predicted, low, high)}
    _deliver(parsed.sheet, answers, list(answers.columns[:4]), comparisons, to)


def estimate_runs(context: Context, kind: str, path: Path, flags: dict[str, Any], to: Destination) -> None:
    """Answer the rows of a runs file. Flags fill what it lacks."""
    _answer_sheet(context, KINDS[kind], read_runs(path, flags, KINDS[kind]), flags, path.parent, to)


def estimate_table(context: Context, kind: str, cases: pd.DataFrame, flags: dict[str, Any], to: Destination) -> None:
    """The same for cases that a command made, such as every pairing of its comma lists."""
    sheet = Sheet("cases", cases.set_axis(pd.RangeIndex(1, len(cases) + 1)))
    _answer_sheet(context, KINDS[kind], sheet, flags, None, to)


def _answer_sheet(
    context: Context, kind: RunKind, sheet: Sheet, flags: dict[str, Any], folder: Path | None, to: Destination
) -> None:
    measured_columns(kind, sheet)  # a bad cell should stop the command before the long work
    answers = estimate_cases(context, kind, parse_cases(kind, sheet, flags, folder))
    comparisons = {}
    results = answers.select_dtypes("number").columns.tolist()
    for name, measured in measured_columns(kind, sheet, results).items():
        predicted, low, high = answers.reindex(columns=[name, f"{name}_low", f"{name}_high"]).to_numpy(dtype=float).T
        comparisons[name] = Comparison(measured, predicted, low, high)
    shown = [*kind.metrics[:4], *answers.columns.intersection(_COST_COLUMNS), "basis"]
    _deliver(sheet, answers, shown, comparisons, to)
