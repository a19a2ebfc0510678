"""`opcost plan serving`."""

from typing import Annotated

from opcost.cli import options as o
from opcost.cli.output import Destination
from opcost.predictor import load


def serving(
    model: o.Model = None,
    gpu: Annotated[str | None, o.option("One GPU, or several separated by commas.")] = None,
    max_gpus: Annotated[int | None, o.option("Most GPUs to use.", 8)] = None,
    input_len: o.InputLen = None,
    output_len: o.OutputLen = None,
    max_ttft_ms: Annotated[float | None, o.option("Limit on mean time to first token.")] = None,
    max_tpot_ms: Annotated[float | None, o.option("Limit on mean time per output token.")] = None,
    request_rate: Annotated[float | None, o.option("Requests per second to serve with the fewest GPUs.")] = None,
    gpu_price: Annotated[str | None, o.option("Price per GPU-hour, one for each GPU, to rank by cost.")] = None,
    pessimistic: Annotated[
        bool, o.option("Judge limits by the worse end of each range.", None, "--pessimistic")
    ] = False,
    mode: Annotated[str | None, o.option("aggregated or disaggregated.", "both")] = None,
    engine: Annotated[str | None, o.option("vllm, sglang or trtllm.", "all three")] = None,
    engine_version: o.EngineVersion = None,
    weights: o.Weights = None,
    kv_cache: o.KvCache = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    attention_dp: o.AttentionDp = None,
    concurrency: o.Concurrency = None,
    token_budget: o.TokenBudget = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
    top: o.Top = None,
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """The most tokens/s per GPU within latency limits, over engines, layouts, replicas and concurrency."""
    flags = o.given(locals())
    o.require_model_and_gpu(flags)
    to = Destination(as_json, out, report)
    flags["gpu"] = o.comma_list("gpu", flags["gpu"])
    flags["gpu_price"] = o.comma_list("gpu_price", gpu_price, float) if gpu_price else ()
    opened = load(predictor)
    to.show_plan(opened.plan_serving(**flags), opened)
