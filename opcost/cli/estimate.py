"""`opcost estimate step` and `opcost estimate serving`."""

from pathlib import Path
from typing import Annotated, Any

from opcost.cli import options as o
from opcost.cli.output import Destination
from opcost.predictor import load, open_context


def answer(kind: str, flags: dict[str, Any], predictor: str | None, runs: Path | None, to: Destination) -> None:
    if runs is not None:
        from opcost.cli.many import estimate_runs

        estimate_runs(open_context(predictor), kind, runs, flags, to)
        return
    o.require_model_and_gpu(flags)
    to.show_estimate(getattr(load(predictor), kind)(**flags))


def step(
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
    batch: Annotated[int | None, o.option("Sequences in the batch.", 1)] = None,
    input_len: o.InputLen = None,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """A static batch: prefill_ms for all its prompts, and decode_ms for the next token."""
    answer("step", o.given(locals()), predictor, runs, Destination(as_json, out, report, runs))


def serving(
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
    concurrency: o.Concurrency = None,
    input_len: o.InputLen = None,
    output_len: o.OutputLen = None,
    token_budget: o.TokenBudget = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Steady load: mean TTFT and TPOT, throughput and memory."""
    answer("serving", o.given(locals()), predictor, runs, Destination(as_json, out, report, runs))
