"""`opcost simulate`."""

from pathlib import Path
from typing import Annotated

from opcost.cli import options as o
from opcost.cli.flags import GivenFlags, pairings, require_model_and_gpu, with_flags
from opcost.cli.output import Destination
from opcost.context import open_context
from opcost.errors import InputError
from opcost.files.row_writing import write_rows
from opcost.results import flat_result
from opcost.spec.cases import SimulationCase

# The flags that set the load. One of them may list several values, which gives a load curve.
_LOADS = ("request_rate", "concurrency", "speed_up")
_MAX_LOADS = 100


@with_flags(SimulationCase, lists=_LOADS)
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
    from opcost.report.simulation_pages import load_curve_page, simulation_page
    from opcost.serving.simulate.cliff import hit_rate_curve
    from opcost.serving.simulate.run import simulate, simulate_curve

    to = Destination(as_json, out, report, runs, requests_out)
    shared, points = pairings(flags, _MAX_LOADS)
    if requests_out and (points or runs):
        raise InputError("--requests-out is for one simulation, not for a list of loads or --runs.")
    if runs:
        from opcost.cli.many import estimate_runs

        estimate_runs(open_context(predictor), "simulate", runs, flags, to)
        return
    require_model_and_gpu(flags)
    if points and len(points[0]) > 1:
        raise InputError(f"only one flag can list loads, not both {' and '.join(points[0])}.")
    cases = [SimulationCase(**shared, **point) for point in points or [{}]]
    context = open_context(predictor)
    results = simulate_curve(context, cases) if points else [simulate(context, cases[0])]
    rows = [{**result.inputs, "slo": " ".join(result.inputs["slo"]), **flat_result(result)} for result in results]
    if points:
        (load,) = points[0]
        curve = [result.to_dict() | {load: result.inputs[load]} for result in results]
        to.show(load_curve_page(results, load), {"rows": curve}, rows)
        return
    if requests_out:
        to.check_not_inputs()
        write_rows(results[0].to_frame(), requests_out)
    live_sessions = results[0].live_sessions
    cliff = hit_rate_curve(context, cases[0], live_sessions) if report and live_sessions else []
    to.show(simulation_page(results[0], cliff), results[0].to_dict(), rows)
