"""A batch plan as a page."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.plan.result import BatchPlan, Row
from opcost.plan.serving.rows import counted, describe_workers
from opcost.report.estimate_pages import figures_table
from opcost.report.fleet_blocks import (
    TRIAL_CAPTION,
    configuration,
    fleet_page,
    launch_script,
    margin_caption,
    workers_memory_table,
)
from opcost.report.labels import basis_clause, metric_label, metric_name
from opcost.report.money_blocks import api_sentence, api_tables
from opcost.report.page import Block, Page, Table, figure, figure_range, number, span

_UNITS = {"hours": 1, "minutes": 60}
_LISTED = ("total_gpus", "hours", "gpu_hours", "cost", "requests_per_s")


def _deadline(plan: BatchPlan) -> str:
    if not (deadline_h := plan.inputs["deadline_h"]):
        return ""
    if plan.best[0]["hours_high"] <= deadline_h:
        return " It meets the deadline over the whole range."
    return " At the slow end it would miss the deadline, so test it first or plan with --pessimistic."


def _duration(row: Row, *, with_range: bool = False) -> str:
    unit, per_hour = next((each for each in _UNITS.items() if row["hours"] * each[1] >= 1), ("seconds", 3600))
    bounds = f" (90% range {span(per_hour * row['hours_low'], per_hour * row['hours_high'])})"
    return f"{number(per_hour * row['hours'])} {unit}{bounds * with_range}"


def _answer(plan: BatchPlan) -> str:
    winner, largest = plan.best[0], plan.frontier[-1]
    cost = f" and costs {figure('cost', winner['cost'])} ({figure_range('cost', winner)})" if "cost" in winner else ""
    answer = (
        f"Rent {counted(winner['total_gpus'], winner['gpu'] + ' GPU')} and run {winner['engine']} as"
        f" {describe_workers(winner)}: the batch of {winner['requests']:,} takes"
        f" {_duration(winner, with_range=True)}{cost}{basis_clause(winner['basis'])}.{_deadline(plan)}"
    )
    if largest is not winner and not plan.inputs["deadline_h"]:
        price = f" for {figure('cost', largest['cost'])}" if "cost" in largest else ""
        answer += f" {largest['total_gpus']:,} GPUs would take {_duration(largest)}{price}."
    return answer + api_sentence(winner)


def _options_table(title: str, rows: Sequence[Row], caption: str = "") -> Table:
    names = [name for name in _LISTED if name in rows[0]]
    cells = [
        [
            configuration(row) + " *" * bool(row["margin"]) + " (late)" * (not row["meets_limits"]),
            *(figure(name, row[name]) for name in names),
        ]
        for row in rows
    ]
    failing = [not row["meets_limits"] for row in rows]
    header = ["configuration", *map(metric_label, names)]
    return Table(title, header, cells, failing=failing, caption=(caption + margin_caption(rows)).strip())


def batch_page(plan: BatchPlan) -> Page:
    blocks: list[Block] = [*api_tables(plan.best[0])]
    if len(plan.inputs["gpus"]) > 1:
        blocks.append(_options_table("Best on each kind of GPU", plan.best_per_gpu))
    title = f"Best of {counted(plan.searched, 'design')}, by {metric_name(plan.ranked_by)}"
    blocks.append(_options_table(title, plan.best))
    if plan.worth_a_trial:
        blocks.append(_options_table("Worth a trial", plan.worth_a_trial, TRIAL_CAPTION))
    if len(plan.frontier) > 1:
        blocks.append(_options_table("The winner at other sizes", plan.frontier))
    blocks += [launch_script(plan), figures_table("The winner", plan.best[0]), workers_memory_table(plan.workers)]
    return fleet_page(plan, blocks, _answer(plan))
