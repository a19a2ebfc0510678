"""Rows of scores as the nested means that DVC and MLflow show."""

from __future__ import annotations

from typing import Any

import pandas as pd


def nested_means(rows: pd.DataFrame, keys: list[str], column: str) -> dict[str, Any]:
    """The column's mean for each group, in one level of dictionaries a key."""
    groups = rows[rows[column].notna()].groupby(keys[0])
    if len(keys) == 1:
        return {str(name): round(float(group[column].mean()), 2) for name, group in groups}
    return {str(name): nested_means(group, keys[1:], column) for name, group in groups}


def split_metrics(splits: pd.DataFrame, model: str) -> dict[str, Any]:
    """`vs_baseline_pct` is the model's error as a percentage of a baseline's: under 100, the model is better."""
    ours = splits[splits.model == model]
    error_pct = nested_means(ours, ["split"], "mean_error_pct")
    baselines = nested_means(splits[splits.model != model], ["model", "split"], "mean_error_pct")
    relative = {
        name: {split: round(100 * error_pct[split] / theirs, 1) for split, theirs in by_split.items() if theirs > 0}
        for name, by_split in baselines.items()
    }
    return {
        "split_error_pct": error_pct,
        "baseline_error_pct": baselines,
        "vs_baseline_pct": relative,
        "in_range_pct": nested_means(ours, ["split"], "in_range_pct"),
    }
