"""`opcost fit`."""

from pathlib import Path
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.cli.flags import with_flags
from opcost.context import Context, open_context
from opcost.models.export import Export
from opcost.models.export_writing import check_destination, save_export
from opcost.report.page import Page
from opcost.report.terminal import print_json, print_page
from opcost.spec.op_table import OpTableSpec
from opcost.spec.question import GivenFlags, Question


@with_flags(Question([OpTableSpec]))
def fit(
    flags: GivenFlags,
    files: Annotated[list[Path], typer.Argument(help="Op tables, or folders of them.")],
    out: o.OutFolder,
    base: Annotated[str | None, o.option("An export to extend, or `default`.", metavar="DIR|default")] = None,
    model: Annotated[str, typer.Option(help="The model type: boosted, roofline, lightgbm or forest.")] = "boosted",
    seed: Annotated[int, typer.Option(min=0, max=2**30, help="The same seed gives the same predictor.")] = 0,
    overwrite: Annotated[
        bool,
        o.option("Replace the export in --out, even if that loses tables or calibrations.", None, "--overwrite"),
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Learn a predictor from op tables: from these alone, or on top of --base."""
    from opcost.cases.op_rows import table_defaults
    from opcost.cli.catalog import coverage_rows, coverage_table
    from opcost.models.training import Recipe, describe
    from opcost.pipeline.ops.fit import fit_tables, read_tables

    check_destination(out)
    recipe = Recipe(name=model, seed=seed)
    context = open_context(base) if base else Context(Export())
    tables = read_tables(files, table_defaults(context, OpTableSpec(**flags)))
    planned = [describe(table, None, "table") for table in tables]
    check_destination(out, base=context.export, fitted=planned, overwrite=overwrite)
    export = fit_tables(tables, recipe, context.export if base else None)
    save_export(export, out, overwrite=overwrite)
    rows = coverage_rows(export.entries[len(context.export.entries) :])
    if as_json:
        print_json({"out": str(out), "tables": rows})
    else:
        print_page(Page(f"Wrote {out}. Use it with --predictor {out}", [coverage_table(rows)]))
