"""Which plots a run gets. Every title names the rows that the model had not seen, or says that it had."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from opcost.features.ops import OPS
from opcost.pipeline.tracking import figures
from opcost.pipeline.workspace import Workspace

Plots = Iterator[tuple[str, Figure]]
_RANDOM_SPLIT = "the random split (20% of the shapes hidden)"
_MAX_POINTS = 6000
_MAX_PLOTS_PER_TABLE = 3
# The first of these columns that a table of scored runs has colours its points.
_GROUP_COLUMNS = ("family", "source", "stack", "engine", "gpu")
_NOT_RESULTS = ("public", "features", "runs")


def _op_scatter(held_out: pd.DataFrame, group: pd.Series, title: str) -> Figure:
    predicted = held_out.predicted_ms.rename("latency_ms")
    return figures.predicted_against_measured(held_out.latency_ms, predicted, group, title)


def op_plots(op: str, held_out: pd.DataFrame, splits: pd.DataFrame, importances: Mapping[str, float]) -> Plots:
    """`held_out` and `splits` hold this op's rows only."""
    title = f"{op}: {_RANDOM_SPLIT}\nA sample of {len(held_out):,} hidden rows"
    if len(held_out):
        yield "predicted_against_measured", _op_scatter(held_out, held_out.table.str.removeprefix(f"{op}/"), title)
        yield "where_the_error_lies", figures.where_the_error_lies(held_out, OPS[op].sizes[-1], title)
    if len(splits):
        yield (
            "error_by_split",
            figures.grouped_bars(splits, "split", "model", f"{op}: error on each split's hidden rows"),
        )
    shares_pct = {feature: 100 * share for feature, share in importances.items() if share > 0}
    if shares_pct:
        yield (
            "feature_importance",
            figures.bars(shares_pct, "share of the trees' gain (%)", f"{op}: feature importance"),
        )


def overview_plots(held_out: pd.DataFrame, splits: pd.DataFrame, transfer: pd.DataFrame) -> Plots:
    if len(held_out):
        rows = held_out.iloc[:: 1 + len(held_out) // _MAX_POINTS]
        yield "ops_random_split", _op_scatter(rows, rows.op, f"All ops: a sample of {_RANDOM_SPLIT}")
    if len(splits):
        title = "Error on each split's hidden rows, averaged over ops"
        yield "ops_by_split", figures.grouped_bars(splits, "split", "model", title)
    if len(transfer):
        for op, rows in transfer.groupby("op"):
            title = f"{op}: error with the GPU left out"
            yield f"left_out_gpu/{op}", figures.grouped_bars(rows, "gpu", "own_rows", title)


def result_tables(workspace: Workspace) -> list[Path]:
    """Every CSV file that a stage wrote as its result."""
    folders = [folder for folder in workspace.stage_folders() if folder.name not in _NOT_RESULTS]
    return [file for folder in folders for file in sorted(folder.glob("*.csv"))]


def scored_run_plots(file: Path) -> Plots:
    """Predicted against measured, for the pairs of columns `X` and `measured_X`."""
    runs = pd.read_csv(file, low_memory=False)
    stage = file.parent.name.removeprefix("score_")
    split = file.stem.replace("_", " ")
    groups = [runs[name] for name in _GROUP_COLUMNS if name in runs]
    group = groups[0] if groups else pd.Series("", index=runs.index)
    numbers = runs.select_dtypes("number")
    pairs = [name for name in numbers.columns if f"measured_{name}" in numbers]
    for name in pairs[:_MAX_PLOTS_PER_TABLE]:
        known = (runs[name] > 0) & (runs[f"measured_{name}"] > 0)
        if known.any():
            title = f"{stage}: {name}, {split} ({known.sum():,} runs)"
            measured = runs[f"measured_{name}"][known]
            figure = figures.predicted_against_measured(measured, runs[name][known], group[known], title)
            yield f"{stage}/{file.stem}_{name}", figure


def serving_plots(file: Path) -> Plots:
    if not file.exists():
        return
    runs = pd.read_csv(file, low_memory=False)
    error_pct = 100 * (runs.tpot_ms / runs.measured_tpot_ms - 1).abs()
    for column in ("model", "gpu", "engine"):
        medians = {str(name): each for name, each in error_pct.groupby(runs[column]).median().dropna().items()}
        title = f"TPOT or step time by {column}, family left out"
        yield f"engines/tpot_by_{column}", figures.bars(medians, "median error (%)", title)
