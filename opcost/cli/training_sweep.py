"""Training estimates for every pairing of some flags' values."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from opcost.cli.output import Destination
from opcost.context import Context
from opcost.errors import DoesNotFitError, InputError
from opcost.progress import progress
from opcost.report.page import Page, Table, number
from opcost.report.training_pages import show
from opcost.results import flat_result
from opcost.training.case import TrainingCase
from opcost.training.estimate import estimate_training

_METRICS = ("tokens_per_s", "step_ms", "mfu", "peak_memory_gb", "device_memory_gb", "days", "gpu_hours", "cost")


def _remark(row: Mapping[str, Any]) -> str:
    if "error" not in row:
        return f"{number(row['tokens_per_s_low'])} to {number(row['tokens_per_s_high'])}"
    too_large = re.search(r"does not fit in memory: [^(]*GB", row["error"])
    return too_large[0] if too_large else str(row["error"])


def estimate_sweep(context: Context, flags: dict[str, Any], points: list[dict[str, Any]], to: Destination) -> None:
    """A point with no answer says why, and the rest go on."""
    rows = []
    failures = []
    for point in progress(points, len(points), "Estimating"):
        try:
            rows.append(point | flat_result(estimate_training(context, TrainingCase(**flags | point))))
        except (InputError, DoesNotFitError) as error:
            failures.append(error)
            rows.append(point | {"error": str(error)})
    if len(failures) == len(points):
        raise failures[0]
    swept = list(points[0])
    metrics = [name for name in _METRICS if any(name in row for row in rows)]
    cells = [
        [*(str(row[name]) for name in swept), *(number(row.get(name)) for name in metrics), _remark(row)]
        for row in rows
    ]
    table = Table("", [*swept, *metrics, "90% range of tokens/s"], cells, 0)
    shared = {name: value for name, value in flags.items() if name not in swept}
    show(to, Page(f"{flags['model']} on {flags['gpu']}", [table]), {"inputs": shared, "rows": rows}, rows)
