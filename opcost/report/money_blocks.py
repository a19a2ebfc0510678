"""A day's load and the comparison with an API, in words, tables and charts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from opcost.plan.result import Row
from opcost.report.labels import metric_label
from opcost.report.page import Block, Chart, Point, Series, Table, figure, number

_MOST_LISTED_STRETCHES = 48
_SIZE = ("replicas", "prefill_workers", "total_gpus", "cost_per_hour")


def api_sentence(row: Row) -> str:
    """Blank without an API's prices."""
    if "api_cost_per_hour" not in row:
        return ""
    name, span = next(
        pair
        for pair in (("api_cost", ""), ("api_cost_per_month", " a month"), ("api_cost_per_hour", " an hour"))
        if pair[0] in row
    )
    sentence = f" The API would charge {figure(name, row[name])}{span}"
    if "cost_per_hour" not in row or name == "api_cost":
        return f"{sentence}."
    if rate := row.get("break_even_request_rate"):
        return f"{sentence}; this fleet costs less than the API from {number(rate)} requests/s."
    return f"{sentence}, and is cheaper at any load that this fleet can serve."


def month_sentence(row: Row) -> str:
    if "cost_per_month" not in row:
        return ""
    scaled, unscaled = (
        figure("cost_per_month", row.get(name, row["cost_per_month"]))
        for name in ("cost_per_month", "cost_per_month_without_scaling")
    )
    if scaled == unscaled:
        return f" A month costs {scaled}."
    return f" A month costs {scaled} if the replicas follow the load, and {unscaled} if not."


def _clock(hour: float) -> str:
    hours, minutes = divmod(round(60 * hour), 60)
    return f"{hours:02}:{minutes:02}"


def _steps(hours: Sequence[Row], name: str) -> list[Series]:
    points = [Point(row["hour"] + offset, row[name]) for row in hours for offset in (0, row["duration_h"])]
    return [Series("", points, has_dots=False)]


def day_blocks(hours: Sequence[Row], *, is_trace: bool) -> list[Block]:
    """Hours that follow each other at one size share a row."""
    if len(hours) < 2:
        return []
    names = [name for name in _SIZE if name in hours[0]]
    cells = []
    for size, group in groupby(hours, key=lambda row: [figure(name, row[name]) for name in names]):
        rows = list(group)
        rates = dict.fromkeys(number(pick(row["request_rate"] for row in rows)) for pick in (min, max))
        stretch = f"{_clock(rows[0]['hour'])} to {_clock(rows[-1]['hour'] + rows[-1]['duration_h'])}"
        cells.append([stretch, " to ".join(rates), *size])
    time = "hours from the trace's start" if is_trace else "hour"
    caption = "One replica always stays up. The minutes that a new one takes to start are not counted."
    if len(cells) > _MOST_LISTED_STRETCHES:
        caption += f" These are the first {_MOST_LISTED_STRETCHES} of {len(cells):,} rows; --out writes every hour."
    header = [time, "requests/s", *map(metric_label, names)]
    return [
        Chart("Load by the hour", time, "requests/s", _steps(hours, "request_rate")),
        Chart("GPUs by the hour", time, "GPUs", _steps(hours, "total_gpus")),
        Table("Replicas by the hour", header, cells[:_MOST_LISTED_STRETCHES], caption=caption),
    ]


def api_tables(row: Row) -> list[Table]:
    if "api_cost_per_hour" not in row:
        return []
    spans = {"the whole batch": "cost", "an hour at this load": "cost_per_hour", "a month": "cost_per_month"}
    cells = [
        [span, figure(name, row.get(name)), figure(f"api_{name}", row[f"api_{name}"])]
        for span, name in spans.items()
        if f"api_{name}" in row
    ]
    caption = "The API is taken to find all repeated text in its cache. Hosting counts only the GPUs' rent."
    return [Table("Against the API", ["", "hosting", "API"], cells, caption=caption)]
