"""Plan a serving deployment: search, rank, and say how to start and check the winner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from opcost.context import Context
from opcost.engines.jobs import as_used
from opcost.engines.placement import LAYOUT_NAMES
from opcost.errors import DoesNotFitError
from opcost.interruption import INTERRUPTED_NOTE, is_interrupted
from opcost.plan.result import Row, ServingPlan
from opcost.plan.serving.bill import by_hour, winners_bill
from opcost.plan.serving.checks import plan_check
from opcost.plan.serving.commands import start_of
from opcost.plan.serving.demand import Demand, summarise_demand
from opcost.plan.serving.options import Findings
from opcost.plan.serving.outcomes import worse_end
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow, describe_fleet
from opcost.plan.serving.space import Space, survey_space
from opcost.plan.serving.steady_search import steady_search
from opcost.serving.description import deployment_notes
from opcost.spec.fields import plain_values
from opcost.spec.limits import BUDGET_ROUNDING, Limit
from opcost.spec.workload import MAX_REQUESTS


def saved_flags(request: ServingRequest, winner: PlanRow, **load: Any) -> dict[str, Any]:
    case = request.case(**winner.flags, **load, **winner.price_flags, **vars(request.api))
    lengths = () if case.trace or case.lengths else ("input_len", "output_len")
    return plain_values(case.given(always=(*LAYOUT_NAMES, "engine", "replicas", *lengths)))


def _config(request: ServingRequest, winner: PlanRow) -> dict[str, Any]:
    """The flags with which `simulate` runs the winner at its load."""
    if not winner.has_flags:
        return {}
    results = winner.results
    load: dict[str, Any] = {}
    if not request.is_replay:
        load["request_rate"] = results.get("request_rate", request.base.request_rate)
    is_closed_loop = not (request.is_replay or load["request_rate"])
    if is_closed_loop or request.concurrencies:
        load["concurrency"] = winner.in_flight
    if is_closed_loop and winner.simulated and (request.base.requests or not request.draws_sessions):
        load["requests"] = min(
            results["requests"] * winner.replicas.count // results["simulated_replicas"], MAX_REQUESTS
        )
    return saved_flags(request, winner, **load)


def surveyed(context: Context, request: ServingRequest) -> tuple[ServingRequest, Demand, Space]:
    """The request, now that its model is known; its traffic; and what could serve it."""
    architecture = as_used(context.architecture(request.base.model), request.base.pooling)
    if architecture.pools:
        request = replace(request, pins={**request.pins, "output_len": 0})
    demand = summarise_demand(request, architecture)
    space = survey_space(context, request, demand)
    least = min(each.cost for offer in space.offers for each in offer.choices) * (request.pinned("replicas") or 1)
    if (budget := request.hourly_budget) and least > BUDGET_ROUNDING * budget:
        raise DoesNotFitError(f"--slo cost_per_hour={budget:g} binds: the smallest fleet costs {least:,.6g} an hour.")
    return request, demand, space


def _over_budget(budgets: Sequence[Limit], row: Row, is_pessimistic: bool = False) -> DoesNotFitError | None:
    costs = {
        each: worse_end(each, row) if is_pessimistic else row[each.metric] for each in budgets if each.metric in row
    }
    causes = [f"--slo {each} binds (it is {cost:,.6g})" for each, cost in costs.items() if not each.is_met(cost)]
    if not causes:
        return None
    return DoesNotFitError(f"nothing qualifies: {' and '.join(causes)}. Nearest miss: {describe_fleet(row)}.")


def _search(context: Context, request: ServingRequest, demand: Demand, space: Space) -> Findings:
    """Where nothing serves the load within a budget, a search without it tells whether that is the cause."""
    if not request.is_simulated:
        return steady_search(context, request, demand, space)
    from opcost.plan.serving.traffic_search import traffic_search

    try:
        return traffic_search(context, request, demand, space)
    except DoesNotFitError as error:
        if not (request.hourly_budget and request.has_load):
            raise
        findings = traffic_search(context, replace(request, budgets=()), demand, space)
        row = {**findings.ranked[0].row.flat, **winners_bill(request, findings)}
        raise _over_budget(request.budgets, row) or error from None


def plan_serving(context: Context, request: ServingRequest) -> ServingPlan:
    request, demand, space = surveyed(context, request)
    findings = _search(context, request, demand, space)
    winner = findings.ranked[0]
    bill = winners_bill(request, findings)
    if error := _over_budget(request.budgets, {**winner.row.flat, **bill}, request.options.pessimistic):
        raise error

    def billed(rows: Iterable[Row]) -> tuple[Row, ...]:
        return tuple({**row, **bill} if row == winner.row.flat else row for row in rows)

    ranked = [each for each in findings.ranked if not _over_budget(request.budgets, each.row.flat)]
    best_per_gpu: dict[str, Row] = {}
    for option in ranked:
        best_per_gpu.setdefault(option.row.flat["gpu"], option.row.flat)
    on_paper = min(ranked, key=lambda option: option.score)
    start = start_of(winner.row, findings.demand)
    check = plan_check(context, request, findings.demand, winner.row, start)
    notes = [*[INTERRUPTED_NOTE] * is_interrupted(), *findings.notes, *winner.notes]
    for pool in winner.row.pools:
        notes += deployment_notes(context.bank, pool.deployment.placement)
    notes += [*start.notes, *space.notes]
    verdict = "qualifies" if findings.is_complete else "that was tried qualifies"
    notes += [f"nothing on {gpu} {verdict}." for gpu in space.gpu_names if gpu not in best_per_gpu]
    return ServingPlan(
        inputs=request.inputs | {"model": winner.row.flat["model"], "gpus": space.gpu_names},
        best=billed(option.row.flat for option in ranked[: request.options.top]),
        frontier=billed(findings.frontier),
        searched=findings.searched,
        qualified=findings.qualified,
        notes=tuple(dict.fromkeys(notes)),
        config=_config(request, winner.row),
        ranked_by=findings.ranked_by,
        headroom=findings.headroom,
        best_per_gpu=billed(best_per_gpu.values()),
        worth_a_trial=() if on_paper is winner else (on_paper.row.flat,),
        throughput_curves=() if demand.is_pooled else billed(findings.throughput_curves),
        load_curve=tuple(findings.load_curve),
        reuse_options=tuple(findings.reuse_options),
        checks=check.commands,
        check_covers_fleet=check.covers_fleet,
        check_expects=check.expects,
        by_hour=tuple(by_hour(findings)),
        **start.plan_fields,
        **bill,
    )
