"""Limits on results, such as `ttft_p99_ms=1500`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import core_schema

from opcost.errors import InputError, unknown_name
from opcost.spec.fields import Spec, flag, listed, spec
from opcost.values import Values, amount

LATENCIES = ("ttft", "tpot", "itl", "request_latency")
# These include the wait in a queue.
WAITING_LATENCIES = ("ttft", "request_latency")
PERCENTILES = (50, 90, 95, 99)
LATENCY_METRICS = tuple(
    f"{latency}{statistic}_ms" for latency in LATENCIES for statistic in ("", *(f"_p{each}" for each in PERCENTILES))
)
RATE_METRICS = ("requests_per_s", "output_tokens_per_s", "tokens_per_s_per_gpu", "goodput_per_s")
# On these a limit is the least that will do.
_FLOORED = (*RATE_METRICS, "completed", "prefix_hit_rate")
BUDGET_METRICS = ("cost_per_hour", "cost_per_month", "cost_per_million_tokens")
# Three GPUs at 1.1 an hour must meet a budget of 3.3.
BUDGET_ROUNDING = 1 + 1e-9
LIMITED_METRICS = (*LATENCY_METRICS, *BUDGET_METRICS, *_FLOORED, "preemptions")


@dataclass(frozen=True, slots=True)
class Limit:
    metric: str
    value: float

    @property
    def is_floor(self) -> bool:
        return self.metric in _FLOORED

    @property
    def is_budget(self) -> bool:
        return self.metric in BUDGET_METRICS

    @property
    def counts_waiting(self) -> bool:
        return latency_of(self.metric) in WAITING_LATENCIES

    def is_broken_by(self, results: Mapping[str, Any]) -> bool:
        """A queue that keeps growing breaks any limit on the wait, sooner or later."""
        is_rising = self.metric in results.get("still_rising", ())
        will_break = is_rising or (self.counts_waiting and results.get("queue_grows"))
        return not self.is_met(results[self.metric]) or bool(will_break)

    def is_met(self, result: float) -> bool:
        if self.is_floor:
            return result >= self.value
        return result <= self.value * (BUDGET_ROUNDING if self.is_budget else 1)

    def __str__(self) -> str:
        return f"{self.metric}={self.value:.12g}"


def latency_of(metric: str) -> str | None:
    """`ttft` for `ttft_p99_ms`, and None for what is no latency."""
    return next((latency for latency in LATENCIES if metric.startswith(f"{latency}_")), None)


def parse_slo(texts: Iterable[str]) -> tuple[Limit, ...]:
    limits: dict[str, Limit] = {}
    for text in texts:
        name, _, number = text.partition("=")
        metric = name.strip().lower().replace("-", "_")
        try:
            value = float(number)
        except ValueError:
            raise InputError(f"slo is '{text}'; write it as METRIC=VALUE, such as ttft_p99_ms=1500.") from None
        if metric not in LIMITED_METRICS:
            raise unknown_name("slo metric", metric, LIMITED_METRICS, "Any result serves, such as tpot_p95_ms.")
        if not 0 <= value < math.inf or (value == 0 and metric in (*LATENCY_METRICS, *BUDGET_METRICS)):
            raise InputError(f"slo is '{text}'; its value must be a finite number above 0.")
        if limits.setdefault(metric, Limit(metric, value)).value != value:
            raise InputError(f"slo gives two values for {metric}; keep one.")
    return tuple(limits.values())


def require_price(limits: Iterable[Limit], gpu_price: float | None) -> None:
    if not gpu_price and (budget := next((limit for limit in limits if limit.is_budget), None)):
        raise InputError(f"gpu_price is missing, and --slo {budget} cannot be judged without it.")


def _slo_texts(slo: object) -> tuple[str, ...]:
    texts = [f"{metric}={value}" for metric, value in slo.items()] if isinstance(slo, Mapping) else listed(slo)
    return tuple(map(str, parse_slo(map(str, texts))))


_SLO = Values(tuple, core_schema.no_info_plain_validator_function(_slo_texts), "METRIC=VALUE", parts="METRIC=VALUE")


@spec
class LimitsSpec(Spec):
    """Once it is made, `slo` holds every limit as a text, the shorthands' too."""

    TOPIC = "Limits"

    slo: Mapping[str, float] | Sequence[str] = flag(
        _SLO, "A limit on a result, such as ttft_p99_ms=1500 or cost_per_hour=10. Give one for each.", default=()
    )
    max_ttft_ms: float | None = flag(amount(), "Short for --slo ttft_ms=VALUE.", default=None)
    max_tpot_ms: float | None = flag(amount(), "Short for --slo tpot_ms=VALUE.", default=None)

    def _check(self) -> None:
        super()._check()
        for metric in ("ttft_ms", "tpot_ms"):
            if value := getattr(self, f"max_{metric}"):
                vars(self).update({"slo": _slo_texts([*self.slo, f"{metric}={value}"]), f"max_{metric}": None})

    @property
    def limits(self) -> tuple[Limit, ...]:
        return parse_slo(self.slo)
