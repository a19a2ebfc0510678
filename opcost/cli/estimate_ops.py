"""`opcost estimate ops`."""

from pathlib import Path
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.cli.output import Destination
from opcost.context import open_context


def ops(
    file: Annotated[Path, typer.Argument(help="An op table. With a latency column, the errors are shown too.")],
    gpu: o.Gpu = None,
    engine: o.TableEngine = None,
    engine_version: o.EngineVersion = None,
    dtype: o.Dtype = None,
    op: o.Op = None,
    column: o.Column = None,
    unit: o.Unit = None,
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Each row of an op table, with predicted_ms, low_ms, high_ms and basis."""
    from opcost.cases.op_rows import table_defaults
    from opcost.cli.many import estimate_op_file

    to, context = Destination(as_json, out, report, file), open_context(predictor)
    defaults = table_defaults(
        context, gpu, engine=engine, engine_version=engine_version, dtype=dtype, op=op, column=column, unit=unit
    )
    estimate_op_file(context, file, defaults, to)
