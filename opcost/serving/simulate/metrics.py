"""A run's log as the figures that `vllm bench serve` reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.simulate.log import Log
from opcost.serving.workloads.traffic import Traffic
from opcost.spec.limits import PERCENTILES, Limit, latency_of


@dataclass(frozen=True, kw_only=True)
class RequestTimes:
    """Arrays by request. A request's clock starts when it is sent. One with a single output token has no TPOT."""

    arrival_s: Floats
    input_len: Ints
    output_len: Ints
    ttft_ms: Floats
    tpot_ms: Floats
    request_latency_ms: Floats


def request_times(log: Log, traffic: Traffic) -> RequestTimes:
    sent_ms = np.asarray(log.sent_ms)
    ttft_ms = np.asarray(log.first_token_ms) - sent_ms
    latency_ms = np.asarray(log.finished_ms) - sent_ms
    gaps = np.where(traffic.output_len > 1, traffic.output_len - 1, np.nan)
    return RequestTimes(
        arrival_s=sent_ms / 1000,
        input_len=traffic.input_len,
        output_len=traffic.output_len,
        ttft_ms=ttft_ms,
        tpot_ms=(latency_ms - ttft_ms) / gaps,
        request_latency_ms=latency_ms,
    )


def _statistics(latency: str, mean_ms: float, percentiles_ms: Floats) -> dict[str, float]:
    named = zip(PERCENTILES, percentiles_ms.tolist(), strict=True)
    return {f"{latency}_ms": mean_ms} | {f"{latency}_p{percentile}_ms": ms for percentile, ms in named}


def _over_requests(latency: str, times_ms: Floats) -> dict[str, float]:
    times_ms = times_ms[~np.isnan(times_ms)]
    if not len(times_ms):
        return _statistics(latency, 0.0, np.zeros(len(PERCENTILES)))
    return _statistics(latency, float(times_ms.mean()), np.percentile(times_ms, PERCENTILES))


def _over_gaps(log: Log) -> dict[str, float]:
    gaps_ms = np.asarray(log.gaps_ms)
    counts = np.asarray(log.gap_counts)
    if not counts.sum():
        return _statistics("itl", 0.0, np.zeros(len(PERCENTILES)))
    order = np.argsort(gaps_ms)
    reached = np.searchsorted(np.cumsum(counts[order]), np.array(PERCENTILES) / 100 * counts.sum())
    return _statistics("itl", float(np.sum(gaps_ms * counts) / counts.sum()), gaps_ms[order[reached]])


def _good_requests(times: RequestTimes, limits: Sequence[Limit]) -> int:
    """Those within every limit on TTFT, TPOT and latency, whichever statistic the limit names."""
    good = np.ones(len(times.ttft_ms), dtype=bool)
    for limit in limits:
        latency = latency_of(limit.metric)
        if latency and latency != "itl":
            good &= ~(getattr(times, f"{latency}_ms") > limit.value)
    return int(good.sum())


def duration_s(log: Log) -> float:
    return float(np.max(np.asarray(log.finished_ms))) / 1000


def measure(log: Log, traffic: Traffic, limits: Sequence[Limit], gpus: int) -> dict[str, float]:
    """The results that have ranges, by name. Rates divide by the whole run, its ramp and its drain included."""
    times = request_times(log, traffic)
    seconds = duration_s(log)
    tokens_per_s = float(traffic.output_len.sum()) / seconds
    return {
        **_over_requests("ttft", times.ttft_ms),
        **_over_requests("tpot", times.tpot_ms),
        **_over_gaps(log),
        **_over_requests("request_latency", times.request_latency_ms),
        "requests_per_s": len(traffic) / seconds,
        "output_tokens_per_s": tokens_per_s,
        "tokens_per_s_per_gpu": tokens_per_s / gpus,
        "goodput_per_s": _good_requests(times, limits) / seconds,
    }
