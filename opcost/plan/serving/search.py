"""Plan a serving deployment: search, rank, and say how to start and check the winner."""

from __future__ import annotations

from opcost.context import Context
from opcost.plan.result import Row, ServingPlan
from opcost.plan.serving.checks import plan_check
from opcost.plan.serving.commands import start_of
from opcost.plan.serving.demand import summarise_demand
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.space import survey_space
from opcost.plan.serving.steady_search import steady_search
from opcost.serving.description import deployment_notes


def plan_serving(context: Context, request: ServingRequest) -> ServingPlan:
    """The closed form searches alone for a closed loop with limits on means. Any other traffic is simulated."""
    architecture = context.architecture(request.model)
    demand = summarise_demand(request, architecture.max_positions)
    space = survey_space(context, request, demand)
    if request.is_simulated:
        from opcost.plan.serving.traffic_search import traffic_search

        findings = traffic_search(context, request, demand, space)
    else:
        findings = steady_search(context, request, demand, space)

    winner = findings.ranked[0]
    best_per_gpu: dict[str, Row] = {}
    for option in findings.ranked:
        best_per_gpu.setdefault(option.row["gpu"], option.row)
    on_paper = min(findings.ranked, key=lambda option: option.score)
    start = start_of(winner.pools, findings.demand)
    gpu_labels = {context.gpu(label).name: str(label) for label in request.gpus}
    check = plan_check(context, request, findings.demand, winner, start.workers, gpu_labels[winner.row["gpu"]])
    notes = [*findings.notes, *winner.notes]
    for pool in winner.pools:
        notes += deployment_notes(context.bank, pool.settings.placement)
    notes += [*start.notes, *space.notes]
    notes += [f"nothing on {gpu} qualifies." for gpu in gpu_labels if gpu not in best_per_gpu]
    return ServingPlan(
        inputs=request.to_dict() | {"model": architecture.name, "gpus": list(gpu_labels)},
        best=tuple(option.row for option in findings.ranked[: request.top]),
        frontier=tuple(findings.frontier),
        searched=findings.searched,
        qualified=findings.qualified,
        commands=tuple(worker.command for worker in start.workers),
        notes=tuple(dict.fromkeys(notes)),
        ranked_by=findings.ranked_by,
        headroom=findings.headroom,
        best_per_gpu=tuple(best_per_gpu.values()),
        worth_a_trial=() if on_paper is winner else (on_paper.row,),
        load_curve=tuple(findings.load_curve),
        release=start.release,
        workers=start.workers,
        router=start.router,
        config_files=start.config_files,
        checks=check.commands,
        check_expects=check.expects,
    )
