"""`opcost explain ops`, and what `--explain` adds to an estimate."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from opcost.answers.answer import Answer
from opcost.cli import options as o
from opcost.cli.flags import with_flags
from opcost.cli.output import Destination
from opcost.context import Context, open_context
from opcost.errors import InputError
from opcost.report.terminal import print_json, print_page
from opcost.results import Estimate
from opcost.spec.cases import TrainingCase
from opcost.spec.deployment import PlacementSpec
from opcost.spec.op_table import OpTableSpec
from opcost.spec.question import GivenFlags, Question
from opcost.training.result import TrainingEstimate

app = typer.Typer(no_args_is_help=True, help="Show where a number comes from.")
_SHOWN_ROWS = 10
_JSON_ROWS = 1000
_logger = logging.getLogger(__name__)


@app.command()
@with_flags(Question([OpTableSpec]))
def ops(
    flags: GivenFlags,
    file: Annotated[Path, typer.Argument(help="An op table, as for `estimate ops`.")],
    row: Annotated[list[int] | None, o.option("Only this row of the file. Repeatable.", "the first ten")] = None,
    predictor: o.PredictorFolder = None,
    as_json: o.Json = False,
) -> None:
    """For each row: the tables used, their nearest rows, the physical terms, and what to measure next."""
    from opcost.cases.op_rows import explain_ops, table_defaults
    from opcost.files.op_tables.rows import read_op_table
    from opcost.report.explanation_pages import row_page

    context = open_context(predictor)
    parsed = read_op_table(file, table_defaults(context, OpTableSpec(**flags)))
    numbers = list(parsed.sheet.cells.index)
    if missing := sorted(set(row or ()) - set(numbers)):
        raise InputError(f"{file} has no row {missing[0]}; its rows are numbered {numbers[0]} to {numbers[-1]}.")
    limit = _JSON_ROWS if as_json else _SHOWN_ROWS
    explained = explain_ops(context.bank, parsed, [numbers.index(each) for each in row] if row else range(limit))
    if as_json:
        print_json({"rows": [{**asdict(item.kernel), **_without_kernel(item)} for item in explained]})
    else:
        for item in explained:
            print_page(row_page(item))
            print()
    for name in parsed.unknown_ops:
        _logger.warning("%s: the op '%s' is not modelled.", file, name)
    if not row and len(numbers) > limit:
        _logger.info("These are the first %d of %d rows. Choose others with --row.", limit, len(numbers))


def _without_kernel(item: object) -> dict[str, object]:
    return {name: value for name, value in vars(item).items() if name != "kernel"}


def show_explained(context: Context, flags: GivenFlags, estimate: Estimate, to: Destination) -> None:
    """Show one estimate with the kernels behind it."""
    from opcost.collect.shapes import TIMED_OPS
    from opcost.report.estimate_pages import estimate_page
    from opcost.report.explanation_pages import least_sure, uses_blocks
    from opcost.serving.forward.explanation import explain_uses, serving_uses
    from opcost.training.estimate import training_uses

    if isinstance(estimate, TrainingEstimate):
        uses = training_uses(context, TrainingCase(**flags))
        titles = {use.phase: f"one micro-batch's {use.phase} pass" for use in uses}
    else:
        uses, titles = serving_uses(context.placement(PlacementSpec.of(flags)), estimate)
    explained = explain_uses(context.bank, uses)
    worst = least_sure(explained)
    advice = f"to narrow the range, start with {worst.name} in {worst.phase}: measure {worst.kernel.best_measurement}."
    if worst.kernel.op in TIMED_OPS:
        advice += " `opcost collect --model MODEL` times such rows."
    page = estimate_page(estimate)
    page = replace(page, blocks=[*page.blocks, *uses_blocks(explained, titles)], notes=[*page.notes, advice])
    explanation = {"steps": titles, "kernels": [asdict(use) for use in explained], "advice": advice}
    to.show(Answer(page, estimate.to_dict() | {"explanation": explanation}, []))
