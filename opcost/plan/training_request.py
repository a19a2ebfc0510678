"""What a training search is asked."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opcost.estimate.cases import check_count

if TYPE_CHECKING:
    pass

MAX_TRAINING_GPUS = 2**17


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """`global_batch` counts sequences per optimizer step. Without it, each replica takes one micro-batch a step."""

    model: str | Path
    gpu: str | Path
    gpus: int = 1
    seq_len: int = 2048
    global_batch: int | None = None
    precision: str = "mixed"
    compile: bool = False
    tokens: float | None = None
    top: int = 5
    micro_batch: int | None = None
    grad_accum: int | None = None
    tp: int | None = None
    pp: int | None = None
    sharding: str | None = None
    recompute: str | None = None

    def __post_init__(self) -> None:
        check_count("gpus", self.gpus, MAX_TRAINING_GPUS)
        for name in ("global_batch", "top", "micro_batch", "grad_accum", "tp", "pp"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
