"""`opcost plan serving`."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated

from opcost.cli import options as o
from opcost.cli import traffic_options as t
from opcost.cli.output import Destination, write_rows
from opcost.predictor import Predictor, open_context
from opcost.report.estimate_pages import time_table
from opcost.report.page import Table
from opcost.report.terminal import print_json, print_page
from opcost.spec.cases import DeploymentCase

if TYPE_CHECKING:
    from opcost.plan.result import ServingPlan


def serving(
    model: o.Model = None,
    gpu: Annotated[str | None, o.option("One GPU, or several separated by commas.")] = None,
    max_gpus: Annotated[int | None, o.option("Most GPUs to use.", 8)] = None,
    gpu_price: Annotated[str | None, o.option("Price per GPU-hour, one for each GPU, to rank by cost.")] = None,
    request_rate: Annotated[
        float | None, o.option("Requests a second to serve at the least cost.", "the highest that meets the limits")
    ] = None,
    slo: t.Slo = None,
    max_ttft_ms: Annotated[float | None, o.option("Limit on mean time to first token.")] = None,
    max_tpot_ms: Annotated[float | None, o.option("Limit on mean time per output token.")] = None,
    pessimistic: Annotated[
        bool, o.option("Judge limits by the worse end of each range.", None, "--pessimistic")
    ] = False,
    input_len: o.InputLen = None,
    input_len_std: t.InputLenStd = None,
    output_len: o.OutputLen = None,
    output_len_std: t.OutputLenStd = None,
    burstiness: t.Burstiness = None,
    lengths: t.Lengths = None,
    trace: t.Trace = None,
    speed_up: t.SpeedUp = None,
    requests: Annotated[int | None, o.option("Requests in each simulation.", "enough for it to settle")] = None,
    seed: t.Seed = None,
    prefix_len: t.PrefixLen = None,
    prefix_count: t.PrefixCount = None,
    prefix_cache: t.PrefixCache = None,
    draft_method: t.DraftMethod = None,
    draft_tokens: t.DraftTokens = None,
    accepted_length: t.AcceptedLength = None,
    mode: Annotated[str | None, o.option("aggregated or disaggregated.", "both")] = None,
    engine: Annotated[str | None, o.option("vllm, sglang or trtllm, or several with commas.", "all three")] = None,
    engine_version: o.EngineVersion = None,
    weights: o.Weights = None,
    kv_cache: o.KvCache = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    attention_dp: o.AttentionDp = None,
    replicas: t.Replicas = None,
    prefill_workers: t.PrefillWorkers = None,
    prefill_tp: Annotated[int | None, o.option("Tensor-parallel size of a prefill worker.")] = None,
    concurrency: Annotated[str | None, o.option("Clients per replica, in a closed loop. Takes a list.")] = None,
    token_budget: o.TokenBudget = None,
    chunked_prefill: o.ChunkedPrefill = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
    kv_cache_tokens: t.KvCacheTokens = None,
    top: o.Top = None,
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """What to rent and how to launch it: the cheapest deployment for your traffic within your limits."""
    flags = o.given(locals())
    from opcost.report.plan_page import plan_page

    o.require_model_and_gpu(flags)
    to = Destination(as_json, out, report)
    flags["gpu"] = o.comma_list("gpu", flags["gpu"])
    flags["gpu_price"] = o.comma_list("gpu_price", gpu_price, float) if gpu_price else ()
    if concurrency is not None:
        loads = o.comma_list("concurrency", concurrency, int)
        flags["concurrency"] = loads if len(loads) > 1 else loads[0]
    context = open_context(predictor)
    opened = Predictor(context)
    plan = opened.plan_serving(**flags)
    if report:
        its_gpu = next(label for label in flags["gpu"] if context.gpu(label).name == plan.best[0]["gpu"])
        to.write_report(plan_page(plan, _time_tables(opened, plan, flags["model"], its_gpu)))
    if out:
        write_rows(plan.to_frame(), out)
    if as_json:
        print_json(plan.to_dict())
    else:
        print_page(plan_page(plan))


def _time_tables(predictor: Predictor, plan: "ServingPlan", model: str, gpu: str) -> list[Table]:
    """Where a replica's time goes, in closed form. A simulation has no breakdown by op."""
    winner = plan.best[0]
    if winner["simulated"]:
        return []
    flags = {field.name: winner[field.name] for field in fields(DeploymentCase)}
    flags.update(model=model, gpu=gpu)
    input_len = plan.inputs["input_len"]
    if winner["mode"] == "aggregated":
        given = ("input_len", "output_len", "chunked_prefill", "max_seqs", "memory_fraction")
        flags |= {name: plan.inputs[name] for name in given}
        estimate = predictor.serving(**flags, concurrency=winner["concurrency"], token_budget=winner["token_budget"])
        return [time_table("Engine time during one request", estimate.breakdown)]
    layout = {name: winner[f"prefill_{name}"] for name in ("tp", "pp", "ep", "attention_dp")}
    context_len = input_len + plan.inputs["output_len"] // 2
    steps = {
        "prefill": predictor.step(**flags | layout, batch=winner["prefill_batch"], input_len=input_len),
        "decode": predictor.step(**flags, batch=winner["decode_batch"], input_len=context_len),
    }
    return [
        time_table(f"A {phase} worker's step", [part for part in step.breakdown if part.phase == phase])
        for phase, step in steps.items()
    ]
