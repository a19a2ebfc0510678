"""`opcost simulate`."""

from pathlib import Path
from typing import Annotated

from opcost.answers.simulation import SIMULATION, simulation_answer
from opcost.cli import options as o
from opcost.cli.flags import require_model_and_gpu, with_flags
from opcost.cli.output import Destination
from opcost.context import open_context
from opcost.errors import InputError
from opcost.files.row_writing import write_rows
from opcost.spec.question import GivenFlags


@with_flags(SIMULATION)
def simulate(
    flags: GivenFlags,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    requests_out: Annotated[Path | None, o.option("Write one row per request.", metavar="FILE")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Real traffic, request by request: latency percentiles, throughput, and whether the deployment keeps up."""
    to = Destination(as_json, out, report, runs, requests_out)
    if requests_out and (runs or any(isinstance(value, list) for value in flags.values())):
        raise InputError("--requests-out is for one simulation, not for a list of loads or --runs.")
    if runs:
        from opcost.cli.many import estimate_runs

        estimate_runs(open_context(predictor), "simulate", runs, flags, to)
        return
    require_model_and_gpu(flags)
    answer, results = simulation_answer(open_context(predictor), flags, in_detail=bool(report))
    if requests_out:
        to.check_not_inputs()
        write_rows(results[0].to_frame(), requests_out)
    to.show(answer)
