"""A page as one HTML file, with no scripts and nothing to fetch. All text is escaped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from pathlib import Path

from opcost.cli.page import Chart, Page, Point, Table, number

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 860, 420, 75, 45, 15
_COLOURS = ("#2f6fde", "#e0782b", "#2a9d68", "#c4459b", "#8a6be0", "#b59a14", "#18a0b8", "#d64545")


def _table(table: Table) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        kinds = [' class="text"' if column < table.text_columns else "" for column in range(len(table.header))]
        return "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, row, strict=True))

    bars = [f'<td>{share:.0%}</td><td class="bar"><div style="width:{share:.1%}"></div></td>' for share in table.shares]
    head = cells("th", table.header) + "<th>share</th><th></th>" * bool(bars)
    body = "".join(
        f"<tr>{cells('td', row)}{bar}</tr>" for row, bar in zip(table.rows, bars or [""] * len(table.rows), strict=True)
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _ticks(largest: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if largest / (unit * multiple) <= 8)
    return [step * count for count in range(math.ceil(largest / step) + 1)]


def _chart(chart: Chart) -> str:
    points = sorted(chart.points, key=lambda point: point.x)
    everything = [*points, *([chart.winner] if chart.winner else [])]
    x_ticks, y_ticks = _ticks(max(p.x for p in everything)), _ticks(max(p.y_high for p in everything))
    floor, right = _HEIGHT - _BOTTOM, _WIDTH - _MARGIN

    def at(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + x / x_ticks[-1] * (right - _LEFT), 1), round(
            floor - y / y_ticks[-1] * (floor - _MARGIN), 1
        )

    def path(pairs: list[tuple[float, float]]) -> str:
        return " ".join("{},{}".format(*at(*pair)) for pair in pairs)

    def dot(point: Point, style: str) -> str:
        x, y = at(point.x, point.y)
        tip = escape(f"{point.series}, {point.label}: {number(point.x)}, {number(point.y)}")
        return f'<circle cx="{x}" cy="{y}" {style}><title>{tip}</title></circle>'

    parts = []
    for tick in x_ticks:
        x = at(tick, 0)[0]
        parts.append(f'<path class="grid" d="M{x} {_MARGIN}V{floor}"/>')
        parts.append(f'<text x="{x}" y="{floor + 16}" text-anchor="middle">{tick:,.7g}</text>')
    for tick in y_ticks:
        y = at(0, tick)[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{right}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick:,.7g}</text>')
    outline = [(p.x, p.y_low) for p in points] + [(p.x, p.y_high) for p in reversed(points)]
    parts.append(f'<polygon class="band" points="{path(outline)}"/>')
    parts.append(f'<polyline class="curve" points="{path([(p.x, p.y) for p in points])}"/>')
    colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(dict.fromkeys(p.series for p in everything))}
    parts += [dot(point, f'r="4" fill="{colours[point.series]}"') for point in everything]
    parts += [dot(chart.winner, 'r="9" class="winner"')] if chart.winner else []
    parts.append(
        f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(chart.x_label)}</text>'
    )
    parts.append(
        f'<text transform="translate(12 {floor / 2}) rotate(-90)" text-anchor="middle">{escape(chart.y_label)}</text>'
    )
    legend = " &nbsp; ".join(
        f'<span style="color:{colour}">&#9679;</span>&nbsp;{escape(name)}' for name, colour in colours.items()
    )
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(chart.title)}">{"".join(parts)}</svg>'
    return f'{svg}<p class="soft">{legend}{" &nbsp; &#9711;&nbsp;winner" * bool(chart.winner)}</p>'


def render_html(page: Page) -> str:
    body = [f"<h1>{escape(page.title)}</h1>", f'<p class="soft">{escape(page.subtitle)}</p>']
    for block in page.blocks:
        body.append(
            f"<h2>{escape(block.title)}</h2>" * bool(block.title)
            + (_table(block) if isinstance(block, Table) else _chart(block))
        )
    if page.commands:
        body += ["<h2>Launch</h2>", *(f"<pre>{escape(command)}</pre>" for command in page.commands)]
    if page.notes:
        body += ["<h2>Notes</h2><ul>", *(f"<li>{escape(note)}</li>" for note in page.notes), "</ul>"]
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>opcost: {escape(page.title)}</title><style>{style}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )
