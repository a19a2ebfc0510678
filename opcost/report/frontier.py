"""A plan's frontier, as a chart whose dots are numbered like the rows of the table below it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from opcost.plan.frontier import evenly_thinned
from opcost.plan.result import Plan, Row
from opcost.report.labels import axis_label
from opcost.report.page import Block, Chart, Point, Series, Table

_LISTED_ROWS = 8


def frontier_blocks(
    plan: Plan, x: str, y: str, describe: Callable[[Row], tuple[str, str]], table_of: Callable[[Sequence[Row]], Table]
) -> list[Block]:
    """`describe` gives a row's series and its label."""
    winner = plan.best[0]
    listed = evenly_thinned(plan.frontier, _LISTED_ROWS)
    points = defaultdict(list)
    for row in [*(each for each in plan.frontier if each != winner), winner]:
        name, label = describe(row)
        fails = row.get("memory_tight") or not row.get("meets_limits", True)
        tag = str(listed.index(row) + 1) if row in listed else ""
        point = Point(row[x], row[y], (row[f"{y}_low"], row[f"{y}_high"]), label, tag=tag)
        points[name].append(replace(point, mark="winner" if row is winner else "failing" if fails else "plain"))
    series = [Series(name, its_points, has_line=False) for name, its_points in points.items()]
    caption = "A dot's number is its row in the table below."
    table = table_of(listed)
    return [
        Chart("Frontier, with 90% ranges", axis_label(x), axis_label(y), series, may_be_log=True, caption=caption),
        replace(table, rows=[[f"{place}. {first}", *rest] for place, (first, *rest) in enumerate(table.rows, start=1)]),
    ]
