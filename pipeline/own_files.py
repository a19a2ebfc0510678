"""The files of `data.add`, told apart into op tables and measured runs."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from opcost.files.op_tables.columns import KNOWN_HEADERS
from opcost.files.results.detect import read_results
from opcost.files.sheet import header_key
from opcost.files.tabular import find_files, parse_sheet
from opcost.files.text import read_bytes
from opcost.pipeline.config import Data
from opcost.pipeline.runs.calibration_runs import read_measured_runs
from opcost.pipeline.runs.kept_runs import CALIBRATED_METRICS
from opcost.spec.fields import plain_values

_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".json", ".jsonl", ".xlsx", ".log", ".out")
_SOURCE = "yours"


def _holds_runs(path: Path) -> bool:
    """Runs name a model or come from a benchmark tool, and op rows do neither."""
    content = read_bytes(path)
    if read_results(content, path):
        return True
    return "model" in map(header_key, parse_sheet(content, path, {*KNOWN_HEADERS, "model"}).cells.columns)


def added_files(data: Data, *, runs: bool) -> list[Path]:
    return [file for file in find_files(map(Path, data.add), _SUFFIXES)[0] if _holds_runs(file) == runs]


def added_runs(data: Data) -> dict[str, pd.DataFrame]:
    """By what they would calibrate, with flags and measurements as columns."""
    files = [file.resolve() for file in added_files(data, runs=True)]
    flags = {name: value for name, value in (("gpu", data.gpu), ("engine", data.engine)) if value}
    tables = {}
    for purpose, runs in (read_measured_runs(files, flags) if files else {}).items():
        measured = [f"measured_{metric}" for metric in CALIBRATED_METRICS[purpose]]
        rows = [
            plain_values(run.case.given(["engine"])) | dict(zip(measured, run.measured, strict=True)) for run in runs
        ]
        tables[purpose] = pd.DataFrame(rows).assign(source=_SOURCE, assumed="")
    return tables
