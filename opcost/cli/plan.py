"""`opcost plan serving` and `opcost plan training`."""

import math

from opcost.cli import options as o
from opcost.cli.flags import GivenFlags, require_model_and_gpu, with_flags
from opcost.cli.output import Destination
from opcost.context import Context, open_context
from opcost.engines.prefill_workers import prefill_case
from opcost.interruption import ending_early_on_interrupt
from opcost.plan.result import ServingPlan
from opcost.plan.serving import request as serving_search
from opcost.plan.training import request as training_search
from opcost.predictor import Predictor
from opcost.report.estimate_pages import breakdown_tables, time_table
from opcost.report.page import Table
from opcost.serving.closed_loop import estimate_serving
from opcost.serving.static_batch import estimate_step
from opcost.spec.cases import ServingCase, SimulationCase, StepCase, TrainingCase
from opcost.spec.search import ServingSearch, TrainingSearch


def _per_replica(from_file: GivenFlags, _typed: GivenFlags) -> GivenFlags:
    """A file that gives the replicas counts the clients of them all, as `simulate` does."""
    if isinstance(clients := from_file.get("concurrency"), int):
        return from_file | {"concurrency": math.ceil(clients / from_file.get("replicas", 1))}
    return from_file


def _time_tables(context: Context, plan: ServingPlan) -> list[Table]:
    """Where a replica's time goes, in closed form. A simulation has no breakdown by op."""
    winner = plan.best[0]
    if winner["simulated"] or not plan.config:
        return []
    case = ServingCase.of(plan.config, replicas=1, concurrency=winner["concurrency"])
    if winner["mode"] == "aggregated":
        return [time_table("Engine time during one request", estimate_serving(context, case).breakdown)]
    prefill = prefill_case(context.architecture(case.model), SimulationCase.of(plan.config))
    steps = {
        "prefill": StepCase.of(prefill, batch=winner["prefill_batch"]),
        "decode": StepCase.of(case, batch=winner["decode_batch"], input_len=case.input_len + case.output_len // 2),
    }
    return [
        time_table(
            f"A {phase} worker's step", [part for part in estimate_step(context, step).breakdown if part.phase == phase]
        )
        for phase, step in steps.items()
    ]


@with_flags(
    ServingSearch,
    SimulationCase,
    lists=("gpu", "gpu_price", "engine", "concurrency"),
    searched=serving_search.SEARCHED,
    helps={
        "concurrency": "Clients of each replica, in a closed loop.",
        "request_rate": "Requests a second to serve at the least cost. Without it, the highest rate is found.",
    },
    adapt_config=_per_replica,
)
def serving(
    flags: GivenFlags,
    predictor: o.PredictorFolder = None,
    save: o.Save = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """What to rent and how to launch it: the cheapest deployment for your traffic within your limits."""
    from opcost.report.plan_page import plan_page

    require_model_and_gpu(flags)
    to = Destination(as_json, out, report, extra_file=save)
    context = open_context(predictor)
    with ending_early_on_interrupt():
        plan = Predictor(context).plan_serving(**flags)
        to.show_plan(plan_page(plan, _time_tables(context, plan) if report else ()), plan, predictor)


@with_flags(TrainingSearch, TrainingCase, lists=("gpu", "gpu_price"), searched=training_search.SEARCHED)
def training(
    flags: GivenFlags,
    predictor: o.PredictorFolder = None,
    save: o.Save = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """The fastest or cheapest GPU kind, layout, sharding, recomputation and batch that fit."""
    from opcost.report.training_pages import training_plan_page

    require_model_and_gpu(flags)
    to = Destination(as_json, out, report, extra_file=save)
    context = open_context(predictor)
    with ending_early_on_interrupt():
        plan = Predictor(context).plan_training(**flags)
        details = breakdown_tables(Predictor(context).training(**plan.config)) if report else ()
        to.show_plan(training_plan_page(plan, details), plan, predictor)
