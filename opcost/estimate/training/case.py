"""The training question. Field names are the flags' and the runs files' column names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from opcost.errors import InputError
from opcost.estimate.cases import check_choice, check_counts, check_positive

PRECISIONS = ("amp", "mixed", "pure", "fp8")
SHARDINGS = ("none", "zero1", "full")
RECOMPUTES = ("none", "selective", "full")


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingCase:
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

    def __post_init__(self) -> None:
        check_counts(self, "gpus", "seq_len", "micro_batch", "grad_accum", "tp", "pp")
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("sharding", self.sharding, SHARDINGS)
        check_choice("recompute", self.recompute, RECOMPUTES)
        check_positive("tokens", self.tokens)
        if self.gpus % (self.tp * self.pp):
            raise InputError(f"gpus is {self.gpus}; it must be a multiple of tp x pp = {self.tp * self.pp}.")

    @property
    def unfused(self) -> bool:
        """Plain PyTorch. Trainers that keep an fp32 master copy bring fused norm, activation and loss kernels."""
        return not self.compile and self.precision in ("amp", "pure")

    @property
    def tokens_per_step(self) -> int:
        return self.micro_batch * self.seq_len * self.grad_accum * self.data_parallel

    @property
    def data_parallel(self) -> int:
        return self.gpus // (self.tp * self.pp)
