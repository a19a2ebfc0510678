"""A training question with its model, GPU and stack looked up, and every default filled in."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opcost.architectures.layers import Architecture
from opcost.errors import InputError
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.layout import TrainingLayout, training_layout
from opcost.estimate.training.stacks import PLAIN_PYTORCH, PYTORCH_WITH_FUSED_ADAM, STACKS, UNNAMED_FRAMEWORK, Stack
from opcost.features.gpus import Gpu

# A fork or a plug-in can add any other setting to a stack, but these need another trainer.
_STRUCTURAL = ("pp", "base_weights")


@dataclass(frozen=True, kw_only=True)
class Setup:
    architecture: Architecture
    gpu: Gpu
    case: TrainingCase
    stack: Stack
    layout: TrainingLayout

    @property
    def tokens_per_step(self) -> int:
        return self.case.seq_len * self.case.micro_batch * self.case.grad_accum * self.layout.dp

    @property
    def pass_tokens(self) -> int:
        """The tokens that one GPU takes through its layers in one micro-batch."""
        return self.case.micro_batch * self.case.seq_len // self.layout.cp

    @property
    def frozen(self) -> bool:
        """Whether only adapters are trained."""
        return bool(self.case.lora_rank)

    @property
    def eager(self) -> bool:
        """Whether norms and activations run as chains of plain PyTorch ops."""
        return not (self.case.compile or self.case.fused_kernels)

    @property
    def fully_sharded(self) -> bool:
        return self.case.sharding == "full" and self.layout.replicas > 1

    @property
    def fp32_weights(self) -> bool:
        """Whether the trained weights are stored in fp32."""
        return _fp32_weights(self.case, self.stack)

    @property
    def autocast(self) -> bool:
        """Whether each matrix product casts fp32 weights as it runs. Full sharding casts them as it gathers."""
        return self.fp32_weights and not self.frozen and not self.fully_sharded

    @property
    def residual_bytes(self) -> int:
        full_amp = self.case.precision == "amp" and not self.frozen
        return 4 if full_amp or self.autocast else 2


def _fp32_weights(case: TrainingCase, stack: Stack) -> bool:
    if case.precision == "amp" or (case.lora_rank and stack.fp32_adapters):
        return True
    return case.precision != "pure" and case.sharding in stack.fp32_weights_under


def stack_name(case: TrainingCase) -> str | None:
    """Adapters with no stack named are taken to be PEFT's."""
    if case.stack is None and case.lora_rank:
        return "transformers" if case.pp == 1 else "other"
    return case.stack


def stack_of(case: TrainingCase) -> Stack:
    if name := stack_name(case):
        return STACKS[name]
    if case.precision not in ("amp", "pure"):
        return UNNAMED_FRAMEWORK
    return PYTORCH_WITH_FUSED_ADAM if case.compile else PLAIN_PYTORCH


def unoffered(case: TrainingCase, stack: Stack) -> list[str]:
    """The flags whose values the stack has no setting for."""
    names = [name for name, offered in stack.offers.items() if getattr(case, name) not in (None, *offered)]
    has_replicas = case.gpus > case.tp * case.pp
    return [name for name in names if name != "sharding" or has_replicas]


def _with_defaults(case: TrainingCase, stack: Stack) -> TrainingCase:
    fp32_gradients = _fp32_weights(case, stack) or (stack.fp32_gradients and case.precision != "pure")
    # Compiled with the model, a loss on bf16 weights becomes one kernel.
    compiled_loss = stack.cautious and case.compile and case.precision == "pure"
    return replace(
        case,
        stack=stack_name(case),
        lora_rank=case.lora_rank or 0,
        lora_targets=case.lora_targets or ("all" if case.lora_rank else None),
        loss=case.loss or ("fused" if compiled_loss else stack.loss),
        fused_kernels=stack.fused_kernels if case.fused_kernels is None else case.fused_kernels,
        grad_dtype=case.grad_dtype or ("fp32" if fp32_gradients else "bf16"),
    )


def set_up(architecture: Architecture, gpu: Gpu, case: TrainingCase) -> Setup:
    """Refuses a combination that cannot run, whatever the memory."""
    layout = training_layout(architecture, case)
    if case.precision == "fp8" and not gpu.supports("fp8"):
        raise InputError(f"precision is fp8, but {gpu.name} has no fp8 unit. Use mixed.")
    stack = stack_of(case)
    for name in unoffered(case, stack):
        if name in _STRUCTURAL:
            offered = " or ".join(map(str, stack.offers[name]))
            raise InputError(f"{name} is {getattr(case, name)}, but {stack_name(case)} trains only with {offered}.")
    return Setup(architecture=architecture, gpu=gpu, case=_with_defaults(case, stack), stack=stack, layout=layout)
