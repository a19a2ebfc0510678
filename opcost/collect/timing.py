"""Time one kernel soundly."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from opcost.collect.device import Device

Run = Callable[[], object]
_CACHE_SIZES_TO_ROTATE = 2
_MAX_COPIES = 128
_MIN_SAMPLES = 3
_MAX_SAMPLES = 25
_STABLE_SPREAD = 0.02
# Long enough that the timer's own cost vanishes, and that a power limit has begun to bite.
_SAMPLE_MS = 5.0
_MAX_CALLS_A_SAMPLE = 256
# A call this long carries its warm-up unnoticed.
_NEEDS_NO_WARM_UP_MS = 300


@dataclass(frozen=True)
class Timing:
    latency_ms: float
    spread: float  # of the middle samples, relative to their median
    timer: str


def copies_past_cache(operand_bytes: float, device: Device) -> int:
    """In a model each layer has weights of its own, so no call may find its operands in the cache."""
    wanted = math.ceil(_CACHE_SIZES_TO_ROTATE * device.cache_bytes / operand_bytes)
    return max(1, min(wanted, _MAX_COPIES, int(device.usable_bytes // operand_bytes)))


def spread_of(samples: Sequence[float]) -> float:
    """The interquartile range over the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median


def sample_until_stable(sample_ms: Callable[[], float], deadline: float) -> list[float]:
    """At least one sample; then more until they agree, or until another would pass the `deadline`."""
    samples: list[float] = []
    while len(samples) < _MAX_SAMPLES:
        started = time.monotonic()
        samples.append(sample_ms())
        ended = time.monotonic()
        is_stable = len(samples) >= _MIN_SAMPLES and spread_of(samples) <= _STABLE_SPREAD
        if is_stable or ended + (ended - started) > deadline:
            break
    return samples


def time_runs(runs: Sequence[Run], device: Device, deadline: float) -> Timing:
    """The median time of one call. `runs` are the same kernel on different operands, and take turns."""
    turns = itertools.cycle(runs)

    def clocked_ms(calls: int) -> float:
        device.synchronize()
        started = time.perf_counter()
        for run in itertools.islice(turns, calls):
            run()
        device.synchronize()
        return 1000 * (time.perf_counter() - started) / calls

    # The first call picks, and may compile, the kernel.
    first_ms = clocked_ms(1)
    is_warm = device.kind == "cpu" and first_ms > _NEEDS_NO_WARM_UP_MS
    if is_warm and time.monotonic() + first_ms / 1000 > deadline:
        return Timing(first_ms, 0.0, "clock")
    call_ms = first_ms if is_warm else clocked_ms(1)
    calls = min(math.ceil(_SAMPLE_MS / call_ms), _MAX_CALLS_A_SAMPLE)
    if device.kind == "cuda":
        timer = "graph"
        samples = sample_until_stable(_graph_sampler(runs, calls), deadline)
    else:
        timer = "clock"
        samples = sample_until_stable(lambda: clocked_ms(calls), deadline)
    return Timing(statistics.median(samples), spread_of(samples), timer)


def _graph_sampler(runs: Sequence[Run], calls: int) -> Callable[[], float]:
    """Replays of a CUDA graph between two events: no Python and no launch gaps, as in an engine's decode step."""
    calls = len(runs) * math.ceil(calls / len(runs))
    # PyTorch asks for a warm-up on a side stream before a capture.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        runs[0]()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for run in itertools.islice(itertools.cycle(runs), calls):
            run()
    graph.replay()

    def sample_ms() -> float:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / calls

    return sample_ms
