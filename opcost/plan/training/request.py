"""What a training search is asked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from opcost.architectures.loading import adapter_flags
from opcost.errors import InputError, unknown_name
from opcost.spec.cases import check_count
from opcost.training.case import TrainingCase

MAX_TRAINING_GPUS = 2**17
MAX_GPU_KINDS = 16
DEFAULT_TOP = 5
SEARCHED = ("micro_batch", "grad_accum", "tp", "pp", "cp", "ep", "virtual_stages", "sharding", "recompute")


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """`global_batch` counts sequences per optimizer step. Without it, each replica takes one micro-batch a step."""

    # One for each GPU kind, with its price and the given flags.
    cases: tuple[TrainingCase, ...]
    given: frozenset[str]
    global_batch: int | None
    top: int

    def pinned(self, name: str) -> Any:
        """None where the search may choose."""
        return getattr(self.cases[0], name) if name in self.given else None

    def on_stack(self, stack: str | None) -> TrainingRequest:
        return replace(self, cases=tuple(replace(case, stack=stack) for case in self.cases))


def training_request(
    model: str | Path,
    gpu: str | Path | Sequence[str | Path],
    gpu_price: float | Sequence[float] | None,
    options: Mapping[str, Any],
) -> TrainingRequest:
    """`options` are `global_batch`, `top` and the fields of a case. None means not given."""
    gpus = list(gpu) if isinstance(gpu, Sequence) and not isinstance(gpu, str) else [gpu]
    prices: list[float | None] = list(gpu_price) if isinstance(gpu_price, Sequence) else [gpu_price]
    if not any(price is not None for price in prices):
        prices = [None] * len(gpus)
    if not 1 <= len(gpus) <= MAX_GPU_KINDS:
        raise InputError(f"gpu names {len(gpus)} kinds; give 1 to {MAX_GPU_KINDS}.")
    if len(prices) != len(gpus):
        raise InputError(f"--gpu names {len(gpus)} GPUs, so --gpu-price needs as many prices, not {len(prices)}.")
    known = ["global_batch", "top", *(field.name for field in fields(TrainingCase))]
    if unknown := sorted(options.keys() - set(known)):
        raise unknown_name("argument", unknown[0], known)
    flags = {name: value for name, value in options.items() if value is not None}
    global_batch = flags.pop("global_batch", None)
    top = flags.pop("top", DEFAULT_TOP)
    check_count("top", top)
    flags = adapter_flags(model) | flags
    model = flags.pop("model", model)
    if global_batch is not None:
        check_count("global_batch", global_batch)
    cases = tuple(
        TrainingCase(model=model, gpu=kind, gpu_price=price, **flags) for kind, price in zip(gpus, prices, strict=True)
    )
    check_count("gpus", cases[0].gpus, MAX_TRAINING_GPUS)
    return TrainingRequest(cases=cases, given=frozenset(flags), global_batch=global_batch, top=top)
