"""`opcost plan serving`, `batch` and `training`."""

import math
from collections.abc import Callable

from opcost.answers import plans
from opcost.answers.answer import Answer
from opcost.cli import options as o
from opcost.cli.flags import require_model_and_gpu, with_flags
from opcost.cli.output import Destination
from opcost.context import open_context
from opcost.interruption import ending_early_on_interrupt
from opcost.spec.question import GivenFlags


def _as_planned(from_file: GivenFlags, typed: GivenFlags) -> GivenFlags:
    """A file counts the clients of all replicas, as `simulate` does. A daily load that is typed replaces its rate."""
    if isinstance(clients := from_file.get("concurrency"), int):
        from_file = from_file | {"concurrency": math.ceil(clients / from_file.get("replicas", 1))}
    replaced = {"daily_load": "request_rate", "request_rate": "daily_load"}
    return {name: value for name, value in from_file.items() if replaced.get(name) not in typed}


def _command(answer: Callable[..., Answer], summary: str) -> Callable[..., None]:
    def command(
        flags: GivenFlags,
        predictor: o.PredictorFolder = None,
        save: o.Save = None,
        out: o.Out = None,
        report: o.Report = None,
        as_json: o.Json = False,
    ) -> None:
        require_model_and_gpu(flags)
        to = Destination(as_json, out, report, extra_file=save)
        context = open_context(predictor)
        with ending_early_on_interrupt():
            to.show_plan(answer(context, flags, in_detail=bool(report)), predictor)

    command.__doc__ = summary
    return command


serving = with_flags(plans.SERVING_PLAN, adapt_config=_as_planned)(
    _command(
        plans.serving_plan_answer,
        "What to rent and how to launch it: the cheapest deployment for your traffic within your limits.",
    )
)
batch = with_flags(plans.BATCH_PLAN)(
    _command(plans.batch_plan_answer, "The cheapest way through a number of documents, by a deadline if there is one.")
)
training = with_flags(plans.TRAINING_PLAN)(
    _command(
        plans.training_plan_answer,
        "The fastest or cheapest GPU kind, layout, sharding, recomputation and batch that fit.",
    )
)
