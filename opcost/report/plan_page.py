"""A serving plan as a page."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.plan.result import Row, ServingPlan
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
from opcost.report.frontier import frontier_blocks
from opcost.report.labels import metric_label, metric_name
from opcost.report.load_curve import hit_rate_charts, load_charts, load_table, status
from opcost.report.money_blocks import api_tables, day_blocks
from opcost.report.page import Block, Command, Guide, Page, Script, Table, figure, number, span
from opcost.report.plan_answer import plan_answer, plan_limits
from opcost.report.reuse_tables import reuse_tables, worth_table
from opcost.report.throughput_curves import plan_curve_blocks
from opcost.spec.limits import LATENCY_METRICS, Limit, latency_of

_LABELS = {
    "concurrency": "clients per replica",
    "requests_per_s": "requests/s in all",
    "cost_per_million_tokens": "whole bill per million output tokens",
}


def _label(name: str, plan: ServingPlan) -> str:
    label = _LABELS.get(name) or metric_label(name)
    return label.replace("output", "input") if plan.inputs["pooling"] else label


def _latencies(row: Row, limits: Sequence[Limit]) -> list[str]:
    """Those with a limit, and the usual statistic of TTFT or TPOT where it has none."""
    limited = [limit.metric for limit in limits if latency_of(limit.metric)]
    usual = ["ttft_p99_ms", "tpot_p99_ms"] if row["simulated"] else ["ttft_ms", "tpot_ms"]
    if row["pooling"]:
        usual = [] if limited else [usual[0].replace("ttft", "request_latency")]
    shown = [*(name for name in usual if latency_of(name) not in map(latency_of, limited)), *limited]
    return sorted(shown, key=LATENCY_METRICS.index)


def _options_table(plan: ServingPlan, title: str, rows: Sequence[Row], caption: str = "") -> Table:
    names = ["total_gpus", "cost_per_hour", "cost_per_million_tokens", plan.ranked_by]
    if not rows[0]["simulated"] or plan.inputs["concurrency"]:
        names.append("concurrency")
    names = [name for name in dict.fromkeys([*names, *_latencies(rows[0], plan_limits(plan))]) if name in rows[0]]
    cells = [
        [configuration(row) + (" *" if row["margin"] else ""), *(figure(name, row[name]) for name in names)]
        for row in rows
    ]
    caption += margin_caption(rows)
    return Table(title, ["configuration", *(_label(name, plan) for name in names)], cells, caption=caption.strip())


def _best_table(plan: ServingPlan) -> Table:
    if plan.best[0]["simulated"]:
        title = f"Best of {counted(plan.searched, 'design')}, by {_label(plan.ranked_by, plan)}"
        return _options_table(plan, title, plan.best, "Each row is simulated.")
    searched = counted(plan.searched, "configuration")
    title = f"Best of {searched}, by {_label(plan.ranked_by, plan)} ({plan.qualified:,} qualify)"
    return _options_table(plan, title, plan.best)


def _load_curve(plan: ServingPlan) -> list[Block]:
    winner = plan.best[0]
    limits = [limit for limit in plan_limits(plan) if limit.metric in plan.load_curve[0]]
    is_paced = "request_rate" in winner
    label = "requests/s in all" if is_paced else "clients per replica"
    load = winner.get("peak_request_rate") or winner["request_rate" if is_paced else "concurrency"]
    planned = Guide("x", load, "planned", is_limit=False)
    sessions = Guide("x", winner.get("live_sessions", 0), "planned", is_limit=False)
    charts = [*load_charts(plan.load_curve, label, limits, [planned]), *hit_rate_charts(plan.load_curve, [sessions])]
    return [*charts, load_table(plan.load_curve, label, limits)]


def _frontier(plan: ServingPlan) -> list[Block]:
    winner = plan.best[0]
    limits = plan_limits(plan)
    economy = "cost_per_million_tokens" if "cost_per_hour" in winner else "tokens_per_s_per_gpu"
    names = ["total_gpus", "requests_per_s" if winner["simulated"] else "concurrency", "tokens_per_s_per_user", economy]

    def describe(row: Row) -> tuple[str, str]:
        return f"{row['gpu']}, {row['engine']}" + ", disaggregated" * ("prefill_tp" in row), describe_workers(row)

    def table(rows: Sequence[Row]) -> Table:
        return Table(
            f"Frontier: speed per user against {_label(economy, plan)}",
            ["configuration", "verdict", *(_label(name, plan) for name in names)],
            [[configuration(row), status(row, limits), *(figure(name, row[name]) for name in names)] for row in rows],
            text_columns=2,
            failing=[not row["meets_limits"] for row in rows],
        )

    return frontier_blocks(plan, "tokens_per_s_per_user", economy, describe, table)


def _winner_table(plan: ServingPlan) -> Table:
    winner = plan.best[0]
    names = ["ttft_ms", "tpot_ms", *_latencies(winner, plan_limits(plan)), "request_latency_ms"]
    names += ["requests_per_s", "output_tokens_per_s", "input_tokens_per_s"]
    names += ["tokens_per_s_per_gpu", "cost_per_million_tokens"]
    return figures_table(
        "The winner, all replicas together", winner, [name for name in dict.fromkeys(names) if name in winner]
    )


def _expected(expects: Row) -> str:
    figures = []
    for name in filter(expects.__contains__, LATENCY_METRICS):
        bounds = span(expects[f"{name}_low"], expects[f"{name}_high"])
        figures.append(f"a {metric_name(name)} of {number(expects[name])} ms ({bounds})")
    return f"It should show {' and '.join(figures)}"


def _scripts(plan: ServingPlan) -> list[Block]:
    target = "the workers through their router" if plan.check_covers_fleet else "one replica at its share of the load"
    comments = (
        f"Test {target}. {_expected(plan.check_expects)}",
        "See how far off the prediction was, then plan again with --predictor calibrated",
    )
    return [
        launch_script(plan),
        Script("Check the prediction", [Command(*pair) for pair in zip(comments, plan.checks, strict=False)]),
    ]


def plan_page(plan: ServingPlan, winner_details: Sequence[Table] = ()) -> Page:
    blocks = [*day_blocks(plan.by_hour, is_trace=not plan.inputs["daily_load"]), *api_tables(plan.best[0])]
    if len(plan.inputs["gpus"]) > 1:
        blocks.append(_options_table(plan, "Best on each kind of GPU", plan.best_per_gpu))
    blocks.append(_best_table(plan))
    if plan.worth_a_trial:
        blocks.append(_options_table(plan, "Worth a trial", plan.worth_a_trial, TRIAL_CAPTION))
    if plan.reuse_options:
        has_load = plan.ranked_by in ("cost_per_hour", "total_gpus")
        blocks.append(worth_table(plan.reuse_options, has_load=has_load))
    blocks += [*_scripts(plan), *_load_curve(plan), *plan_curve_blocks(plan), *_frontier(plan), _winner_table(plan)]
    blocks += [*reuse_tables(plan.best[0]), *winner_details, workers_memory_table(plan.workers)]
    return fleet_page(plan, blocks, plan_answer(plan))
