"""A plan of either kind as a page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opcost.cli.labels import settings_text
from opcost.cli.page import Command, Page, Script, Table, number
from opcost.cli.pages import figures_table
from opcost.cli.training_plan_page import training_plan_page
from opcost.plan.result import Plan
from opcost.plan.serving import describe_layout

if TYPE_CHECKING:
    from opcost.predictor import Predictor


def plan_page(plan: Plan, predictor: Predictor | None = None) -> Page:
    """With a predictor, the page also breaks down the winner's time and memory."""
    if "mode" not in plan.best[0]:
        return training_plan_page(plan, predictor)
    names = ("total_gpus", "concurrency", "ttft_ms", "tpot_ms", "tokens_per_s_per_gpu")
    rows = [[row["engine"], describe_layout(row), *(number(row[name]) for name in names)] for row in plan.best]
    blocks = [
        Table(f"Best of {plan.searched:,} configurations", ["engine", "layout", *names], rows, 2),
        figures_table("The winner", plan.best[0]),
        Script("Launch", [Command("a worker", text) for text in plan.commands]),
    ]
    return Page(plan.inputs["model"], blocks, settings_text(plan.inputs), notes=plan.notes)
