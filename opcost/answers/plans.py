"""The three plans. Only a page that has room for them needs the winner's details."""

from __future__ import annotations

from opcost.answers.answer import Answer
from opcost.context import Context
from opcost.engines.prefill_workers import prefill_case
from opcost.plan.batch.request import BATCH_FLAGS, batch_request
from opcost.plan.result import Plan, ServingPlan
from opcost.plan.serving import request as serving_search
from opcost.plan.training import request as training_search
from opcost.predictor import Predictor
from opcost.report.batch_page import batch_page
from opcost.report.estimate_pages import breakdown_tables, time_table
from opcost.report.page import Page, Table
from opcost.report.plan_page import plan_page
from opcost.report.training_pages import training_plan_page
from opcost.serving.closed_loop import estimate_serving
from opcost.serving.static_batch import estimate_step
from opcost.spec.cases import ServingCase, SimulationCase, StepCase, TrainingCase
from opcost.spec.question import GivenFlags, Question
from opcost.spec.search import BatchSearch, ServingSearch, TrainingSearch

SERVING_PLAN = Question(
    [ServingSearch, SimulationCase],
    lists=("gpu", "gpu_price", "engine", "concurrency"),
    searched=serving_search.SEARCHED,
    helps={
        "concurrency": "Clients of each replica, in a closed loop.",
        "request_rate": "Requests a second to serve at the least cost. Without it, the highest rate is found.",
    },
)
BATCH_PLAN = Question(
    [SimulationCase, BatchSearch],
    lists=("gpu", "gpu_price", "engine"),
    searched=serving_search.SEARCHED,
    helps={"slo": "A budget, such as cost_per_hour=10.", "pessimistic": "Meet the deadline at the range's slow end."},
    only=BATCH_FLAGS,
)
TRAINING_PLAN = Question([TrainingSearch, TrainingCase], lists=("gpu", "gpu_price"), searched=training_search.SEARCHED)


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


def _answer(page: Page, plan: Plan) -> Answer:
    return Answer(page, plan.to_dict(), plan, plan.best[0], plan.config)


def serving_plan_answer(context: Context, flags: GivenFlags, *, in_detail: bool) -> Answer:
    plan = Predictor(context).plan_serving(**flags)
    return _answer(plan_page(plan, _time_tables(context, plan) if in_detail else ()), plan)


def batch_plan_answer(context: Context, flags: GivenFlags, *, in_detail: bool) -> Answer:
    from opcost.plan.batch.search import plan_batch

    plan = plan_batch(context, *batch_request(flags))
    return _answer(batch_page(plan), plan)


def training_plan_answer(context: Context, flags: GivenFlags, *, in_detail: bool) -> Answer:
    plan = Predictor(context).plan_training(**flags)
    details = breakdown_tables(Predictor(context).training(**plan.config)) if in_detail else ()
    return _answer(training_plan_page(plan, details), plan)
