"""A training plan as a page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from opcost.cli.labels import metric_label, settings_text
from opcost.cli.page import Block, Chart, Page, Point, Series, Table, number, span
from opcost.cli.pages import breakdown_tables, figures_table
from opcost.estimate.training.case import TrainingCase
from opcost.plan.frontier import evenly_thinned
from opcost.plan.result import Plan

if TYPE_CHECKING:
    from opcost.predictor import Predictor

Option = Mapping[str, Any]
_CHOICES = ("sharding", "recompute", "tp", "pp", "micro_batch", "grad_accum")
# Shown only where some row departs from 1.
_RARE_CHOICES = ("cp", "ep", "virtual_stages")
_FIGURES = ("tokens_per_s", "mfu", "peak_memory_gb", "days", "cost_per_million_tokens", "cost")
_FRONTIER_ROWS = 8


def _table(title: str, options: Sequence[Option]) -> Table:
    choices = [*_CHOICES, *(name for name in _RARE_CHOICES if any(each.get(name, 1) > 1 for each in options))]
    figures = [name for name in _FIGURES if options[0].get(name)]
    rows = [[*(str(each[name]) for name in choices), *(number(each[name]) for name in figures)] for each in options]
    for row in rows:
        row[0] = f"sharding {row[0]}, recompute {row.pop(1)}"
    return Table(title, ["memory saving", *map(metric_label, [*choices[2:], *figures])], rows)


def _settings(option: Option) -> str:
    return settings_text({name: option.get(name) for name in (*_CHOICES, *_RARE_CHOICES)})


def _chart(plan: Plan) -> Chart:
    winner = plan.best[0]
    by_recompute = defaultdict(list)
    for option in [*(each for each in plan.frontier if each != winner), winner]:
        point = Point(
            option["peak_memory_gb"],
            option["tokens_per_s"],
            (option["tokens_per_s_low"], option["tokens_per_s_high"]),
            _settings(option),
            "winner" if option is winner else "plain",
        )
        by_recompute[f"recompute {option['recompute']}"].append(point)
    series = [Series(name, points, has_line=False) for name, points in by_recompute.items()]
    return Chart("Memory against speed, with 90% ranges", "peak memory per GPU (GB)", "tokens/s", series)


def _answer(winner: Option) -> str:
    whole_run = f", {number(winner['days'])} days" if winner.get("days") else ""
    if winner.get("cost"):
        whole_run += f" and a cost of {number(winner['cost'])}"
    return (
        f"Train on {winner['gpus']} x {winner['gpu']} with {_settings(winner)}: {number(winner['tokens_per_s'])}"
        f" tokens/s (90% range {span(winner['tokens_per_s_low'], winner['tokens_per_s_high'])}), a peak of"
        f" {number(winner['peak_memory_gb'])} GB a GPU{whole_run}."
    )


def training_plan_page(plan: Plan, predictor: Predictor | None = None) -> Page:
    """With a predictor, the page also breaks down the winner's time and memory."""
    winner = plan.best[0]
    blocks: list[Block] = [
        _table(f"Best of {plan.searched:,} configurations ({plan.qualified:,} qualify)", plan.best),
        _chart(plan),
        _table("Frontier: memory against speed", evenly_thinned(plan.frontier, _FRONTIER_ROWS)),
        figures_table("The winner", winner),
    ]
    if predictor:
        flags = {**plan.inputs, **winner}
        case = {field.name: flags[field.name] for field in fields(TrainingCase) if field.name in flags}
        blocks += breakdown_tables(predictor.training(**case))
    title = f"{plan.inputs['model']} on {plan.inputs['gpu']}"
    return Page(title, blocks, settings_text(plan.inputs), lead=_answer(winner), notes=plan.notes)
