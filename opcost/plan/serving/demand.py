"""The user's traffic, boiled down to the few numbers that pruning and launching need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opcost.errors import DoesNotFitError, InputError
from opcost.features.ops.declaration import Ints
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.stretches import busiest_stretch
from opcost.serving.simulate.case import MAX_REQUESTS
from opcost.serving.workloads.traffic import Traffic, make_traffic
from opcost.spec.limits import PERCENTILES

_SAMPLED_REQUESTS = 20_000
# A run's own percentile may lie this far below the sample's.
_PERCENTILE_SLACK = 3
# A gamma distribution's longest draw in a long run lies within this many standard deviations.
_TAIL_STDS = 10


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Lengths are means, in tokens. Of a trace, they and the rate are those of the stretch that sets the size."""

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
    # The requests with the longest prompt and the most tokens, which a run may happen to lack.
    extremes: Traffic | None = None
    trace: Traffic | None = None
    stretch: range = range(0)

    @property
    def is_part_of_trace(self) -> bool:
        return self.trace is not None and len(self.stretch) < len(self.trace)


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


def _of_requests(demand: Demand, traffic: Traffic) -> Demand:
    shared_lens = _shared_lens(traffic)
    return replace(
        demand,
        input_len=float(traffic.input_len.mean()),
        output_len=float(traffic.output_len.mean()),
        input_len_std=float(traffic.input_len.std()),
        output_len_std=float(traffic.output_len.std()),
        shared_len=float(shared_lens.mean()),
        new_len_at=_new_len_at(traffic.input_len - shared_lens),
    )


def in_stretch(demand: Demand, rows: range) -> Demand:
    """The same trace, sized for these of its requests."""
    assert demand.trace is not None
    traffic = demand.trace.stretch(rows)
    return replace(_of_requests(demand, traffic), stretch=rows, rate_per_s=traffic.rate_per_s)


def _check_lengths(request: ServingRequest, traffic: Traffic, max_positions: int) -> None:
    lengths = traffic.input_len + traffic.output_len
    if lengths.min() > max_positions:
        raise InputError(f"the shortest request is {lengths.min():,} tokens; the model's limit is {max_positions:,}.")
    if too_long := int(np.sum(lengths > max_positions)):
        is_file = request.trace or request.lengths
        raise DoesNotFitError(
            f"no deployment can serve this traffic: {too_long:,} of {len(traffic):,} requests are longer than the"
            f" model's limit of {max_positions:,} tokens, and would be refused. The longest has {lengths.max():,}. Take"
            f" a model with that context, or {'shorten those rows' if is_file else 'give the lengths less spread'}."
        )


def _request_count(request: ServingRequest) -> int | None:
    """Enough to hold every row of a file."""
    if request.trace:
        return request.requests
    if not request.lengths:
        return _SAMPLED_REQUESTS
    from opcost.serving.workloads.traces import read_lengths

    return min(max(len(read_lengths(Path(request.lengths))), _SAMPLED_REQUESTS), MAX_REQUESTS)


def summarise_demand(request: ServingRequest, max_positions: int) -> Demand:
    demand = _from_flags(request)
    if not request.is_simulated:
        return demand
    traffic = make_traffic(request.case(gpu="", requests=_request_count(request)))
    _check_lengths(request, traffic, max_positions)
    longest = np.unique([traffic.input_len.argmax(), (traffic.input_len + traffic.output_len).argmax()])
    demand = replace(demand, extremes=traffic.take(longest))
    if not (request.trace or request.lengths):
        return replace(demand, new_len_at=_new_len_at(traffic.input_len - _shared_lens(traffic)))
    demand = replace(demand, longest_prompt=int(traffic.input_len.max()), longest_output=int(traffic.output_len.max()))
    if request.lengths:
        return _of_requests(demand, traffic)
    if traffic.rate_per_s == math.inf:
        raise InputError(f"{request.trace}: all its requests arrive at once. Give it as --lengths, with a rate.")
    return in_stretch(replace(demand, trace=traffic), busiest_stretch(traffic, _shared_lens(traffic)))
