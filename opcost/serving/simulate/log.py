"""What a simulation records as it runs."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opcost.serving.workloads.traffic import Traffic

_MAX_SAMPLES = 400
_BY_REQUEST = ("sent_ms", "first_token_ms", "finished_ms", "queued_ms", "cached_tokens", "host_tokens")
_TIMES = _BY_REQUEST[:3]


@dataclass(frozen=True, slots=True)
class Sample:
    """The whole deployment at one moment."""

    time_s: float
    waiting: int
    running: int
    cache_use: float  # of the decoding workers, from 0 to 1


@dataclass(slots=True)
class Log:
    """Times are by request, as the client sees them."""

    traffic: Traffic
    sent_ms: array[float]
    first_token_ms: array[float]
    finished_ms: array[float]
    # The wait in the workers' queues before the first token, and the prompt tokens that came from the prefix cache.
    queued_ms: array[float]
    cached_tokens: array[float]
    host_tokens: array[float]  # those of them that were loaded from host memory
    # The gaps between a request's outputs, each with how many there were.
    gaps_ms: array[float] = field(default_factory=lambda: array("d"))
    gap_counts: array[float] = field(default_factory=lambda: array("d"))
    preemptions: int = 0
    # Summed over workers: time in steps with prompts, in other steps, and with a request waiting for room.
    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    full_ms: float = 0.0
    samples: list[Sample] = field(default_factory=list)
    sample_interval_ms: float = 10.0

    @classmethod
    def of(cls, traffic: Traffic) -> Log:
        by_request: dict[str, Any] = {name: array("d", [0.0]) * len(traffic) for name in _BY_REQUEST}
        return cls(traffic, **by_request)

    def start_counting(self) -> None:
        """The warm-up is over."""
        del self.gaps_ms[:], self.gap_counts[:]
        self.preemptions = 0
        self.prefill_ms = self.decode_ms = self.full_ms = 0.0

    def counted(self) -> Log:
        """Without the warm-up, and in the order in which the requests came due, from time 0."""
        traffic = self.traffic
        warmup = traffic.warmup_requests
        if not (warmup or traffic.turns):
            return self
        sent_ms = np.asarray(self.sent_ms)
        due_ms = traffic.arrival_ms
        if traffic.turns:
            due_ms = np.where(traffic.turns.waits | (traffic.rate_per_s == np.inf), sent_ms, due_ms)
        order = np.argsort(sent_ms, kind="stable")
        rows = order[warmup:]
        rows[:] = rows[np.argsort(due_ms[rows], kind="stable")]
        start_ms = float(sent_ms[rows].min()) if warmup else 0.0
        traffic = replace(traffic, arrival_ms=due_ms).take(order).stretch(range(warmup, len(order)))
        traffic = replace(traffic, arrival_ms=np.maximum(due_ms[rows] - start_ms, 0.0))
        by_request: dict[str, Any] = {
            name: array("d", (np.asarray(getattr(self, name))[rows] - start_ms * (name in _TIMES)).tobytes())
            for name in _BY_REQUEST
        }
        samples = [replace(each, time_s=each.time_s - start_ms / 1000) for each in self.samples]
        samples = [each for each in samples if each.time_s >= 0] or [replace(samples[-1], time_s=0.0)]
        return replace(self, traffic=traffic, samples=samples, **by_request)

    def section(self, start: int, stop: int) -> Log:
        """Of these requests. Gaps are logged in order of time, so it takes the same part of them."""
        count = len(self.sent_ms)
        gaps = slice(start * len(self.gaps_ms) // count, stop * len(self.gaps_ms) // count)
        by_request = {name: getattr(self, name)[start:stop] for name in _BY_REQUEST}
        traffic = replace(self.traffic, turns=None, prefixes=()).take(np.arange(start, stop))
        return Log(traffic, **by_request, gaps_ms=self.gaps_ms[gaps], gap_counts=self.gap_counts[gaps])

    @property
    def hit_tokens(self) -> float:
        return sum(self.cached_tokens)

    @property
    def mean_running(self) -> float:
        return sum(sample.running for sample in self.samples) / len(self.samples)

    def add_time(self, spent_ms: float, has_prompts: bool, is_full: bool) -> None:
        if has_prompts:
            self.prefill_ms += spent_ms
        else:
            self.decode_ms += spent_ms
        if is_full:
            self.full_ms += spent_ms

    def add_gaps(self, gap_ms: float, count: int) -> None:
        self.gaps_ms.append(gap_ms)
        self.gap_counts.append(count)

    def add_sample(self, sample: Sample) -> None:
        """However long the run, a few hundred evenly spread samples remain."""
        self.samples.append(sample)
        if len(self.samples) > _MAX_SAMPLES:
            del self.samples[1::2]
            self.sample_interval_ms = max(2 * self.sample_interval_ms, 1000 * sample.time_s / len(self.samples))
