"""Many cases at once: a table of flags in, the same rows with their estimates out."""

from __future__ import annotations

import difflib
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opcost.errors import DoesNotFitError, InputError, unknown_name
from opcost.estimate.cases import ServingCase, StepCase
from opcost.estimate.context import Context
from opcost.estimate.results import flat_result
from opcost.estimate.steady.batch import prepare
from opcost.estimate.steady.estimate import RANGED_METRICS, evaluate
from opcost.estimate.step import estimate_step
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.estimate import estimate_training
from opcost.features.files.bench_results import read_bench_results
from opcost.features.files.sheet import Sheet, header_key
from opcost.features.files.tabular import read_sheet
from opcost.features.progress import progress
from opcost.models.grid import chunks_of
from opcost.models.ranges import Basis

CASES: dict[str, Any] = {"step": StepCase, "serving": ServingCase, "training": TrainingCase}
METRICS = {
    "step": ("prefill_ms", "decode_ms"),
    "serving": RANGED_METRICS,
    "training": ("tokens_per_s", "step_ms", "mfu", "peak_memory_gb"),
}
_WORKLOAD = ("batch", "concurrency", "input_len", "output_len", "seq_len", "micro_batch")
_SERVING_CHUNK = 20_000
_ALIASES = {"isl": "input_len", "osl": "output_len", "batch_size": "batch", "max_concurrency": "concurrency"}
_TRUTH = dict.fromkeys(("true", "yes", "y", "1", "1.0", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "0", "0.0", "off"), False
)
_logger = logging.getLogger(__name__)
RUN_HEADERS = {field.name for case in CASES.values() for field in fields(case)} | set(_ALIASES)


def read_runs(path: Path, flags: Mapping[str, Any]) -> Sheet:
    """A table of cases, or a benchmark's result file. `flags` are those given on the command line."""
    results = read_bench_results(path)
    sheet = results or read_sheet(path, RUN_HEADERS)
    for reason, rows in sheet.skipped.items():
        _logger.warning("%s: skipped: %s (%d row%s).", path, reason, rows, "s" * (rows > 1))
    if results is None:
        return sheet
    # A result file names the model as the server knew it, often by a path, and a sweep's GPU may be unknown to us.
    cells = sheet.cells.assign(**{name: str(flags[name]) for name in ("model", "gpu") if flags.get(name)})
    needed = ("model", "gpu", "engine") if "measured_tpot_ms" in cells else ("model", "gpu", "precision")
    for name in needed:
        if not flags.get(name) and (name not in cells or cells[name].isna().any()):
            why = " ('backend' is the client's protocol)" if name == "engine" else ""
            raise InputError(f"{path}: the file does not say which {name} was used{why}; give --{name}.")
    return replace(sheet, cells=cells)


def _per_row(sheet: Sheet, header: str, parse: Callable[[Sheet], Sequence[Any]]) -> list[Any]:
    """Parse a column. A bad cell becomes its error, by halving until it is alone."""
    try:
        return list(parse(sheet))
    except InputError as error:
        if len(sheet.cells) == 1:
            return [error]
    first = np.arange(len(sheet.cells)) < len(sheet.cells) // 2
    narrow = Sheet(sheet.origin, sheet.cells[[header]])
    return _per_row(narrow.select(first), header, parse) + _per_row(narrow.select(~first), header, parse)


def _truth(label: str) -> str:
    if label.lower() not in _TRUTH:
        raise InputError(f"'{label}' is neither true nor false")
    return label.lower()


def _column(sheet: Sheet, header: str, name: str, annotation: str, folder: Path | None) -> list[Any]:
    """One value per row: None for a blank cell, or an InputError."""

    def locate(label: str) -> str:
        return str(folder / label) if folder and os.path.exists(folder / label) else label  # noqa: PTH110

    def parse(part: Sheet) -> Sequence[Any]:
        if annotation.startswith(("int", "float")):
            kind = int if annotation.startswith("int") else float
            return [None if math.isnan(x) else kind(x) for x in part.numbers(header, whole=kind is int).tolist()]
        if annotation == "bool":
            return [_TRUTH.get(label) for label in part.labels(header, _truth)]
        if name in ("sharding", "recompute"):  # here `none` is a value, not a blank
            return [str(cell).strip().lower() or None for cell in part.cells[header].fillna("")]
        return [label or None for label in part.labels(header, locate if "Path" in annotation else str.lower).tolist()]

    return _per_row(sheet, header, parse)


def _point_out_defaults(sheet: Sheet, absent: list[str]) -> None:
    """A misspelt column would otherwise pass through while its default decides the answer."""
    others = [key for key in map(header_key, sheet.cells.columns) if key not in RUN_HEADERS]
    for name in absent:
        if similar := difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            _logger.warning("%s: the column '%s' is not read. Did you mean '%s'?", sheet.origin, similar[0], name)
        elif name in _WORKLOAD:
            _logger.warning("%s: no column or flag gives %s, so its default applies.", sheet.origin, name)


def parse_cases(kind: str, sheet: Sheet, defaults: Mapping[str, Any], folder: Path | None = None) -> list[Any]:
    """One case or InputError per row. `defaults` fill absent columns and blank cells; paths start at `folder`."""
    annotations = {field.name: str(field.type) for field in fields(CASES[kind])}
    aliases = {name: name for name in annotations} | {k: v for k, v in _ALIASES.items() if v in annotations}
    headers = sheet.headers(aliases)
    for name in defaults.keys() - RUN_HEADERS:
        raise unknown_name("argument", name, annotations)
    defaults = {name: value for name, value in defaults.items() if value is not None and name in annotations}
    for name in ("model", "gpu"):
        if name not in headers and name not in defaults:
            raise InputError(f"{sheet.origin}: the column '{name}' is missing; add it, or give it on the command line.")
    if folder is not None:
        _point_out_defaults(sheet, [name for name in annotations if name not in headers and name not in defaults])
    columns = {name: _column(sheet, header, name, annotations[name], folder) for name, header in headers.items()}
    cases = []
    for values in zip(*columns.values(), strict=True) if columns else [()] * len(sheet.cells):
        given = defaults | {name: value for name, value in zip(columns, values, strict=True) if value is not None}
        try:
            cases.append(_build_case(kind, given))
        except InputError as error:
            cases.append(error)
    return cases


def _build_case(kind: str, given: dict[str, Any]) -> Any:
    for value in given.values():
        if type(value) is InputError:
            raise value
    if "model" not in given or "gpu" not in given:
        raise InputError(f"the cell '{'gpu' if 'model' in given else 'model'}' is blank.")
    return CASES[kind](**given)


def _one_by_one(context: Context, kind: str, cases: list[Any]) -> pd.DataFrame:
    estimate: Any = estimate_step if kind == "step" else estimate_training
    rows = []
    for case in progress(cases, len(cases), "Estimating"):
        try:
            rows.append({"error": str(case)} if isinstance(case, InputError) else flat_result(estimate(context, case)))
        except (InputError, DoesNotFitError) as error:
            rows.append({"error": str(error)})
    return pd.DataFrame(rows)


def _serving_chunk(context: Context, cases: list[Any]) -> pd.DataFrame:
    valid = np.flatnonzero([not isinstance(case, InputError) for case in cases])
    batch, failures = prepare(context, [cases[position] for position in valid])
    errors = [str(case) if isinstance(case, InputError) else None for case in cases]
    for position, failure in failures.items():
        errors[valid[position]] = str(failure)
    answers = pd.DataFrame()
    if batch is not None:
        answers = pd.DataFrame(evaluate(batch)[0], index=valid[batch.positions])
        answers["basis"] = np.array([basis.label for basis in Basis])[answers.basis.to_numpy()]
    return answers.reindex(range(len(cases))).assign(error=pd.array(errors, dtype="str"))


def estimate_cases(context: Context, kind: str, cases: list[Any]) -> pd.DataFrame:
    """One row per case. A row with no answer has an `error` and no numbers."""
    if kind == "serving":
        parts = chunks_of(max(len(cases), 1), _SERVING_CHUNK)
        chunks = [_serving_chunk(context, cases[part]) for part in progress(parts, len(parts), "Estimating")]
        answers = pd.concat(chunks, ignore_index=True)
    else:
        answers = _one_by_one(context, kind, cases)
    always = [name + end for name in METRICS[kind] for end in ("", "_low", "_high")]
    others = [name for name in answers if name not in (*always, "basis", "error")]
    return answers.reindex(columns=[*always, *others, "basis", "error"])


def join_answers(cells: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """The given columns, then the answers. A given column with an answer's name is kept under another."""
    renamed, taken = {}, {*cells.columns, *answers.columns}
    earlier_output = "basis" in cells
    for name in cells.columns.intersection(answers.columns):
        renamed[name] = f"given_{name}" if earlier_output or name == "error" else f"measured_{name}"
        while renamed[name] in taken:
            renamed[name] = f"given_{renamed[name]}"
    return pd.concat([cells.rename(columns=renamed), answers.set_axis(cells.index)], axis=1)


def measured_columns(kind: str, sheet: Sheet) -> dict[str, Any]:
    """Measurements by metric, from columns such as `measured_tpot_ms`, or `tpot_ms` in a file that we did not write."""
    headers = {header_key(header): header for header in sheet.cells.columns}
    found = {}
    for metric in METRICS[kind]:
        header = headers.get(f"measured_{metric}") or (None if "basis" in headers else headers.get(metric))
        if header:
            values = sheet.numbers(header)
            found[metric] = np.where(values > 0, values, np.nan)
    return found
