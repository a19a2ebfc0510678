"""The requests that a workload's flags describe."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.workloads.traffic import Prefix, Traffic
from opcost.spec.workload import WorkloadSpec


def _arrivals_ms(count: int, rate: float | None, burstiness: float, generator: np.random.Generator) -> Floats:
    """As `vllm bench serve` draws them: gamma gaps, scaled so that the last request arrives at count / rate."""
    if rate is None or rate == math.inf:
        return np.zeros(count)
    gaps = np.ones(count) if burstiness == math.inf else generator.gamma(burstiness, size=count) + 1e-12
    arrivals = np.cumsum(gaps)
    return np.asarray(arrivals * (1000 * count / rate / arrivals[-1]))


def _lengths(count: int, mean: int, std: float, generator: np.random.Generator) -> Ints:
    """A gamma distribution, which is never negative and has the long tail of real lengths."""
    if not std or not mean:
        return np.full(count, mean, dtype=np.int64)
    return np.rint(generator.gamma((mean / std) ** 2, std**2 / mean, count)).astype(np.int64)


def _shared_prefixes(input_len: Ints, case: WorkloadSpec, generator: np.random.Generator) -> list[Prefix]:
    """Each prompt starts with one of the prefixes, drawn evenly. A prompt shorter than they are shares nothing."""
    keys = generator.integers(case.prefix_count, size=len(input_len)).tolist()
    prefixes = {key: ((key, case.prefix_len),) for key in set(keys)}
    long_enough = (input_len >= case.prefix_len).tolist()
    return [prefixes[key] if shares else () for key, shares in zip(keys, long_enough, strict=True)]


def make_traffic(case: WorkloadSpec) -> Traffic:
    """Each quantity has a random stream of its own, so that a change of rate leaves the lengths as they were."""
    arrivals, inputs, outputs, prefixes = np.random.default_rng(case.seed).spawn(4)
    count = case.request_count
    if case.trace:
        from opcost.serving.workloads.traces import read_trace

        traffic = read_trace(Path(case.trace), case.requests)
        traffic = replace(traffic, arrival_ms=traffic.arrival_ms / case.speed_up)
    else:
        arrival_ms = _arrivals_ms(count, case.request_rate, case.burstiness, arrivals)
        if case.lengths:
            from opcost.serving.workloads.traces import read_lengths

            known = read_lengths(Path(case.lengths))
            # Every pair is drawn once before any is drawn again.
            rows = inputs.permutation(max(count, len(known)))[:count] % len(known)
            traffic = replace(known.take(rows), arrival_ms=arrival_ms)
        else:
            input_len = case.prefix_len + _lengths(count, case.input_len - case.prefix_len, case.input_len_std, inputs)
            output_len = _lengths(count, case.output_len, case.output_len_std, outputs)
            traffic = Traffic(
                arrival_ms=arrival_ms, input_len=np.maximum(input_len, 1), output_len=np.maximum(output_len, 1)
            )
    if case.prefix_len:
        if traffic.prefixes:
            traffic = replace(traffic, notes=(*traffic.notes, "prefix_len replaces the trace's own hashes."))
        traffic = replace(traffic, prefixes=_shared_prefixes(traffic.input_len, case, prefixes))
    return replace(traffic, clients=case.concurrency)
