"""The user's traffic, boiled down to the few numbers that pruning and launching need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from opcost.errors import InputError
from opcost.features.ops.declaration import Ints
from opcost.plan.request import ServingRequest
from opcost.simulate.slo import PERCENTILES
from opcost.simulate.traffic import Traffic, make_traffic

MAX_TRACE_REQUESTS = 30_000
_SAMPLED_REQUESTS = 20_000
# A run's own percentile may lie this far below the sample's.
_PERCENTILE_SLACK = 3
# A gamma distribution's longest draw in a long run lies within this many standard deviations.
_TAIL_STDS = 10


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Lengths are means, in tokens."""

    input_len: float
    output_len: float
    input_len_std: float = 0.0
    output_len_std: float = 0.0
    # Of a prompt: what an earlier one began with too, so that a cache of any size might hold it.
    shared_len: float = 0.0
    # By percentile of TTFT: uncached tokens that so many prompts surely have. Only a simulated search needs them.
    new_len_at: Mapping[int, float] = field(default_factory=dict)
    # The longest to be ready for.
    longest_prompt: int
    longest_output: int
    # None where the search is to find it.
    rate_per_s: float | None
    # The requests of a trace that are replayed.
    trace_requests: int | None = None
    notes: tuple[str, ...] = ()


def _shared_lens(traffic: Traffic) -> Ints:
    seen: set[int] = set()
    shared = np.zeros(len(traffic), dtype=np.int64)
    for row, prefix in enumerate(traffic.prefixes):
        shared[row] = sum(tokens for key, tokens in prefix if key in seen)
        seen.update(key for key, _ in prefix)
    return shared


def _new_len_at(new_lens: Ints) -> dict[int, float]:
    return {each: float(np.percentile(new_lens, each - _PERCENTILE_SLACK)) for each in PERCENTILES}


def _from_flags(request: ServingRequest) -> Demand:
    input_std = request.input_len_std or 0.0
    output_std = request.output_len_std or 0.0
    return Demand(
        input_len=request.input_len,
        output_len=request.output_len,
        input_len_std=input_std,
        output_len_std=output_std,
        shared_len=request.prefix_len or 0,
        longest_prompt=round(request.input_len + _TAIL_STDS * input_std),
        longest_output=round(request.output_len + _TAIL_STDS * output_std),
        rate_per_s=request.request_rate,
    )


def summarise_demand(request: ServingRequest, max_positions: int) -> Demand:
    """Requests that are beyond the model's `max_positions` are left out: no deployment could serve them."""
    if not request.is_simulated:
        return _from_flags(request)
    count = request.requests if request.trace else _SAMPLED_REQUESTS
    traffic = make_traffic(request.case(gpu="", requests=count))
    if not (request.trace or request.lengths):
        return replace(_from_flags(request), new_len_at=_new_len_at(traffic.input_len - _shared_lens(traffic)))
    notes = []
    if request.trace and not request.requests and len(traffic) > MAX_TRACE_REQUESTS:
        notes.append(
            f"only the first {MAX_TRACE_REQUESTS:,} of the trace's {len(traffic):,} requests are replayed."
            " Ask for more with --requests, or cut the file to its busiest stretch."
        )
        traffic = traffic.take(np.arange(MAX_TRACE_REQUESTS))
    if request.trace and traffic.rate_per_s == math.inf:
        raise InputError(f"{request.trace}: all its requests arrive at once. Give it as --lengths, with a rate.")
    lengths = traffic.input_len + traffic.output_len
    if lengths.min() > max_positions:
        raise InputError(f"the shortest request is {lengths.min():,} tokens; the model's limit is {max_positions:,}.")
    servable = traffic.take(np.flatnonzero(lengths <= max_positions))
    shared_lens = _shared_lens(servable)
    return Demand(
        input_len=float(servable.input_len.mean()),
        output_len=float(servable.output_len.mean()),
        input_len_std=float(servable.input_len.std()),
        output_len_std=float(servable.output_len.std()),
        shared_len=float(shared_lens.mean()),
        new_len_at=_new_len_at(servable.input_len - shared_lens),
        longest_prompt=int(servable.input_len.max()),
        longest_output=int(servable.output_len.max()),
        rate_per_s=traffic.rate_per_s if request.trace else request.request_rate,
        trace_requests=len(traffic) if request.trace else None,
        notes=tuple(notes),
    )
