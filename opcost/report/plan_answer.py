"""A serving plan in words: what to rent, how many, for how much, with what headroom, and how sure."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.plan.result import Row, ServingPlan
from opcost.plan.serving.rows import counted, describe_reuse, describe_workers, gpus_by_kind
from opcost.report.labels import basis_clause, metric_name
from opcost.report.money_blocks import api_sentence, month_sentence
from opcost.report.page import figure, number, span
from opcost.spec.limits import Limit, parse_slo


def plan_limits(plan: ServingPlan) -> tuple[Limit, ...]:
    """Those that depend on the load. A plan that breaks a budget is refused."""
    return tuple(limit for limit in parse_slo(plan.inputs["slo"]) if not limit.is_budget)


def _money(winner: Row) -> str:
    if "cost_per_hour" not in winner:
        return ""
    per_hour, per_million = (figure(name, winner[name]) for name in ("cost_per_hour", "cost_per_million_tokens"))
    kinds = {kind: f"cost_per_million_{kind}_tokens" for kind in ("input", "cached", "output")}
    prices = [f"{figure(name, winner[name])} {kind}" for kind, name in kinds.items() if name in winner]
    counted_kind = "input" if winner["pooling"] else "output"
    per_token = (
        f"per million tokens, {', '.join(prices)}" if prices else f"{per_million} per million {counted_kind} tokens"
    )
    if "cost_per_session" in winner:
        per_token += f"; {figure('cost', winner['cost_per_session'])} a session"
    return f" for {per_hour} an hour ({per_token})"


def _service(plan: ServingPlan, *, has_limits: bool) -> str:
    winner = plan.best[0]
    given_rate = winner.get("request_rate") or plan.inputs["request_rate"]
    rate = f"{number(given_rate or winner['requests_per_s'])} requests/s"
    within = " within the limits" if has_limits else ""
    if winner.get("peak_request_rate", 0) > winner.get("request_rate", 0):
        rate += f" on average and {number(winner['peak_request_rate'])} in the trace's busiest stretch"
    if plan.inputs["daily_load"]:
        rate += " at the day's peak"
    if not given_rate:
        rate += f" from {counted(winner['concurrency'] * winner['replicas'], 'client')}"
    if not given_rate and not (winner["simulated"] and has_limits):
        return f"it serves {rate}{within}, with no headroom beyond that"
    headroom = f"{plan.headroom:.0%} more" if plan.headroom < 2 else f"{number(1 + plan.headroom)} times the"
    end = "a limit breaks" if has_limits else "it falls behind"
    return f"it serves {rate}{within} and takes {headroom} load before {end}"


def _sureness(winner: Row, limits: Sequence[Limit]) -> str:
    ranged = [limit for limit in limits if f"{limit.metric}_high" in winner]
    if not ranged:
        metric = "tpot_ms" if winner["tpot_ms"] else "request_latency_ms"
        bounds = span(winner[f"{metric}_low"], winner[f"{metric}_high"])
        return f"{metric_name(metric)} is {number(winner[metric])} ms (90% range {bounds})"
    risks = []
    for limit in ranged:
        worse = winner[f"{limit.metric}_{'low' if limit.is_floor else 'high'}"]
        if not limit.is_met(worse):
            unit = " ms" if limit.metric.endswith("_ms") else ""
            risks.append(f"{metric_name(limit.metric)} would be {number(worse)}{unit} (limit {limit.value:,.6g})")
    if not risks:
        return "the limits hold over the whole 90% range"
    return f"at the slow end of the 90% range {' and '.join(risks)}, so test it first or plan with --pessimistic"


def plan_answer(plan: ServingPlan) -> str:
    winner = plan.best[0]
    limits = plan_limits(plan)
    gpus = " and ".join(counted(count, f"{gpu} GPU") for gpu, count in gpus_by_kind(winner).items())
    return (
        f"Rent {gpus}{_money(winner)} and run {winner['engine']} as"
        f" {describe_workers(winner)}{describe_reuse(winner)}: {_service(plan, has_limits=bool(limits))};"
        f" {_sureness(winner, limits)}{basis_clause(winner['basis'])}.{month_sentence(winner)}{api_sentence(winner)}"
    )
