"""`opcost plan training`."""

from typing import Annotated

from opcost.cli import options as o
from opcost.cli.output import Destination
from opcost.predictor import load


def training(
    model: o.Model = None,
    gpu: o.Gpu = None,
    gpus: o.Gpus = None,
    seq_len: o.SeqLen = None,
    global_batch: Annotated[int | None, o.option("Sequences per optimizer step.", "one micro-batch per rank")] = None,
    precision: o.Precision = None,
    compile: o.Compile = None,
    tokens: o.Tokens = None,
    micro_batch: o.MicroBatch = None,
    grad_accum: o.GradAccum = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    sharding: o.Sharding = None,
    recompute: o.Recompute = None,
    top: o.Top = None,
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """The fastest micro-batch, accumulation, recomputation, sharding, tp and pp that fit."""
    flags = o.given(locals())
    o.require_model_and_gpu(flags)
    to, opened = Destination(as_json, out, report), load(predictor)
    to.show_plan(opened.plan_training(**flags), opened)
