"""What tokens cost. Idle GPUs are paid for too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_OPPOSITE_ENDS = {"": "", "_low": "_high", "_high": "_low"}


def inverse_of(name: str, product: Any, rate: str, results: Mapping[str, Any]) -> dict[str, Any]:
    """A result that falls as `rate` rises, with the ends of its range where `results` has the rate's."""
    ends = _OPPOSITE_ENDS.items()
    return {name + end: product / results[rate + other] for end, other in ends if rate + other in results}


def token_costs(
    gpu_price: Any, gpus: Any, results: Mapping[str, Any], rate: str = "output_tokens_per_s"
) -> dict[str, Any]:
    """`cost_per_hour`, and `cost_per_million_tokens` at the `rate` in `results`. Figures are numbers or arrays."""
    cost_per_hour = gpu_price * gpus
    return {"cost_per_hour": cost_per_hour} | inverse_of(
        "cost_per_million_tokens", 1e6 * cost_per_hour / 3600, rate, results
    )
