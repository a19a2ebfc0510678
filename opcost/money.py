"""What tokens cost. Idle GPUs are paid for too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# A twelfth of a year, as clouds bill it.
HOURS_PER_MONTH = 730
_OPPOSITE_ENDS = {"": "", "_low": "_high", "_high": "_low"}


class TokenShare(NamedTuple):
    """One kind of token's share of the bill, and how many of them a request has."""

    share: float
    tokens: float


def inverse_of(name: str, product: Any, rate: str, results: Mapping[str, Any]) -> dict[str, Any]:
    """A result that falls as `rate` rises, with the ends of its range where `results` has the rate's."""
    ends = _OPPOSITE_ENDS.items()
    return {name + end: product / results[rate + other] for end, other in ends if rate + other in results}


def mean_price(gpu_price: float, prefill_gpu_price: float | None, prefill_share: Any) -> Any:
    """Of a fleet's GPUs, of which the prefill workers have that share."""
    return gpu_price + ((prefill_gpu_price or gpu_price) - gpu_price) * prefill_share


def token_costs(
    gpu_price: Any, gpus: Any, results: Mapping[str, Any], rate: str = "output_tokens_per_s"
) -> dict[str, Any]:
    """`cost_per_hour`, and `cost_per_million_tokens` at the `rate` in `results`. Figures are numbers or arrays."""
    cost_per_hour = gpu_price * gpus
    return {"cost_per_hour": cost_per_hour} | inverse_of(
        "cost_per_million_tokens", 1e6 * cost_per_hour / 3600, rate, results
    )


def split_costs(cost_per_hour: float, shares: Mapping[str, TokenShare], results: Mapping[str, Any]) -> dict[str, Any]:
    """Prices by kind of token that add up to the bill, as an API states them; and a session's cost."""
    per_request = {f"cost_per_million_{kind}_tokens": 1e6 * each.share / each.tokens for kind, each in shares.items()}
    if results.get("requests_per_session"):
        per_request["cost_per_session"] = results["requests_per_session"]
    costs: dict[str, Any] = {}
    for name, requests in per_request.items():
        costs |= inverse_of(name, requests * cost_per_hour / 3600, "requests_per_s", results)
    return costs


def against_api(
    api_cost_per_request: float, requests_per_s: float, cost_per_hour: float | None, most_per_s: float
) -> dict[str, float | None]:
    """A fleet has no break-even rate if the API is still cheaper at the most that the fleet can serve."""
    per_unit_rate = 3600 * api_cost_per_request
    costs: dict[str, float | None] = {"api_cost_per_hour": per_unit_rate * requests_per_s}
    if cost_per_hour:
        breaks_even = per_unit_rate > 0 and cost_per_hour / per_unit_rate <= most_per_s
        costs["break_even_request_rate"] = cost_per_hour / per_unit_rate if breaks_even else None
    return costs
