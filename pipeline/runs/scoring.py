"""Errors of model-level estimates against measured runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import SupportsFloat

import numpy as np
import pandas as pd

from opcost.pipeline.runs.conformal import interval_score

_UNANSWERED_ERROR_PCT = 100.0


def run_errors(runs: pd.DataFrame, metrics: Iterable[str]) -> dict[str, float]:
    """Compare `X` with `measured_X`. A run with no answer counts as a 100% error, outside its range.

    A width is the median of the high end over the low one.
    """
    errors: dict[str, SupportsFloat] = {}
    for metric in metrics:
        rows, name = runs[runs[f"measured_{metric}"].notna()], metric.removesuffix("_ms")
        measured = rows[f"measured_{metric}"]
        if rows.empty:
            continue
        error_pct = (100 * (rows[metric] / measured - 1).abs()).fillna(_UNANSWERED_ERROR_PCT)
        errors |= {f"{name}_mean_pct": error_pct.mean(), f"{name}_median_pct": error_pct.median()}
        if f"{metric}_low" in rows:
            inside = measured.between(rows[f"{metric}_low"], rows[f"{metric}_high"])
            errors[f"{name}_in_range_pct"] = 100 * inside.mean()
            error, below, above = (
                np.log(each / rows[metric]) for each in (measured, rows[f"{metric}_low"], rows[f"{metric}_high"])
            )
            errors[f"{name}_width"] = np.exp((above - below).median())
            errors[f"{name}_interval_score"] = np.nanmean(interval_score(error, -below, above))
    return {name: round(float(value), 2) for name, value in errors.items()}
