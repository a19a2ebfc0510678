"""`opcost explain ops`, and what `--explain` adds to an estimate."""

import logging
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opcost.cli import options as o
from opcost.cli.output import Destination
from opcost.context import Context
from opcost.errors import InputError
from opcost.predictor import Predictor, open_context
from opcost.report.terminal import print_json, print_page
from opcost.results import Estimate, ServingEstimate

if TYPE_CHECKING:
    from opcost.serving.forward.explanation import Use

app = typer.Typer(no_args_is_help=True, help="Show where a number comes from.")
Explain = Annotated[bool, o.option("Show the tables and terms behind the estimate.", None, "--explain")]
_SHOWN_ROWS = 10
_JSON_ROWS = 1000
_logger = logging.getLogger(__name__)


@app.command()
def ops(
    file: Annotated[Path, typer.Argument(help="An op table, as for `estimate ops`.")],
    row: Annotated[list[int] | None, o.option("Only this row of the file. Repeatable.", "the first ten")] = None,
    gpu: o.Gpu = None,
    engine: o.TableEngine = None,
    engine_version: o.EngineVersion = None,
    dtype: o.Dtype = None,
    op: o.Op = None,
    column: o.Column = None,
    unit: o.Unit = None,
    predictor: o.PredictorFolder = None,
    as_json: o.Json = False,
) -> None:
    """For each row: the tables used, their nearest rows, the physical terms, and what to measure next."""
    from opcost.cases.op_rows import explain_ops, table_defaults
    from opcost.files.op_tables.rows import read_op_table
    from opcost.report.explanation_pages import row_page

    context = open_context(predictor)
    flags = {"engine": engine, "engine_version": engine_version, "dtype": dtype, "op": op}
    parsed = read_op_table(file, table_defaults(context, gpu, column=column, unit=unit, **flags))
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


def _serving_uses(context: Context, flags: dict[str, Any], estimate: Estimate) -> tuple[list["Use"], dict[str, str]]:
    """A step of each phase that stands for the whole estimate, and a title for each."""
    from opcost.serving.forward.explanation import phase_uses
    from opcost.spec.cases import DeploymentCase

    given = {field.name: flags[field.name] for field in fields(DeploymentCase) if field.name in flags}
    placement = context.placement(DeploymentCase(**given))
    groups = placement.layout.attention_dp
    prompt_len = estimate.inputs["input_len"]
    if isinstance(estimate, ServingEstimate):
        prompts = 1
        sequences = max(round(estimate.running_sequences / groups / placement.layout.pp), 1)
        context_len = prompt_len + estimate.inputs["output_len"] // 2
    else:
        prompts = sequences = max(round(estimate.inputs["batch"] / groups), 1)
        context_len = prompt_len + 1
    uses = [
        *phase_uses(placement, "prefill", prompts, prompt_len),
        *phase_uses(placement, "decode", sequences, context_len),
    ]
    titles = {
        "prefill": f"a prefill of {prompts:,} x {prompt_len:,} tokens",
        "decode": f"a decode step of {sequences:,} x {context_len:,} cached tokens",
    }
    return uses, titles


def _training_uses(context: Context, flags: dict[str, Any]) -> tuple[list["Use"], dict[str, str]]:
    from opcost.training.case import TrainingCase
    from opcost.training.estimate import training_uses

    uses = training_uses(context, TrainingCase(**flags))
    return uses, {use.phase: f"one micro-batch's {use.phase} pass" for use in uses}


def show_explained(kind: str, flags: dict[str, Any], predictor: str | None, to: Destination) -> None:
    """Show one estimate with the kernels behind it."""
    from opcost.collect.shapes import TIMED_OPS
    from opcost.report.estimate_pages import estimate_page
    from opcost.report.explanation_pages import least_sure, uses_blocks
    from opcost.serving.forward.explanation import explain_uses

    if to.input_file or to.out:
        raise InputError("--explain shows one estimate, so it goes with neither --runs nor --out. Use --json.")
    o.require_model_and_gpu(flags)
    context = open_context(predictor)
    estimate = getattr(Predictor(context), kind)(**flags)
    uses, titles = _training_uses(context, flags) if kind == "training" else _serving_uses(context, flags, estimate)
    explained = explain_uses(context.bank, uses)
    worst = least_sure(explained)
    advice = f"to narrow the range, start with {worst.name} in {worst.phase}: measure {worst.kernel.best_measurement}."
    if worst.kernel.op in TIMED_OPS:
        advice += " `opcost collect --model MODEL` times such rows."
    page = estimate_page(estimate)
    page = replace(page, blocks=[*page.blocks, *uses_blocks(explained, titles)], notes=[*page.notes, advice])
    to.write_report(page)
    if to.as_json:
        kernels = [asdict(use) for use in explained]
        print_json(estimate.to_dict() | {"explanation": {"steps": titles, "kernels": kernels, "advice": advice}})
    else:
        print_page(page)
