"""What a command has to show, apart from how: the terminal and the HTML report draw the same page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # Leading columns that hold text. The rest hold numbers and align right.
    text_columns: int = 1
    # Each row's share of a whole, drawn as a bar.
    shares: Sequence[float] = ()


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    y_low: float
    y_high: float
    label: str
    series: str


@dataclass(frozen=True)
class Chart:
    """Only the report draws it."""

    title: str
    x_label: str
    y_label: str
    points: Sequence[Point]
    winner: Point | None = None


@dataclass(frozen=True)
class Page:
    title: str
    blocks: Sequence[Table | Chart]
    subtitle: str = ""
    commands: Sequence[str] = ()
    notes: Sequence[str] = field(default_factory=list)


def number(value: float | None) -> str:
    """Three significant digits: no estimate is good for more."""
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{min(max(decimals, 0), 6)}f}"
