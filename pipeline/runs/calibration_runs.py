"""A user's measured serving and training runs, read from their files."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opcost.errors import InputError
from opcost.estimate.runs import measured_columns, parse_cases, read_runs
from opcost.features.files.tabular import find_files

_RESULT_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx")
CALIBRATED_METRICS = {"serving": ("tpot_ms", "ttft_ms"), "training": ("tokens_per_s", "peak_memory_gb")}
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    place: str
    case: Any
    measured: tuple[float, float]  # in the order of CALIBRATED_METRICS; NaN where absent


def read_measured_runs(paths: Sequence[Path], flags: Mapping[str, Any]) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = defaultdict(list)
    for path in find_files(paths, _RESULT_SUFFIXES)[0]:
        sheet, before = read_runs(path, flags), sum(map(len, runs.values()))
        for kind, metrics in CALIBRATED_METRICS.items():
            columns = measured_columns(kind, sheet)
            values = np.column_stack([columns.get(name, np.full(len(sheet.cells), np.nan)) for name in metrics])
            if np.isnan(values).all():
                continue
            for row, case, pair in zip(
                sheet.cells.index, parse_cases(kind, sheet, flags, path.parent), values, strict=True
            ):
                if isinstance(case, InputError):
                    raise InputError(str(case) if str(path) in str(case) else f"{path}, row {row}: {case}")
                if np.isnan(pair).all():
                    _logger.warning("%s, row %s: skipped, since it has no measurement.", path, row)
                else:
                    runs[kind].append(Run(f"{path}, row {row}", case, (pair[0], pair[1])))
        if sum(map(len, runs.values())) == before:
            names = ", ".join(f"measured_{name}" for metrics in CALIBRATED_METRICS.values() for name in metrics)
            raise InputError(f"{path}: it holds no measurements. Expected a column among {names}.")
    return runs
