"""Sessions, cache hits and prices by token, as tables. A simulation's page and a plan's share them."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.report.labels import metric_label
from opcost.report.load_curve import Row, estimate_cells
from opcost.report.page import Table, figure

_SESSIONS = ("live_sessions", "requests_per_session", "session_duration_s", "ttft_first_turn_ms", "ttft_later_turns_ms")
_TIERS = ("gpu_hit_rate", "host_hit_rate")
_PRICES = (*(f"cost_per_million_{kind}_tokens" for kind in ("input", "cached", "output")), "cost_per_session")


def _table(title: str, row: Row, names: Sequence[str], caption: str = "") -> Table:
    cells = [[metric_label(name), *estimate_cells(row, name)] for name in names if name in row]
    return Table(title, ["", "estimate", "90% range"], cells, caption=caption)


def reuse_tables(row: Row) -> list[Table]:
    tables = []
    if "live_sessions" in row or row.get("prefix_hit_rate"):
        names = [*_SESSIONS, "prefix_hit_rate", *(_TIERS if row["host_hit_rate"] else ())]
        tables.append(_table("Sessions and the prefix cache" if "live_sessions" in row else "Prefix cache", row, names))
    if "cost_per_million_output_tokens" in row:
        caption = "The prices by token add up to the bill. Each follows its share of the GPUs' time."
        tables.append(_table("Cost", row, _PRICES, caption))
    return tables


def worth_table(options: Sequence[Row], *, has_load: bool) -> Table:
    """Each way's difference from the winner's: in GPUs for a given load, and otherwise in load."""
    measure = "total_gpus" if has_load else "requests_per_s"
    planned = next(row[measure] for row in options if row["is_winner"])
    cells = []
    for row in sorted(options, key=lambda row: not row["is_winner"]):
        way = [row["router"], f"{row['offload_gb']:,.0f} GB" if row["offload_gb"] else "none"]
        if measure not in row:
            cells.append([*way, "", "", "holds at no size"])
            continue
        change = f"{row[measure] - planned:+,} GPUs" if has_load else f"{row[measure] / planned - 1:+.0%}"
        figures = (figure(name, row[name]) for name in ("prefix_hit_rate", measure))
        cells.append([*way, *figures, "the plan" if row["is_winner"] else change])
    header = ["router", "offload", "hit rate", "GPUs" if has_load else "requests/s", "against the plan"]
    caption = "All have the winner's layout and settings. They come from short runs, and sizes stop at --max-gpus."
    return Table("What the router and the offload are worth", header, cells, text_columns=2, caption=caption)
