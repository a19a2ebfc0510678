"""`opcost estimate`."""

import math
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from opcost.cli import options as o
from opcost.cli.output import Destination
from opcost.errors import InputError
from opcost.predictor import load, open_context

app = typer.Typer(no_args_is_help=True, help="Estimate ops, a static batch, a serving load or a training step.")
_MAX_SWEEP = 10_000
_SWEPT: dict[str, Any] = {
    **dict.fromkeys(("gpus", "seq_len", "micro_batch", "grad_accum", "tp", "pp"), int),
    **dict.fromkeys(("precision", "sharding", "recompute"), str.lower),
}


def _list_option(text: str, default: object) -> Any:
    return o.option(f"{text} A comma-separated list sweeps.", default)


def _estimate(kind: str, flags: dict[str, Any], predictor: str | None, runs: Path | None, to: Destination) -> None:
    if runs is not None:
        from opcost.cli.many import estimate_runs

        estimate_runs(open_context(predictor), kind, runs, flags, to)
        return
    o.require_model_and_gpu(flags)
    to.show_estimate(getattr(load(predictor), kind)(**flags))


@app.command()
def ops(
    file: Annotated[Path, typer.Argument(help="An op table. With a latency column, the errors are shown too.")],
    gpu: o.Gpu = None,
    engine: o.TableEngine = None,
    engine_version: o.EngineVersion = None,
    dtype: o.Dtype = None,
    op: o.Op = None,
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Each row of an op table, with predicted_ms, low_ms, high_ms and basis."""
    from opcost.cli.many import estimate_op_file
    from opcost.estimate.op_queries import table_defaults

    to, context = Destination(as_json, out, report, file), open_context(predictor)
    defaults = table_defaults(context, gpu, engine=engine, engine_version=engine_version, dtype=dtype, op=op)
    estimate_op_file(context, file, defaults, to)


@app.command()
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
    _estimate("step", o.given(locals()), predictor, runs, Destination(as_json, out, report, runs))


@app.command()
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
    _estimate("serving", o.given(locals()), predictor, runs, Destination(as_json, out, report, runs))


@app.command()
def training(
    model: o.Model = None,
    gpu: o.Gpu = None,
    gpus: Annotated[str | None, _list_option("GPUs in the whole job.", 1)] = None,
    precision: Annotated[str | None, _list_option("amp, mixed, pure or fp8.", "mixed")] = None,
    seq_len: Annotated[str | None, _list_option("Tokens per sequence.", 2048)] = None,
    micro_batch: Annotated[str | None, _list_option("Sequences per data-parallel rank and pass.", 1)] = None,
    grad_accum: Annotated[str | None, _list_option("Micro-batches per optimizer step.", 1)] = None,
    tp: Annotated[str | None, _list_option("Tensor-parallel size.", 1)] = None,
    pp: Annotated[str | None, _list_option("Pipeline-parallel size.", 1)] = None,
    sharding: Annotated[str | None, _list_option("none, zero1 or full.", "none")] = None,
    recompute: Annotated[str | None, _list_option("none, selective or full.", "none")] = None,
    compile: o.Compile = None,
    tokens: o.Tokens = None,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """One optimizer step: its time, tokens/s, MFU and peak memory."""
    flags = o.given(locals())
    to = Destination(as_json, out, report, runs)
    lists = {name: o.comma_list(name, flags[name], kind) for name, kind in _SWEPT.items() if name in flags}
    flags |= {name: values[0] for name, values in lists.items()}
    swept = {name: values for name, values in lists.items() if len(values) > 1}
    if not swept:
        _estimate("training", flags, predictor, runs, to)
        return
    if runs is not None:
        raise InputError("lists of values cannot be combined with --runs; put them in the file's rows.")
    if (count := math.prod(map(len, swept.values()))) > _MAX_SWEEP:
        raise InputError(f"the sweep has {count:,} cases; the limit is {_MAX_SWEEP:,}.")
    o.require_model_and_gpu(flags)
    from opcost.cli.many import estimate_sweep

    points = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    estimate_sweep(open_context(predictor), flags, points, to)
