"""What a training estimate returns."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.estimate.results import Estimate


@dataclass(frozen=True, kw_only=True)
class TrainingEstimate(Estimate):
    """`days` and `gpu_hours` are None unless the run's tokens were given."""

    step_ms: float
    tokens_per_s: float
    mfu: float
    peak_memory_gb: float
    tokens_per_step: int
    days: float | None
    gpu_hours: float | None
