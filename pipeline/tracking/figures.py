"""The kinds of plot that go to MLflow. Each is narrow, since the artifact pane scales it down to fit."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

_PALETTE = [to_hex(colormaps["tab10"](number)) for number in range(10)]
# These keep their colour whichever of them a run compares.
_FIXED_COLOURS = dict(zip(("boosted", "forest", "lightgbm", "roofline"), _PALETTE, strict=False))
_MAX_BARS = 20
_SHOWN_QUANTILE = 0.99


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour follows from its name, so it stays from run to run unless two names in one plot want the same."""
    chosen = {name: _FIXED_COLOURS[name] for name in names if name in _FIXED_COLOURS}
    reserved = set(_FIXED_COLOURS.values()) if chosen else set()
    for name in sorted(set(names) - chosen.keys()):
        start = zlib.crc32(name.encode()) % len(_PALETTE)
        preferred = _PALETTE[start:] + _PALETTE[:start]
        free = [colour for colour in preferred if colour not in reserved and colour not in chosen.values()]
        chosen[name] = (free or preferred)[0]
    return chosen


def _axes(title: str, rows: int = 1, height: float = 5) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7, height), dpi=90, layout="constrained")
    figure.suptitle(title)
    axes = [figure.add_subplot(rows, 1, number + 1, axisbelow=True) for number in range(rows)]
    for each in axes:
        each.grid(alpha=0.3)
    return figure, axes


def predicted_against_measured(measured: pd.Series, predicted: pd.Series, group: pd.Series, title: str) -> Figure:
    """The axes are named after `predicted`, and the legend after `group`."""
    figure, (axes,) = _axes(title)
    labels = group.astype(str).fillna("")
    colour = colours(list(labels.unique()))
    dot_size = 9 if len(measured) > 50 else 40
    for name in sorted(colour):
        rows = labels == name
        axes.scatter(measured[rows], predicted[rows], dot_size, colour[name], alpha=0.6, linewidths=0, label=name)
    ends = [measured.min(), measured.max()]
    axes.plot(ends, ends, color="black", linewidth=0.8)
    scale = "log" if ends[1] > 10 * ends[0] > 0 else "linear"
    axes.set(xscale=scale, yscale=scale, xlabel=f"measured {predicted.name}", ylabel=f"predicted {predicted.name}")
    if scale == "log" and ends[1] < 1000 * ends[0]:
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.minorticks_off()  # laying them out on a log scale takes most of a plot's time
    if 1 < len(colour) <= len(_PALETTE):
        axes.legend(title=str(group.name), fontsize="small", markerscale=1.5, loc="upper left")
    return figure


def where_the_error_lies(held_out: pd.DataFrame, size_name: str, title: str) -> Figure:
    """The worst rows would flatten the rest, so they are drawn at the edge, and the title says how many they are."""
    error_pct = 100 * (held_out.predicted_ms / held_out.latency_ms - 1)
    reach_pct = max(1.0, float(np.ceil(np.quantile(error_pct.abs(), _SHOWN_QUANTILE))))
    far = error_pct.abs() > reach_pct
    if far.any():
        title += f"\nRed, at the edge: {far.sum()} of {len(far)} rows past {reach_pct:.0f}%"
        title += f", up to {error_pct.abs().max():.0f}%"
    figure, axes = _axes(title, rows=3, height=6)
    labels = {"size": size_name, "latency_ms": "measured latency_ms", "arithmetic_intensity": "FLOPs per byte"}
    for each, (column, label) in zip(axes, labels.items(), strict=True):
        each.scatter(held_out[column][~far], error_pct[~far], s=6, alpha=0.4, linewidths=0)
        each.scatter(held_out[column][far], error_pct[far].clip(-reach_pct, reach_pct), s=18, color="red", marker="x")
        each.axhline(0, color="black", linewidth=0.8)
        each.set(xscale="log", xlabel=label, ylabel="error (%)", ylim=(-1.1 * reach_pct, 1.1 * reach_pct))
        each.minorticks_off()
    return figure


def bars(values: Mapping[str, float], label: str, title: str) -> Figure:
    largest = dict(sorted(values.items(), key=lambda item: item[1])[-_MAX_BARS:])
    if len(largest) < len(values):
        title += f"\nThe largest {len(largest)} of {len(values)}"
    figure, (axes,) = _axes(title, height=1.7 + 0.28 * len(largest))
    axes.bar_label(axes.barh(list(largest), list(largest.values())), fmt="%.1f", padding=2)
    axes.set(xlabel=label, xmargin=0.1)
    return figure


def grouped_bars(rows: pd.DataFrame, groups: str, series: str, title: str) -> Figure:
    """The mean of `mean_error_pct` for each value of the column `groups`, a bar for each value of `series`."""
    figure, (axes,) = _axes(title)
    table = rows.pivot_table(index=groups, columns=series, values="mean_error_pct").rename(columns=str)
    colour = colours(list(table.columns))
    width = 0.8 / len(table.columns)
    for number, name in enumerate(table.columns):
        positions = np.arange(len(table)) + (number + 0.5) * width - 0.4
        drawn = axes.bar(positions, table[name], width, label=name, color=colour[name])
        axes.bar_label(drawn, [f"{value:.2g}" if value < 10 else f"{value:.0f}" for value in table[name]], fontsize=9)
    axes.set_xticks(range(len(table)), table.index, rotation=30, ha="right")
    axes.set(ylabel="mean error (%)")
    axes.legend(title=series)
    return figure
