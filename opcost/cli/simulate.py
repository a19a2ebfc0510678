"""`opcost simulate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from opcost.cli import options as o
from opcost.cli import traffic_options as t
from opcost.cli.output import Destination, check_not_an_input, write_rows
from opcost.errors import InputError
from opcost.predictor import open_context
from opcost.report.terminal import print_json, print_page
from opcost.results import flat_result

if TYPE_CHECKING:
    from opcost.serving.simulate.result import Simulation

# The flags that set the load. One of them may list several values, which gives a load curve.
_LOADS = {"request_rate": float, "concurrency": int, "speed_up": float}
_MAX_LOADS = 100


def simulate(
    model: o.Model = None,
    gpu: o.Gpu = None,
    engine: o.Engine = None,
    engine_version: o.EngineVersion = None,
    weights: o.Weights = None,
    kv_cache: o.KvCache = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    attention_dp: o.AttentionDp = None,
    request_rate: Annotated[
        str | None, o.option("Requests a second; inf sends all at once. A list such as 5,10,20 gives a load curve.")
    ] = None,
    burstiness: t.Burstiness = None,
    concurrency: Annotated[
        str | None, o.option("Alone, clients in a closed loop. With a rate, the most requests in flight. Takes a list.")
    ] = None,
    requests: t.Requests = None,
    seed: t.Seed = None,
    input_len: o.InputLen = None,
    input_len_std: t.InputLenStd = None,
    output_len: o.OutputLen = None,
    output_len_std: t.OutputLenStd = None,
    lengths: t.Lengths = None,
    trace: t.Trace = None,
    speed_up: Annotated[str | None, o.option("Replay the trace this many times faster. Takes a list.", 1)] = None,
    prefix_len: t.PrefixLen = None,
    prefix_count: t.PrefixCount = None,
    prefix_cache: t.PrefixCache = None,
    draft_method: t.DraftMethod = None,
    draft_tokens: t.DraftTokens = None,
    accepted_length: t.AcceptedLength = None,
    replicas: t.Replicas = None,
    prefill_workers: t.PrefillWorkers = None,
    prefill_tp: t.PrefillTp = None,
    prefill_token_budget: t.PrefillTokenBudget = None,
    prefill_max_seqs: t.PrefillMaxSeqs = None,
    token_budget: o.TokenBudget = None,
    chunked_prefill: o.ChunkedPrefill = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
    kv_cache_tokens: t.KvCacheTokens = None,
    slo: t.Slo = None,
    gpu_price: o.GpuPrice = None,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    requests_out: Annotated[Path | None, o.option("Write one row per request.", metavar="FILE")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Real traffic, request by request: latency percentiles, throughput, and whether the deployment keeps up."""
    flags = o.given(locals())
    to = Destination(as_json, out, report, runs)
    flags["slo"] = tuple(slo or ())
    loads = {name: o.comma_list(name, flags[name], kind) for name, kind in _LOADS.items() if name in flags}
    flags |= {name: values[0] for name, values in loads.items()}
    curve = {name: values for name, values in loads.items() if len(values) > 1}
    _check_outputs(to, requests_out, is_one_run=not curve and runs is None)
    if runs is None:
        _simulate(flags, curve, predictor, to, requests_out)
        return
    if curve:
        raise InputError("lists of values cannot be combined with --runs; put them in the file's rows.")
    from opcost.cli.many import estimate_runs

    estimate_runs(open_context(predictor), "simulate", runs, flags, to)


def _check_outputs(to: Destination, requests_out: Path | None, *, is_one_run: bool) -> None:
    if requests_out is None:
        return
    if not is_one_run:
        raise InputError("--requests-out is for one simulation, not for a list of loads or --runs.")
    if any(path and path.resolve() == requests_out.resolve() for path in (to.out, to.report)):
        raise InputError(f"{requests_out}: two outputs name the same file; one would replace the other.")
    Destination(False, requests_out, None)  # refuses a folder or a format that we do not write


def _simulate(
    flags: dict[str, Any],
    curve: dict[str, list[Any]],
    predictor: str | None,
    to: Destination,
    requests_out: Path | None,
) -> None:
    from opcost.report.simulation_pages import load_curve_page, simulation_page
    from opcost.serving.simulate.case import SimulationCase
    from opcost.serving.simulate.run import simulate, simulate_curve

    o.require_model_and_gpu(flags)
    if len(curve) > 1:
        raise InputError(f"only one flag can list loads, not both {' and '.join(curve)}.")
    first = SimulationCase(**flags)
    cases = [replace(first, **{name: value}) for name, values in curve.items() for value in values] or [first]
    if len(cases) > _MAX_LOADS:
        raise InputError(f"the load curve has {len(cases):,} points; the limit is {_MAX_LOADS}.")
    context = open_context(predictor)
    results = simulate_curve(context, cases) if curve else [simulate(context, first)]
    for path in filter(None, (to.out, requests_out)):
        check_not_an_input(path)
    page = load_curve_page(results, next(iter(curve))) if curve else simulation_page(results[0])
    to.write_report(page)
    if to.out:
        _write_results(results, to.out)
    if requests_out:
        write_rows(results[0].to_frame(), requests_out)
    if not to.as_json:
        print_page(page)
    elif curve:
        print_json({"rows": [result.to_dict() | {name: result.inputs[name] for name in curve} for result in results]})
    else:
        print_json(results[0].to_dict())


def _write_results(results: "list[Simulation]", path: Path) -> None:
    import pandas as pd

    rows = [{**result.inputs, "slo": " ".join(result.inputs["slo"]), **flat_result(result)} for result in results]
    write_rows(pd.DataFrame(rows), path)
