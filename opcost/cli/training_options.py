"""The training flags of `estimate`, `plan` and `calibrate`. None means not given."""

from dataclasses import fields
from typing import Annotated, Any

from opcost.cli.options import option
from opcost.training.case import CHOICES, TrainingCase

_DEFAULTS = {field.name: field.default for field in fields(TrainingCase)}
_HELP = {
    "gpus": "GPUs in the whole job.",
    "stack": "The trainer, whose defaults the other flags override:",
    "precision": "Number formats:",
    "seq_len": "Tokens per sequence.",
    "micro_batch": "Sequences per data-parallel rank and pass.",
    "grad_accum": "Micro-batches per optimizer step.",
    "tp": "Tensor-parallel size.",
    "pp": "Pipeline-parallel size.",
    "cp": "Context-parallel size: the GPUs that share one sequence.",
    "ep": "Expert-parallel size. It takes no GPUs of its own.",
    "virtual_stages": "Interleaved chunks per pipeline stage.",
    "sharding": "How replicas divide the state:",
    "recompute": "What backward computes again:",
    "lora_rank": "Train LoRA adapters of this rank; 0 trains every weight.",
    "lora_targets": "The projections with adapters, by default all:",
    "base_weights": "The frozen weights under adapters, by default the checkpoint's:",
    "loss": "The cross-entropy's kernel, by default the stack's:",
    "optimizer": "The optimizer:",
    "grad_dtype": "The gradients' format, by default the stack's:",
}


def _help(name: str) -> str:
    if name not in CHOICES:
        return _HELP[name]
    *first, last = CHOICES[name]
    return f"{_HELP[name]} {', '.join(first)} or {last}."


def single(name: str) -> Any:
    return option(_help(name))


def swept(name: str) -> Any:
    return option(f"{_help(name)} A comma-separated list sweeps.", _DEFAULTS[name])


Gpus = Annotated[int | None, single("gpus")]
Stack = Annotated[str | None, single("stack")]
Precision = Annotated[str | None, single("precision")]
SeqLen = Annotated[int | None, single("seq_len")]
MicroBatch = Annotated[int | None, single("micro_batch")]
GradAccum = Annotated[int | None, single("grad_accum")]
Cp = Annotated[int | None, single("cp")]
Ep = Annotated[int | None, single("ep")]
VirtualStages = Annotated[int | None, single("virtual_stages")]
Sharding = Annotated[str | None, single("sharding")]
Recompute = Annotated[str | None, single("recompute")]
LoraRank = Annotated[int | None, single("lora_rank")]
LoraTargets = Annotated[str | None, single("lora_targets")]
BaseWeights = Annotated[str | None, single("base_weights")]
Loss = Annotated[str | None, single("loss")]
Optimizer = Annotated[str | None, single("optimizer")]
GradDtype = Annotated[str | None, single("grad_dtype")]
Compile = Annotated[bool | None, option("Element-wise work is fused by torch.compile.", None, "--compile/--no-compile")]
FusedKernels = Annotated[
    bool | None,
    option("Norms, rotary embedding and activation are fused.", "the stack's", "--fused-kernels/--no-fused-kernels"),
]
Tokens = Annotated[float | None, option("Tokens in the whole run, such as 2e12, for its days, GPU-hours and cost.")]
