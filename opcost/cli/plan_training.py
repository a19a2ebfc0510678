"""`opcost plan training`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

from opcost.cli import options as o
from opcost.cli import training_options as t
from opcost.cli.output import Destination
from opcost.predictor import open_context
from opcost.training.case import TrainingCase


def training(
    model: o.Model = None,
    gpu: Annotated[str | None, o.option("A GPU's name or spec file. Several, with commas, are compared.")] = None,
    gpu_price: Annotated[str | None, o.option("The price of one GPU for an hour; one for each --gpu.")] = None,
    gpus: t.Gpus = None,
    stack: t.Stack = None,
    seq_len: t.SeqLen = None,
    global_batch: Annotated[int | None, o.option("Sequences per optimizer step.", "one micro-batch per rank")] = None,
    precision: t.Precision = None,
    compile: t.Compile = None,
    tokens: t.Tokens = None,
    lora_rank: t.LoraRank = None,
    lora_targets: t.LoraTargets = None,
    base_weights: t.BaseWeights = None,
    optimizer: t.Optimizer = None,
    grad_dtype: t.GradDtype = None,
    micro_batch: t.MicroBatch = None,
    grad_accum: t.GradAccum = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    cp: t.Cp = None,
    ep: t.Ep = None,
    virtual_stages: t.VirtualStages = None,
    sharding: t.Sharding = None,
    recompute: t.Recompute = None,
    loss: t.Loss = None,
    fused_kernels: t.FusedKernels = None,
    top: o.Top = None,
    predictor: o.PredictorFolder = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """The fastest or cheapest GPU kind, layout, sharding, recomputation and batch that fit."""
    flags = o.given(locals())
    from opcost.plan.training.request import training_request
    from opcost.plan.training.search import plan_training
    from opcost.report.estimate_pages import breakdown_tables
    from opcost.report.training_pages import show, training_plan_page
    from opcost.training.estimate import estimate_training

    o.require_model_and_gpu(flags)
    to = Destination(as_json, out, report)
    model_label = flags.pop("model")
    gpu_list = flags.pop("gpu")
    kinds = [gpu_list] if "," not in gpu_list or Path(gpu_list).is_file() else o.comma_list("gpu", gpu_list)
    prices = o.comma_list("gpu_price", flags.pop("gpu_price"), float) if gpu_price else []
    context = open_context(predictor)
    plan = plan_training(context, training_request(model_label, kinds, prices, flags))

    winner = {field.name: plan.best[0][field.name] for field in fields(TrainingCase)}
    its_kind = next(kind for kind in kinds if context.gpu(kind).name == winner["gpu"])
    estimate = estimate_training(context, TrainingCase(**winner | {"model": model_label, "gpu": its_kind}))
    page = training_plan_page(plan, context.gpu(its_kind), breakdown_tables(estimate) if report else ())
    show(to, page, plan.to_dict(), plan.to_frame() if out else [])
