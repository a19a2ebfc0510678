"""`opcost estimate training`."""

import math
from itertools import product
from typing import Annotated

from opcost.cli import options as o
from opcost.cli import training_options as t
from opcost.cli.estimate import answer
from opcost.cli.explain import Explain
from opcost.cli.output import Destination
from opcost.errors import InputError
from opcost.predictor import open_context
from opcost.training.case import CHOICES, COUNTS

_MAX_SWEEP = 10_000
_SWEPT = dict.fromkeys((*COUNTS, "lora_rank"), int) | dict.fromkeys(CHOICES, str.lower)


def training(
    model: o.Model = None,
    gpu: o.Gpu = None,
    gpus: Annotated[str | None, t.swept("gpus")] = None,
    stack: Annotated[str | None, t.swept("stack")] = None,
    precision: Annotated[str | None, t.swept("precision")] = None,
    seq_len: Annotated[str | None, t.swept("seq_len")] = None,
    micro_batch: Annotated[str | None, t.swept("micro_batch")] = None,
    grad_accum: Annotated[str | None, t.swept("grad_accum")] = None,
    tp: Annotated[str | None, t.swept("tp")] = None,
    pp: Annotated[str | None, t.swept("pp")] = None,
    cp: Annotated[str | None, t.swept("cp")] = None,
    ep: Annotated[str | None, t.swept("ep")] = None,
    virtual_stages: Annotated[str | None, t.swept("virtual_stages")] = None,
    sharding: Annotated[str | None, t.swept("sharding")] = None,
    recompute: Annotated[str | None, t.swept("recompute")] = None,
    lora_rank: Annotated[str | None, t.swept("lora_rank")] = None,
    lora_targets: Annotated[str | None, t.swept("lora_targets")] = None,
    base_weights: Annotated[str | None, t.swept("base_weights")] = None,
    loss: Annotated[str | None, t.swept("loss")] = None,
    optimizer: Annotated[str | None, t.swept("optimizer")] = None,
    grad_dtype: Annotated[str | None, t.swept("grad_dtype")] = None,
    fused_kernels: t.FusedKernels = None,
    compile: t.Compile = None,
    tokens: t.Tokens = None,
    gpu_price: o.GpuPrice = None,
    explain: Explain = False,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """One optimizer step: its time, tokens/s, MFU, memory and cost."""
    flags = o.given(locals())
    to = Destination(as_json, out, report, runs)
    lists = {name: o.comma_list(name, flags[name], kind) for name, kind in _SWEPT.items() if name in flags}
    flags |= {name: values[0] for name, values in lists.items()}
    swept = {name: values for name, values in lists.items() if len(values) > 1}
    if not swept:
        answer("training", flags, predictor, runs, to, explain)
        return
    if explain:
        raise InputError("--explain shows one estimate, so it cannot be combined with lists of values.")
    if runs is not None:
        raise InputError("lists of values cannot be combined with --runs; put them in the file's rows.")
    o.require_model_and_gpu(flags)
    if (count := math.prod(map(len, swept.values()))) > _MAX_SWEEP:
        raise InputError(f"the sweep has {count:,} cases; the limit is {_MAX_SWEEP:,}.")
    from opcost.cli.training_sweep import estimate_sweep

    points = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    estimate_sweep(open_context(predictor), flags, points, to)
