"""A chart as inline SVG.

The drawing has no size of its own. Marks and text are placed in percent, so that they keep their size on any screen,
and only the lines are stretched.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from opcost.report.page import Chart, Guide, Point, Series, number

_COLOURS = ("#2f6fde", "#e0782b", "#2a9d68", "#c4459b", "#8a6be0", "#b59a14", "#18a0b8", "#7a8699")
_MAX_STEPS = 5
_LOG_ABOVE_RATIO = 30
_MARK_NAMES = {"failing": "&#10005;&nbsp;breaks a limit", "winner": "&#9711;&nbsp;chosen"}


@dataclass(frozen=True)
class _Axis:
    ticks: Sequence[float]
    is_log: bool = False

    def percent(self, value: float) -> float:
        first = self.ticks[0]
        last = self.ticks[-1]
        value = min(max(value, first), last)
        share = math.log(value / first) / math.log(last / first) if self.is_log else value / last
        return round(100 * share, 2)


def _axis(values: Iterable[float], *, may_be_log: bool = False) -> _Axis:
    positive = [value for value in values if 0 < value < math.inf] or [1.0]
    largest = max(positive)
    if may_be_log and largest > _LOG_ABOVE_RATIO * min(positive):
        powers = range(math.floor(math.log10(min(positive))), math.ceil(math.log10(largest)) + 1)
        return _Axis([10.0**power for power in powers], is_log=True)
    unit = 10.0 ** math.floor(math.log10(largest / _MAX_STEPS))
    step = next(unit * multiple for multiple in (1, 2, 2.5, 5, 10, 20) if largest <= unit * multiple * _MAX_STEPS)
    return _Axis([step * count for count in range(math.ceil(largest / step - 1e-9) + 1)])


def _tick_text(tick: float) -> str:
    if tick >= 1e6:
        return f"{tick / 1e6:,.6g}M"
    return f"{tick / 1e3:.6g}k" if tick >= 1e5 else f"{tick:,.6g}"


@dataclass(frozen=True)
class _Plot:
    x: _Axis
    y: _Axis

    def down(self, y: float) -> float:
        return round(100 - self.y.percent(y), 2)

    def path(self, pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x.percent(x)},{self.down(y)}" for x, y in pairs)

    def across(self, y: float, kind: str) -> str:
        return f'<line class="{kind}" x1="0" x2="100%" y1="{self.down(y)}%" y2="{self.down(y)}%"/>'

    def upright(self, x: float, kind: str) -> str:
        return f'<line class="{kind}" x1="{self.x.percent(x)}%" x2="{self.x.percent(x)}%" y1="0" y2="100%"/>'

    def grid(self) -> str:
        parts = []
        for tick in self.x.ticks:
            parts.append(self.upright(tick, "grid"))
            parts.append(
                f'<text x="{self.x.percent(tick)}%" y="100%" dy="18" text-anchor="middle">{_tick_text(tick)}</text>'
            )
        for tick in self.y.ticks:
            parts.append(self.across(tick, "grid"))
            parts.append(f'<text x="-6" y="{self.down(tick)}%" dy="4" text-anchor="end">{_tick_text(tick)}</text>')
        return "".join(parts)

    def lines(self, series: Series) -> str:
        ranged = [(point.x, point.y_range) for point in series.points if point.y_range]
        if series.has_line:
            outline = [(x, low) for x, (low, _) in ranged] + [(x, high) for x, (_, high) in reversed(ranged)]
            curve = self.path((point.x, point.y) for point in series.points)
            shapes = f'<polygon class="band" points="{self.path(outline)}"/><polyline points="{curve}"/>'
        else:
            bars = [self.path([(x, low), (x, high)]) for x, (low, high) in ranged]
            shapes = "".join(f'<polyline class="range" points="{bar}"/>' for bar in bars)
        return f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{shapes}</svg>'

    def dot(self, series: Series, point: Point) -> str:
        name = ", ".join(filter(None, (series.name, point.label)))
        shape = '<path class="cross" d="M-4-4 4 4M-4 4 4-4"/>' if point.mark == "failing" else '<circle r="4"/>'
        if point.mark == "winner":
            shape += '<circle class="winner" r="9"/>'
        if point.tag:
            shape += f'<text class="tag" x="7" y="-7">{escape(point.tag)}</text>'
        tip = escape(f"{name}: {number(point.x)}, {number(point.y)}")
        return f'<svg x="{self.x.percent(point.x)}%" y="{self.down(point.y)}%"><g><title>{tip}</title>{shape}</g></svg>'

    def guide(self, guide: Guide) -> str:
        kind = "limit" if guide.is_limit else "guide"
        if guide.axis == "y":
            line = self.across(guide.value, kind)
            place = f'x="4" y="{self.down(guide.value)}%" dy="{16 if self.down(guide.value) < 8 else -5}"'
        else:
            line = self.upright(guide.value, kind)
            across = self.x.percent(guide.value)
            side = 'dx="-5" text-anchor="end"' if across > 50 else 'dx="5"'
            place = f'x="{across}%" y="100%" dy="-6" {side}'
        return f'{line}<text class="{kind}" {place}>{escape(guide.label)}</text>'


def _plot(chart: Chart) -> _Plot:
    points = [point for series in chart.series for point in series.points]
    xs = [point.x for point in points] + [guide.value for guide in chart.guides if guide.axis == "x"]
    ys = [point.y for point in points] + [guide.value for guide in chart.guides if guide.axis == "y"]
    # A range that explodes near saturation is cut off, rather than flatten everything else.
    ceiling = 2 * max(ys, default=0)
    ys += [min(point.y_range[1], ceiling) for point in points if point.y_range]
    return _Plot(_axis(xs), _axis(ys, may_be_log=chart.may_be_log))


def render_chart(chart: Chart) -> str:
    plot = _plot(chart)
    drawn = [plot.grid()]
    legend = []
    for position, series in enumerate(chart.series):
        colour = _COLOURS[position % len(_COLOURS)]
        dots = "".join(plot.dot(series, point) for point in series.points) if series.has_dots else ""
        drawn.append(f'<g style="color:{colour}">{plot.lines(series)}{dots}</g>')
        if series.name:
            legend.append(f'<b style="color:{colour}">&#9679;</b>&nbsp;{escape(series.name)}')
    drawn += [plot.guide(guide) for guide in chart.guides]
    marks = {point.mark for series in chart.series for point in series.points}
    legend += [name for mark, name in _MARK_NAMES.items() if mark in marks]
    y_label = f"{chart.y_label}, on a log scale" if plot.y.is_log else chart.y_label
    return (
        f'<p class="axis">{escape(y_label)}</p>'
        f'<div class="plot"><svg role="img" aria-label="{escape(chart.title)}">{"".join(drawn)}</svg></div>'
        f'<p class="axis x">{escape(chart.x_label)}</p>'
        f'<p class="legend">{" ".join(f"<span>{entry}</span>" for entry in legend)}</p>'
    )
