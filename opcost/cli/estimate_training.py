"""`opcost estimate training`."""

import math
from itertools import product
from typing import Annotated, Any

from opcost.cli import options as o
from opcost.cli.estimate import answer
from opcost.cli.output import Destination
from opcost.errors import InputError
from opcost.predictor import open_context

_MAX_SWEEP = 10_000
_SWEPT: dict[str, Any] = {
    **dict.fromkeys(("gpus", "seq_len", "micro_batch", "grad_accum", "tp", "pp"), int),
    **dict.fromkeys(("precision", "sharding", "recompute"), str.lower),
}


def _list_option(text: str, default: object) -> Any:
    return o.option(f"{text} A comma-separated list sweeps.", default)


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
        answer("training", flags, predictor, runs, to)
        return
    if runs is not None:
        raise InputError("lists of values cannot be combined with --runs; put them in the file's rows.")
    if (count := math.prod(map(len, swept.values()))) > _MAX_SWEEP:
        raise InputError(f"the sweep has {count:,} cases; the limit is {_MAX_SWEEP:,}.")
    o.require_model_and_gpu(flags)
    from opcost.cli.many import estimate_sweep

    points = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    estimate_sweep(open_context(predictor), flags, points, to)
