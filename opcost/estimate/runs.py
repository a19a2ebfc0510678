"""Many cases at once: a table of flags in, the same rows with their estimates out."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opcost.errors import DoesNotFitError, InputError, unknown_name
from opcost.estimate.case_table import build_cases, read_column, settings_of
from opcost.estimate.cases import ServingCase, StepCase, check_choice
from opcost.estimate.context import Context
from opcost.estimate.results import Estimate, flat_result
from opcost.estimate.steady.batch import prepare
from opcost.estimate.steady.estimate import evaluate
from opcost.estimate.steady.ranges import RANGED_METRICS
from opcost.estimate.step import estimate_step
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.estimate import estimate_training
from opcost.features.files.bench_results import read_bench_results
from opcost.features.files.sheet import Sheet, header_key
from opcost.features.files.tabular import read_sheet
from opcost.features.ops.declaration import Floats
from opcost.features.progress import progress
from opcost.models.grid import chunks_of
from opcost.models.ranges import Basis

_WORKLOAD = ("batch", "concurrency", "input_len", "output_len", "seq_len", "micro_batch")
_SERVING_CHUNK = 20_000
_ALIASES = {"isl": "input_len", "osl": "output_len", "batch_size": "batch", "max_concurrency": "concurrency"}
_logger = logging.getLogger(__name__)

Answerer = Callable[[Context, Sequence[Any]], pd.DataFrame]


@dataclass(frozen=True)
class RunKind:
    """What a table of runs needs to know about one estimator."""

    # A dataclass whose fields are the flags, and so the columns.
    case: type
    # The results that have ranges. They lead the output, and the terminal lists the first four.
    metrics: tuple[str, ...]
    # One row of results for each case, in order. A case with no answer has only an `error`.
    answer: Answerer


def one_by_one(estimate: Callable[[Context, Any], Estimate]) -> Answerer:
    """The `answer` of an estimator that takes one case at a time."""

    def answer(context: Context, cases: Sequence[Any]) -> pd.DataFrame:
        rows = []
        for case in progress(cases, len(cases), "Estimating"):
            try:
                rows.append(flat_result(estimate(context, case)))
            except (InputError, DoesNotFitError) as error:
                rows.append({"error": str(error)})
        return pd.DataFrame(rows)

    return answer


def _serving_chunk(context: Context, cases: Sequence[ServingCase]) -> pd.DataFrame:
    batch, failures = prepare(context, cases)
    answers = pd.DataFrame()
    if batch is not None:
        answers = pd.DataFrame(evaluate(batch)[0], index=batch.positions)
        answers["basis"] = np.array([basis.label for basis in Basis])[answers.basis.to_numpy()]
    errors = [str(failures[position]) if position in failures else None for position in range(len(cases))]
    return answers.reindex(range(len(cases))).assign(error=pd.array(errors, dtype="str"))


def _answer_serving(context: Context, cases: Sequence[ServingCase]) -> pd.DataFrame:
    parts = chunks_of(max(len(cases), 1), _SERVING_CHUNK)
    chunks = [_serving_chunk(context, cases[part]) for part in progress(parts, len(parts), "Estimating")]
    return pd.concat(chunks, ignore_index=True)


KINDS = {
    "step": RunKind(StepCase, ("prefill_ms", "decode_ms"), one_by_one(estimate_step)),
    "serving": RunKind(ServingCase, RANGED_METRICS, _answer_serving),
    "training": RunKind(
        TrainingCase, ("tokens_per_s", "step_ms", "mfu", "peak_memory_gb"), one_by_one(estimate_training)
    ),
}
CASES = {name: kind.case for name, kind in KINDS.items()}
RUN_HEADERS = {name for kind in KINDS.values() for name in settings_of(kind.case)} | set(_ALIASES)


def run_kind(kind: RunKind | str) -> RunKind:
    """A kind, or the name of one in KINDS."""
    if isinstance(kind, RunKind):
        return kind
    check_choice("kind", kind, KINDS)
    return KINDS[kind]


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


def _point_out_defaults(sheet: Sheet, absent: list[str]) -> None:
    """A misspelt column would otherwise pass through while its default decides the answer."""
    others = [key for key in map(header_key, sheet.cells.columns) if key not in RUN_HEADERS]
    for name in absent:
        if similar := difflib.get_close_matches(name, others, n=1, cutoff=0.8):
            _logger.warning("%s: the column '%s' is not read. Did you mean '%s'?", sheet.origin, similar[0], name)
        elif name in _WORKLOAD:
            _logger.warning("%s: no column or flag gives %s, so its default applies.", sheet.origin, name)


def parse_cases(
    kind: RunKind | str, sheet: Sheet, defaults: Mapping[str, Any], folder: Path | None = None
) -> list[Any]:
    """One case or InputError per row. `defaults` fill absent columns and blank cells; paths start at `folder`."""
    case = run_kind(kind).case
    settings = settings_of(case)
    aliases = {name: name for name in settings} | {alias: name for alias, name in _ALIASES.items() if name in settings}
    headers = sheet.headers(aliases)
    if unknown := sorted(defaults.keys() - RUN_HEADERS - settings.keys()):
        raise unknown_name("argument", unknown[0], settings)
    defaults = {name: value for name, value in defaults.items() if value is not None and name in settings}
    for name in ("model", "gpu"):
        if name not in headers and name not in defaults:
            raise InputError(f"{sheet.origin}: the column '{name}' is missing; add it, or give it on the command line.")
    if folder is not None:
        _point_out_defaults(sheet, [name for name in settings if name not in headers and name not in defaults])
    columns = {name: read_column(sheet, header, settings[name], folder) for name, header in headers.items()}
    return build_cases(case, columns, defaults, len(sheet.cells))


def estimate_cases(context: Context, kind: RunKind | str, cases: Sequence[Any]) -> pd.DataFrame:
    """One row per case or InputError. A row with no answer has an `error` and no numbers."""
    kind = run_kind(kind)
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
        renamed[name] = f"given_{name}" if earlier_output or name == "error" else f"measured_{name}"
        while renamed[name] in taken:
            renamed[name] = f"given_{renamed[name]}"
    return pd.concat([cells.rename(columns=renamed), answers.set_axis(cells.index)], axis=1)


def measured_columns(kind: RunKind | str, sheet: Sheet, others: Sequence[str] = ()) -> dict[str, Floats]:
    """Measurements of the kind's metrics and of `others`, from columns such as `measured_tpot_ms`.

    In a file that opcost did not write, a metric's bare name counts too.
    """
    metrics = run_kind(kind).metrics
    headers = {header_key(header): header for header in sheet.cells.columns}
    found = {}
    for name in dict.fromkeys((*metrics, *others)):
        header = headers.get(f"measured_{name}")
        if header is None and name in metrics and "basis" not in headers:
            header = headers.get(name)
        if header is not None:
            values = sheet.numbers(header)
            found[name] = np.where(values > 0, values, np.nan)
    return found
