"""The user's traffic, boiled down to the few numbers that pruning and launching need."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from opcost.errors import InputError
from opcost.plan.request import ServingRequest
from opcost.simulate.traffic import Traffic, make_traffic

MAX_TRACE_REQUESTS = 30_000
_SAMPLED_REQUESTS = 20_000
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
    # A prompt that most are longer than, and the longest to be ready for.
    short_prompt: float
    longest_prompt: int
    longest_output: int
    # None where the search is to find it.
    rate_per_s: float | None
    # The requests of a trace that are replayed.
    trace_requests: int | None = None
    notes: tuple[str, ...] = ()


def _shared_len(traffic: Traffic) -> float:
    seen = set()
    shared_tokens = 0
    for prefix in traffic.prefixes:
        for key, tokens in prefix:
            if key in seen:
                shared_tokens += tokens
            seen.add(key)
    return shared_tokens / len(traffic)


def _from_flags(request: ServingRequest) -> Demand:
    input_std = request.input_len_std or 0.0
    output_std = request.output_len_std or 0.0
    return Demand(
        input_len=request.input_len,
        output_len=request.output_len,
        input_len_std=input_std,
        output_len_std=output_std,
        shared_len=request.prefix_len or 0,
        short_prompt=max(request.input_len - input_std, 1),
        longest_prompt=round(request.input_len + _TAIL_STDS * input_std),
        longest_output=round(request.output_len + _TAIL_STDS * output_std),
        rate_per_s=request.request_rate,
    )


def summarise_demand(request: ServingRequest, max_positions: int) -> Demand:
    """Requests that are beyond the model's `max_positions` are left out: no deployment could serve them."""
    if not (request.trace or request.lengths):
        return _from_flags(request)
    count = request.requests if request.trace else _SAMPLED_REQUESTS
    traffic = make_traffic(request.case(gpu="", requests=count))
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
    return Demand(
        input_len=float(servable.input_len.mean()),
        output_len=float(servable.output_len.mean()),
        input_len_std=float(servable.input_len.std()),
        output_len_std=float(servable.output_len.std()),
        shared_len=_shared_len(servable),
        short_prompt=float(min(np.median(servable.input_len), servable.input_len.mean())),
        longest_prompt=int(servable.input_len.max()),
        longest_output=int(servable.output_len.max()),
        rate_per_s=traffic.rate_per_s if request.trace else request.request_rate,
        trace_requests=len(traffic) if request.trace else None,
        notes=tuple(notes),
    )
