"""The requests that a simulation serves: when each is due, its lengths, and what its prompt shares with others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.simulate.case import SimulationCase
from opcost.serving.simulate.request import Prefix


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Arrays are by request, in order of arrival."""

    arrival_ms: Floats
    input_len: Ints
    output_len: Ints
    prefixes: Sequence[Prefix] = ()  # empty when no prompt shares anything
    # What the server's front end adds to each request, if anything.
    front_end_ms: Floats | None = None
    # The most requests in flight. One that is due waits in the client, and its clock starts when it is sent.
    clients: int | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.arrival_ms)

    @property
    def rate_per_s(self) -> float:
        """Infinite when all are due at once."""
        return 1000 * len(self) / float(self.arrival_ms[-1]) if self.arrival_ms[-1] > 0 else math.inf

    def take(self, rows: Ints) -> Traffic:
        return replace(
            self,
            arrival_ms=self.arrival_ms[rows],
            input_len=self.input_len[rows],
            output_len=self.output_len[rows],
            prefixes=[self.prefixes[row] for row in rows.tolist()] if self.prefixes else (),
            front_end_ms=None if self.front_end_ms is None else self.front_end_ms[rows],
        )

    def stretch(self, rows: range) -> Traffic:
        """These requests, from time 0."""
        if len(rows) == len(self):
            return self
        taken = self.take(np.arange(rows.start, rows.stop, rows.step))
        return replace(taken, arrival_ms=taken.arrival_ms - taken.arrival_ms[0])

    def in_blocks_of(self, block_tokens: int) -> Traffic:
        """Only whole blocks are shared."""
        rounded = {prefix: _whole_blocks(prefix, block_tokens) for prefix in set(self.prefixes)}
        return replace(self, prefixes=[rounded[prefix] for prefix in self.prefixes])


def heaviest_rows(weights: Floats, count: int) -> range:
    """The `count` consecutive requests that weigh the most together."""
    sums = np.concatenate([[0.0], np.cumsum(np.nan_to_num(weights))])
    count = min(count, len(weights))
    start = int(np.argmax(sums[count:] - sums[:-count]))
    return range(start, start + count)


def _whole_blocks(prefix: Prefix, block_tokens: int) -> Prefix:
    if not prefix:
        return prefix
    key, tokens = prefix[-1]
    tokens -= tokens % block_tokens
    return (*prefix[:-1], (key, tokens)) if tokens else prefix[:-1]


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


def _shared_prefixes(input_len: Ints, case: SimulationCase, generator: np.random.Generator) -> list[Prefix]:
    """Each prompt starts with one of the prefixes, drawn evenly. A prompt shorter than they are shares nothing."""
    keys = generator.integers(case.prefix_count, size=len(input_len)).tolist()
    prefixes = {key: ((key, case.prefix_len),) for key in set(keys)}
    long_enough = (input_len >= case.prefix_len).tolist()
    return [prefixes[key] if shares else () for key, shares in zip(keys, long_enough, strict=True)]


def make_traffic(case: SimulationCase) -> Traffic:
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
