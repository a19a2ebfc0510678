"""Many cases at once: a table of flags in, the same rows with their estimates out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from opcost.cases.cells import build_cases, read_columns
from opcost.cases.columns import measurement_names, point_out_columns, read_measurements, setting_headers
from opcost.cases.from_results import results_sheet
from opcost.context import Context
from opcost.errors import InputError, unknown_name
from opcost.features.ops.declaration import Floats
from opcost.files.results.detect import read_results
from opcost.files.results.record import UnusableFileError
from opcost.files.sheet import Sheet, header_key
from opcost.files.tabular import parse_sheet
from opcost.files.text import read_bytes
from opcost.serving.steady.ranges import RANGED_METRICS
from opcost.spec.cases import ALL_FLAGS, FLAG_BY_OPTION
from opcost.spec.fields import Spec

STEP_METRICS = ("prefill_ms", "decode_ms")
TRAINING_METRICS = ("tokens_per_s", "step_ms", "mfu", "peak_memory_gb")
_logger = logging.getLogger(__name__)

Answerer = Callable[[Context, Sequence[Any]], pd.DataFrame]


@dataclass(frozen=True)
class RunKind:
    """What a table of runs needs to know about one estimator."""

    # A dataclass whose fields are the flags, and so the columns.
    case: type[Spec]
    # The results that have ranges. They lead the output, and the terminal lists the first four.
    metrics: tuple[str, ...]
    # One row of results for each case, in order. A case with no answer has only an `error`.
    answer: Answerer


_ALL_METRICS = (*STEP_METRICS, *RANGED_METRICS, *TRAINING_METRICS)


def _known_headers(kind: RunKind) -> set[str]:
    measurements = {name for metric in kind.metrics for name in measurement_names(metric, bare=True)}
    measurements |= {f"measured_{metric}" for metric in _ALL_METRICS}
    return ALL_FLAGS.keys() | FLAG_BY_OPTION.keys() | measurements


def read_case_table(content: bytes, path: Path, kind: RunKind) -> Sheet:
    sheet = parse_sheet(content, path, _known_headers(kind))
    if not _known_headers(kind).intersection(map(header_key, sheet.cells.columns)):
        found = ", ".join(map(str, sheet.cells.columns[:6]))
        raise UnusableFileError(
            f"{path}: it is neither a table of cases nor a result that opcost knows; it holds {found}."
        )
    return sheet


def report_skipped(sheet: Sheet) -> None:
    for reason, rows in sheet.skipped.items():
        _logger.warning("%s: skipped: %s (%d row%s).", sheet.origin, reason, rows, "s" if rows > 1 else "")


def read_runs(path: Path, flags: Mapping[str, Any], kind: RunKind) -> Sheet:
    """A table of cases, or a tool's results as one. `flags` are those given on the command line."""
    content = read_bytes(path)
    results = read_results(content, path)
    if results is None:
        sheet = read_case_table(content, path, kind)
    else:
        sheet = results_sheet(results, path, flags, kind.case.FLAGS)
    report_skipped(sheet)
    return sheet


def parse_cases(kind: RunKind, sheet: Sheet, defaults: Mapping[str, Any], folder: Path | None = None) -> list[Any]:
    """One case or InputError per row. `defaults` fill absent columns and blank cells; paths start at `folder`."""
    case = kind.case
    settings = case.FLAGS
    headers = setting_headers(sheet, settings)
    if unknown := sorted(defaults.keys() - ALL_FLAGS.keys()):
        raise unknown_name("argument", unknown[0], settings)
    defaults = {name: value for name, value in defaults.items() if value is not None and name in settings}
    for name in ("model", "gpu"):
        if name not in headers and name not in defaults:
            raise InputError(f"{sheet.origin}: the column '{name}' is missing; add it, or give it on the command line.")
    point_out_columns(sheet, settings, headers, defaults, from_file=folder is not None)
    return build_cases(case, read_columns(sheet, headers, settings, folder), defaults, len(sheet.cells))


def estimate_cases(context: Context, kind: RunKind, cases: Sequence[Any]) -> pd.DataFrame:
    """One row per case or InputError. A row with no answer has an `error` and no numbers."""
    valid = [position for position, case in enumerate(cases) if not isinstance(case, InputError)]
    answers = kind.answer(context, [cases[position] for position in valid]).set_axis(valid)
    leading = [name + end for name in kind.metrics for end in ("", "_low", "_high")]
    others = [name for name in answers if name not in (*leading, "basis", "error")]
    answers = answers.reindex(index=range(len(cases)), columns=[*leading, *others, "basis", "error"])
    if len(valid) == len(cases):
        return answers
    errors = [
        str(case) if isinstance(case, InputError) else error
        for case, error in zip(cases, answers["error"].tolist(), strict=True)
    ]
    return answers.assign(error=pd.array(errors, dtype="str"))


def join_answers(cells: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """The given columns, then the answers. A given column with an answer's name is kept under another."""
    renamed, taken = {}, {*cells.columns, *answers.columns}
    earlier_output = "basis" in cells
    for name in cells.columns.intersection(answers.columns):
        is_measurement = not earlier_output and name not in ("error", "kv_cache_tokens")
        renamed[name] = f"measured_{name}" if is_measurement else f"given_{name}"
        while renamed[name] in taken:
            renamed[name] = f"given_{renamed[name]}"
    return pd.concat([cells.rename(columns=renamed), answers.set_axis(cells.index)], axis=1)


def measured_columns(kind: RunKind, sheet: Sheet, others: Sequence[str] = ()) -> dict[str, Floats]:
    """Measurements of the kind's metrics and of `others`, from columns such as `measured_tpot_ms`.

    In a file that opcost did not write, a metric's bare name counts too.
    """
    return read_measurements(sheet, kind.metrics, others)
