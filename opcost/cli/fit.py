"""`opcost fit`."""

from pathlib import Path
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.cli.page import Page
from opcost.cli.terminal import print_json, print_page
from opcost.estimate.context import Context
from opcost.models.export import Export, check_destination, write_export
from opcost.predictor import open_context


def fit(
    files: Annotated[list[Path], typer.Argument(help="Op tables, or folders of them.")],
    out: o.OutFolder,
    base: Annotated[str | None, o.option("An export to extend, or `default`.", metavar="DIR|default")] = None,
    gpu: o.Gpu = None,
    engine: o.TableEngine = None,
    engine_version: Annotated[str | None, o.option("The engine's version, if the table names none.")] = None,
    dtype: o.Dtype = None,
    op: o.Op = None,
    seed: Annotated[int, typer.Option(min=0, max=2**30, help="The same seed gives the same predictor.")] = 0,
    as_json: o.Json = False,
) -> None:
    """Learn a predictor from op tables: from these alone, or on top of --base."""
    from opcost.cli.catalog import coverage_rows, coverage_table
    from opcost.estimate.op_queries import table_defaults
    from opcost.pipeline.ops.fit import fit_files

    check_destination(out)
    context = open_context(base) if base else Context(Export())
    defaults = table_defaults(context, gpu, engine=engine, engine_version=engine_version, dtype=dtype, op=op)
    export = fit_files(files, defaults, context.export if base else None, seed)
    write_export(export, out)
    rows = coverage_rows(export.entries[len(context.export.entries) :])
    if as_json:
        print_json({"out": str(out), "tables": rows})
    else:
        print_page(Page(f"Wrote {out}. Use it with --predictor {out}", [coverage_table(rows)]))
