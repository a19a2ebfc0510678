"""What a command has to show, apart from how: the terminal and the HTML report draw the same page."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # Leading columns that hold text. The rest hold numbers and align right.
    text_columns: int = 1
    # Each row's share of a whole, drawn as a bar.
    shares: Sequence[float] = ()
    # Whether each row breaks a limit. Such rows are tinted, so a cell must say it too.
    failing: Sequence[bool] = ()
    caption: str = ""


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    y_range: tuple[float, float] | None = None
    label: str = ""
    mark: Literal["plain", "failing", "winner"] = "plain"
    # A few characters beside the dot. The label is shown on hovering.
    tag: str = ""


@dataclass(frozen=True)
class Series:
    """A line's ranges are drawn as a band, and those of loose points as bars."""

    name: str
    points: Sequence[Point]
    has_line: bool = True
    has_dots: bool = True


@dataclass(frozen=True)
class Guide:
    """A dashed line across a chart: a limit, or a value to compare with."""

    axis: Literal["x", "y"]
    value: float
    label: str
    is_limit: bool = True


@dataclass(frozen=True)
class Chart:
    """Only the report draws it. Axes start at zero; the y axis turns logarithmic where `may_be_log` and it helps."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    guides: Sequence[Guide] = ()
    may_be_log: bool = False
    caption: str = ""


@dataclass(frozen=True)
class Command:
    """Shell text, and a comment that says what it is for."""

    comment: str
    text: str


@dataclass(frozen=True)
class Script:
    title: str
    commands: Sequence[Command]


Block = Table | Chart | Script


@dataclass(frozen=True)
class Page:
    title: str
    blocks: Sequence[Block]
    subtitle: str = ""
    # The answer in a sentence. It comes before everything else.
    lead: str = ""
    notes: Sequence[str] = field(default_factory=list)


def number(value: float | None) -> str:
    """Three significant digits: no estimate is good for more."""
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{min(max(decimals, 0), 6)}f}"


def span(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}"


def figure(metric: str, value: float | None) -> str:
    """A cost is shown in dollars, which stand for the currency of the price that was given."""
    if value is not None and metric.endswith("hit_rate"):
        return f"{value:.0%}"
    if value is None or not metric.startswith(("cost", "api_cost")):
        return f"{value:,}" if isinstance(value, int) else number(value)
    if metric.startswith("cost_per_month") and value >= 100:  # a price times a count, and no estimate
        return f"${value:,.0f}"
    return f"${value:,.2f}" if metric.endswith("cost_per_hour") else f"${number(value)}"


def figure_range(metric: str, results: Mapping[str, Any]) -> str:
    """Blank for a result without one."""
    return " to ".join(figure(metric, results[metric + end]) for end in ("_low", "_high") if metric + end in results)


def merged_notes(notes_by_place: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Of several results: what holds for all, then each other note with where it holds."""
    places: dict[str, list[str]] = defaultdict(list)
    for place, notes in notes_by_place:
        for note in notes:
            places[note].append(place)
    merged = [note for note, where in places.items() if len(where) >= len(notes_by_place)]
    for note, (first, *others) in places.items():
        if note not in merged:
            merged.append(f"at {first}{f' and {len(others):,} more' if others else ''}, {note}")
    return merged
