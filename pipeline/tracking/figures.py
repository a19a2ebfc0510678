"""The plots that go to MLflow."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def _axes(title: str, columns: int = 1, height: float = 5) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(6.5 * columns, height), dpi=90, layout="constrained")
    figure.suptitle(title)
    axes = [figure.add_subplot(1, columns, number + 1, axisbelow=True) for number in range(columns)]
    for each in axes:
        each.grid(alpha=0.3)
    return figure, axes


def predicted_against_measured(
    rows: pd.DataFrame, measured: str, predicted: str, by: str, unit: str, title: str
) -> Figure:
    figure, (axes,) = _axes(title)
    for name, group in rows.groupby(by):
        axes.scatter(
            group[measured], group[predicted], s=9 if len(rows) > 50 else 40, alpha=0.6, linewidths=0, label=str(name)
        )
    ends = [rows[measured].min(), rows[measured].max()]
    axes.plot(ends, ends, color="black", linewidth=0.8)
    scale = "log" if ends[1] > 10 * ends[0] else "linear"
    axes.set(xscale=scale, yscale=scale, xlabel=f"measured ({unit})", ylabel=f"predicted ({unit})")
    axes.minorticks_off()  # laying them out on a log scale takes most of a plot's time
    if rows[by].nunique() <= 10:
        axes.legend(title=by, fontsize="small", markerscale=1.5)
    return figure


def where_the_error_lies(held_out: pd.DataFrame, size_name: str, title: str) -> Figure:
    figure, axes = _axes(title, columns=3, height=4.5)
    error_pct = 100 * (held_out.predicted_ms / held_out.latency_ms - 1)
    reach = max(1.0, float(np.quantile(error_pct.abs(), 0.99)))
    labels = {"size": size_name, "latency_ms": "measured (ms)", "arithmetic_intensity": "FLOPs per byte"}
    for each, (column, label) in zip(axes, labels.items(), strict=True):
        each.scatter(held_out[column], error_pct, s=6, alpha=0.4, linewidths=0)
        each.axhline(0, color="black", linewidth=0.8)
        each.set(xscale="log", xlabel=label, ylabel="error (%)", ylim=(-reach, reach))
        each.minorticks_off()
    return figure


def bars(values: Mapping[str, float], label: str, title: str) -> Figure:
    ordered = dict(sorted(values.items(), key=lambda item: item[1])[-20:])
    figure, (axes,) = _axes(title, height=1.5 + 0.28 * len(ordered))
    axes.bar_label(axes.barh(list(ordered), list(ordered.values())), fmt="%.1f", padding=2)
    axes.set(xlabel=label, xmargin=0.1)
    return figure


def grouped_bars(rows: pd.DataFrame, groups: str, series: str, title: str) -> Figure:
    figure, (axes,) = _axes(title)
    table = rows.pivot_table(index=groups, columns=series, values="mean_error_pct")
    width = 0.8 / len(table.columns)
    for number, name in enumerate(table.columns):
        positions = np.arange(len(table)) + (number + 0.5) * width - 0.4
        axes.bar_label(axes.bar(positions, table[name], width, label=str(name)), fmt="%.0f", fontsize="x-small")
    axes.set_xticks(range(len(table)), table.index, rotation=30, ha="right")
    axes.set(ylabel="mean error (%)")
    axes.legend(title=series)
    return figure
