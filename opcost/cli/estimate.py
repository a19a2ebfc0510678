"""`opcost estimate ops`, `step`, `serving` and `training`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from opcost.answers.answer import Answer, estimate_answer
from opcost.cli import options as o
from opcost.cli.flags import require_model_and_gpu, with_flags
from opcost.cli.output import Destination
from opcost.context import Context, open_context
from opcost.errors import DoesNotFitError, InputError
from opcost.predictor import Predictor
from opcost.progress import progress
from opcost.report.labels import settings_text
from opcost.report.page import merged_notes
from opcost.results import flat_result
from opcost.spec.cases import ServingCase, StepCase, TrainingCase
from opcost.spec.fields import Spec
from opcost.spec.op_table import OpTableSpec
from opcost.spec.question import GivenFlags, Question, pairings

_MAX_PAIRINGS = 100_000
_MAX_TRAINING_PAIRINGS = 10_000
# A comma in these is likelier to be part of one value, as in a log's 158,517 tokens.
_NEVER_LISTED = ("model", "kv_cache_tokens", "token_budget", "requests", "tokens")


def _sweep_training(context: Context, shared: GivenFlags, points: list[GivenFlags], to: Destination) -> None:
    """A point with no answer says why, and the rest go on."""
    from opcost.report.training_pages import sweep_page

    rows = []
    failures = []
    notes_by_point = []
    for point in progress(points, len(points), "Estimating"):
        try:
            estimate = Predictor(context).training(**shared, **point)
        except (InputError, DoesNotFitError) as error:
            failures.append(error)
            rows.append(point | {"error": str(error)})
        else:
            rows.append(point | flat_result(estimate))
            notes_by_point.append((settings_text(point, in_full=True), estimate.notes))
    if len(failures) == len(points):
        raise failures[0]
    notes = merged_notes(notes_by_point)
    page = sweep_page(shared, list(points[0]), rows, notes)
    to.show(Answer(page, {"inputs": shared, "rows": rows, "notes": notes}, rows))


def _estimate(kind: str, flags: GivenFlags, predictor: str | None, to: Destination, explain: bool) -> None:
    """One estimate, the rows of a runs file, or where flags list several values, every pairing of them."""
    shared, points = pairings(flags, _MAX_TRAINING_PAIRINGS if kind == "training" else _MAX_PAIRINGS)
    if explain and (points or to.input_file or to.out):
        raise InputError("--explain shows one estimate, so it goes with no lists of values, --runs or --out.")
    if to.input_file:
        from opcost.cli.many import estimate_runs

        estimate_runs(open_context(predictor), kind, to.input_file, flags, to)
        return
    require_model_and_gpu(flags)
    context = open_context(predictor)
    if points and kind == "training":
        _sweep_training(context, shared, points, to)
    elif points:
        from opcost.cli.many import estimate_table

        estimate_table(context, kind, points, shared, to)
    else:
        estimate = getattr(Predictor(context), kind)(**flags)
        if explain:
            from opcost.cli.explain import show_explained

            show_explained(context, flags, estimate, to)
        else:
            to.show(estimate_answer(estimate))


def _command(kind: str, case: type[Spec], summary: str) -> Callable[..., None]:
    def command(
        flags: GivenFlags,
        predictor: o.PredictorFolder = None,
        runs: o.Runs = None,
        out: o.Out = None,
        report: o.Report = None,
        as_json: o.Json = False,
        explain: o.Explain = False,
    ) -> None:
        _estimate(kind, flags, predictor, Destination(as_json, out, report, runs), explain)

    command.__doc__ = summary
    lists = [name for name, each in case.FLAGS.items() if each.values.kind is not bool and name not in _NEVER_LISTED]
    return with_flags(Question([case], lists))(command)


step = _command("step", StepCase, "A static batch: prefill_ms for all its prompts, and decode_ms for the next token.")
serving = _command("serving", ServingCase, "Steady load: mean TTFT and TPOT, throughput, memory and cost.")
training = _command("training", TrainingCase, "One optimizer step: its time, tokens/s, MFU, memory and cost.")


@with_flags(Question([OpTableSpec]))
def ops(
    flags: GivenFlags,
    file: Annotated[Path, typer.Argument(help="An op table. With a latency column, the errors are shown too.")],
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Each row of an op table, with predicted_ms, low_ms, high_ms and basis."""
    from opcost.cli.many import estimate_op_file

    to = Destination(as_json, out, report, file)
    estimate_op_file(open_context(predictor), file, OpTableSpec(**flags), to)
