"""The training question. Field names are the flags' and the runs files' column names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from opcost.errors import InputError
from opcost.spec.cases import check_choice, check_count, check_counts, check_positive

# The later a value of `sharding`, `recompute` or `loss`, the less memory it takes.
CHOICES: dict[str, tuple[str, ...]] = {
    "stack": ("transformers", "torchtune", "torchtitan", "megatron", "other"),
    "precision": ("amp", "mixed", "pure", "fp8"),
    "sharding": ("none", "zero1", "zero2", "full"),
    "recompute": ("none", "selective", "per-op", "full"),
    "lora_targets": ("qv", "attention", "all"),
    "base_weights": ("bf16", "int8", "nf4", "int4"),
    "loss": ("plain", "fused", "chunked"),
    "optimizer": ("adamw", "adamw8bit"),
    "grad_dtype": ("bf16", "fp32"),
}
COUNTS = ("gpus", "seq_len", "micro_batch", "grad_accum", "tp", "pp", "cp", "ep", "virtual_stages")
_MAX_LORA_RANK = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingCase:
    """A field left as None takes its stack's or its checkpoint's default. A `lora_rank` of 0 trains every weight."""

    model: str | Path
    gpu: str | Path
    gpus: int = 1
    precision: str = "mixed"
    seq_len: int = 2048
    micro_batch: int = 1
    grad_accum: int = 1
    tp: int = 1
    pp: int = 1
    sharding: str = "none"
    recompute: str = "none"
    compile: bool = False
    tokens: float | None = None
    stack: str | None = None
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    lora_rank: int = 0
    lora_targets: str | None = None
    base_weights: str | None = None
    loss: str | None = None
    fused_kernels: bool | None = None
    optimizer: str = "adamw"
    grad_dtype: str | None = None
    gpu_price: float | None = None

    def __post_init__(self) -> None:
        check_counts(self, *COUNTS)
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value is not None or self.__dataclass_fields__[name].default is not None:
                check_choice(name, value, choices)
        check_positive("tokens", self.tokens)
        check_positive("gpu_price", self.gpu_price)
        self._check_adapters()

    def _check_adapters(self) -> None:
        if self.lora_rank:
            check_count("lora_rank", self.lora_rank, _MAX_LORA_RANK)
        elif self.lora_targets:
            raise InputError(f"lora_targets is {self.lora_targets}, but there are no adapters. Give --lora-rank.")
        elif self.base_weights not in (None, "bf16"):
            raise InputError(f"base_weights is {self.base_weights}, which can only be frozen. Give --lora-rank.")
        if self.base_weights not in (None, "bf16") and self.precision == "fp8":
            raise InputError(f"precision is fp8, but {self.base_weights} weights are multiplied in bf16. Use mixed.")
