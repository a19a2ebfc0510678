"""What a search is asked, and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opcost.errors import InputError
from opcost.estimate.cases import check_choice, check_count, check_positive

if TYPE_CHECKING:
    pass

MODES = ("aggregated", "disaggregated")
MAX_SERVING_GPUS = 4096
MAX_GPU_KINDS = 16


@dataclass(frozen=True, kw_only=True)
class ServingRequest:
    """A choice that is not None is pinned."""

    model: str | Path
    gpus: Sequence[str | Path]
    max_gpus: int = 8
    input_len: int = 1024
    output_len: int = 256
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    request_rate: float | None = None
    gpu_prices: Sequence[float] = ()
    pessimistic: bool = False
    top: int = 5
    mode: str | None = None
    engine: str | None = None
    engine_version: str = ""
    weights: str | None = None
    kv_cache: str | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    attention_dp: int | None = None
    concurrency: int | None = None
    token_budget: int | None = None
    max_seqs: int | None = None
    memory_fraction: float | None = None

    def __post_init__(self) -> None:
        check_count("max_gpus", self.max_gpus, MAX_SERVING_GPUS)
        check_count("the number of GPU kinds", len(self.gpus), MAX_GPU_KINDS)
        for name in ("top", "tp", "pp", "ep", "attention_dp", "concurrency"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("max_ttft_ms", "max_tpot_ms", "request_rate"):
            check_positive(name, getattr(self, name))
        for price in self.gpu_prices:
            check_positive("gpu_price", price)
        if self.gpu_prices and len(self.gpu_prices) != len(self.gpus):
            raise InputError(f"{len(self.gpu_prices)} prices were given for {len(self.gpus)} GPUs; give one each.")
        if self.mode is not None:
            check_choice("mode", self.mode, MODES)
        if self.mode == "disaggregated" and (self.concurrency or self.output_len == 1):
            raise InputError(
                "separate workers need more than one output token, and their concurrency cannot be pinned."
            )
