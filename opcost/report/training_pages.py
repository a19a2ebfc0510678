"""A training plan, and a sweep of training estimates, as pages."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from opcost.plan.result import Plan, Row
from opcost.report.estimate_pages import figures_table, training_time
from opcost.report.frontier import frontier_blocks
from opcost.report.labels import metric_label, settings_text
from opcost.report.page import Block, Command, Page, Script, Table, figure, figure_range, number

_WAYS = ("tp", "pp", "cp", "ep", "virtual_stages")
_BATCH = ("micro_batch", "grad_accum")
_SWEEP_METRICS = ("tokens_per_s", "step_ms", "mfu", "peak_memory_gb", "device_memory_gb", "days", "gpu_hours", "cost")


def _answer(winner: Row) -> str:
    """One sentence: what to rent, the memory to spare, what it achieves and how surely, and what it costs."""
    return (
        f"Train on {winner['gpus']:,} x {winner['gpu']}: it fits{' tightly' if winner['may_run_out'] else ''} in"
        f" {winner['device_memory_gb']:,.1f} of each GPU's {winner['gpu_memory_gb']:,.1f} GB, and at"
        f" {number(winner['tokens_per_s'])} tokens/s (90% range {figure_range('tokens_per_s', winner)}),"
        f" {training_time(winner)}."
    )


def _configuration(row: Row, several_gpus: bool) -> str:
    ways = {name: row[name] for name in _WAYS if row[name] > 1}
    text = settings_text({**ways, **{name: row[name] for name in ("sharding", "recompute", *_BATCH)}})
    return f"{row['gpu']}: {text}" if several_gpus else text


def _options_table(title: str, rows: Sequence[Row], several_gpus: bool, caption: str = "") -> Table:
    money = "cost" if "cost" in rows[0] else "cost_per_million_tokens"
    figures = [name for name in ("tokens_per_s", "mfu", "peak_memory_gb", "days", money) if name in rows[0]]
    cells = []
    for row in rows:
        warning = " (memory is tight)" if row["memory_tight"] else ""
        if not warning and row["margin"] > 1:
            warning = f" (margin {row['margin']:.2f})"
        cells.append([_configuration(row, several_gpus) + warning, *(figure(name, row[name]) for name in figures)])
    header = ["configuration", *map(metric_label, figures)]
    return Table(title, header, cells, failing=[row["memory_tight"] for row in rows], caption=caption)


def _frontier(plan: Plan, measure: str, several_gpus: bool) -> list[Block]:
    def describe(row: Row) -> tuple[str, str]:
        return row["gpu"] if several_gpus else f"recompute {row['recompute']}", _configuration(row, several_gpus)

    table = partial(_options_table, f"Frontier: memory against {measure}", several_gpus=several_gpus)
    y = "cost_per_million_tokens" if several_gpus and measure == "cost" else "tokens_per_s"
    return frontier_blocks(plan, "peak_memory_gb", y, describe, table)


def _script(commands: Sequence[str]) -> Script:
    """The stack's settings, which start with a comment, and last the estimate's command."""
    *settings, estimate = commands
    steps = [Command("the winner's breakdown", estimate)]
    if settings:
        steps.insert(0, Command(settings[0].removeprefix("# "), "\n".join(settings[1:])))
    return Script("The winner's settings", steps)


def training_plan_page(plan: Plan, winner_details: Sequence[Table] = ()) -> Page:
    winner = plan.best[0]
    several_gpus = isinstance(plan.inputs["gpu"], list)
    measure = "cost" if "cost_per_hour" in winner else "speed"
    title = f"Best of {plan.searched:,} configurations by {measure} ({plan.qualified:,} fit)"
    caption = "Within 1%, the one that needs less memory comes first."
    if any(row["margin"] > 1 for row in (*plan.best, *plan.frontier)):
        caption += " One that is untried on this stack, or tight in memory, must win by its margin."
    blocks: list[Block] = [
        _options_table(title, plan.best, several_gpus, caption),
        figures_table("The winner", winner),
        _script(plan.commands),
        *_frontier(plan, measure, several_gpus),
        *winner_details,
    ]
    gpus = ", ".join(plan.inputs["gpu"]) if several_gpus else winner["gpu"]
    heading = f"{plan.inputs['model']} on {gpus}"
    return Page(heading, blocks, settings_text(plan.inputs), lead=_answer(winner), notes=plan.notes)


def _remark(row: Mapping[str, Any]) -> str:
    if "error" not in row:
        return f"{number(row['tokens_per_s_low'])} to {number(row['tokens_per_s_high'])}"
    too_large = re.search(r"does not fit in memory: [^(]*GB", row["error"])
    return too_large[0] if too_large else str(row["error"])


def sweep_page(shared: Row, swept: Sequence[str], rows: Sequence[Row], notes: Sequence[str]) -> Page:
    metrics = [name for name in _SWEEP_METRICS if any(name in row for row in rows)]
    cells = [
        [*(str(row[name]) for name in swept), *(figure(name, row.get(name)) for name in metrics), _remark(row)]
        for row in rows
    ]
    table = Table("", [*swept, *metrics, "90% range of tokens/s"], cells, 0)
    title = f"{shared['model']} on {shared['gpu']}" if "gpu" in shared else str(shared["model"])
    return Page(title, [table], settings_text(shared), notes=notes)
