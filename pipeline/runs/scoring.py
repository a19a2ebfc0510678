"""Errors of model-level estimates against measured runs."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

_UNANSWERED_ERROR_PCT = 100.0


def run_errors(runs: pd.DataFrame, metrics: Iterable[str], prefix: str = "") -> dict[str, float]:
    """Compare `prefix + X` with `measured_X`. A run with no answer counts as a 100% error, outside its range."""
    errors: dict[str, float] = {}
    for metric in metrics:
        rows, name = runs[runs[f"measured_{metric}"].notna()], metric.removesuffix("_ms")
        measured = rows[f"measured_{metric}"]
        error_pct = (100 * (rows[prefix + metric] / measured - 1).abs()).fillna(_UNANSWERED_ERROR_PCT)
        errors |= {f"{name}_mean_pct": error_pct.mean(), f"{name}_median_pct": error_pct.median()}
        if f"{prefix}{metric}_low" in rows:
            inside = measured.between(rows[f"{prefix}{metric}_low"], rows[f"{prefix}{metric}_high"])
            errors[f"{name}_in_range_pct"] = 100 * inside.mean()
    return {name: round(float(value), 2) for name, value in errors.items()}
