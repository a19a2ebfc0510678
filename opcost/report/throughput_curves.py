"""Throughput per GPU against speed per user, the curve by which serving systems are compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from opcost.plan.result import Row, ServingPlan
from opcost.plan.serving.rows import describe_workers, gpus_by_kind
from opcost.report.labels import axis_label
from opcost.report.page import Block, Chart, Point, Series, Table, number

SPEED, THROUGHPUT = "tokens_per_s_per_user", "tokens_per_s_per_gpu"
_TITLE = "Throughput against speed per user"
_USUAL_SPEEDS = (1, 2, 5, 10, 20, 30, 50, 75, 100, 150, 200, 300, 500, 1000)
_MOST_COLUMNS = 8


def _chart(lines: Mapping[str, Sequence[Point]], caption: str) -> Chart:
    series = [Series(name, sorted(points, key=lambda point: point.x)) for name, points in lines.items()]
    return Chart(_TITLE, axis_label(SPEED), axis_label(THROUGHPUT), series, caption=caption)


def _point(row: Row, label: str, *, is_winner: bool = False) -> Point:
    mark = "winner" if is_winner else "plain" if row["meets_limits"] else "failing"
    return Point(row[SPEED], row[THROUGHPUT], label=label, mark=mark)  # type: ignore[arg-type]


def load_curve_charts(rows: Sequence[Row], load_label: str) -> list[Chart]:
    """One deployment's, if it decodes. Each row has its load under `load`."""
    points = [
        _point({**row, SPEED: 1000 / row["tpot_ms"]}, f"{row['load']:g} {load_label}") for row in rows if row["tpot_ms"]
    ]
    return [_chart({"": points}, "Each dot is one load.")] if points else []


def _throughput_at(points: Sequence[Point], speed: float) -> str:
    """A user who asks for less than the slowest point gets that one."""
    speeds, throughputs = zip(*sorted((point.x, point.y) for point in points), strict=True)
    return number(float(np.interp(speed, speeds, throughputs, right=np.nan)))


def _line_name(row: Row) -> str:
    return f"{' and '.join(gpus_by_kind(row))}, {row['mode']}"


def plan_curve_blocks(plan: ServingPlan) -> list[Block]:
    lines: defaultdict[str, list[Point]] = defaultdict(list)
    for row in sorted(plan.throughput_curves, key=_line_name):
        point = _point(row, f"{row['engine']}, {describe_workers(row)}", is_winner=row == plan.best[0])
        lines[_line_name(row)].append(point)
    if not lines:
        return []
    fastest = max(row[SPEED] for row in plan.throughput_curves)
    slowest = median(min(point.x for point in points) for points in lines.values())
    speeds = [speed for speed in _USUAL_SPEEDS if slowest / 2 < speed <= fastest][:_MOST_COLUMNS]
    cells = [[name, *(_throughput_at(points, speed) for speed in speeds)] for name, points in lines.items()]
    caption = "The layout changes along a line."
    if plan.best[0]["simulated"]:
        caption += " Its points are short simulations of a few layouts, with your traffic."
    table = Table("Tokens/s per GPU, by tokens/s per user", ["GPU and mode", *map(str, speeds)], cells, caption=caption)
    return [_chart(lines, ""), table]
