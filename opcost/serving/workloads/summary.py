"""Traffic as the few numbers that the closed form reads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from opcost.features.ops.declaration import Ints
from opcost.serving.workloads.traffic import Traffic
from opcost.spec.limits import PERCENTILES

# A run's own percentile may lie this far below the sample's.
_PERCENTILE_SLACK = 3
_FIRST_TURNS_KEPT_OUT = 85
_HIGHEST_THRESHOLD = 0.97


@dataclass(frozen=True, kw_only=True)
class TrafficSummary:
    """Lengths are means, in tokens."""

    input_len: float
    output_len: float
    input_len_std: float = 0.0
    output_len_std: float = 0.0
    # Of a prompt: what an earlier one began with too, so that a KV cache of any size might hold it.
    shared_len: float = 0.0
    # By percentile of TTFT: uncached tokens that so many prompts surely have. Only a simulated search needs them.
    new_len_at: Mapping[int, float] = field(default_factory=dict)


def shared_lens(traffic: Traffic) -> Ints:
    """By request: the prompt tokens that an earlier prompt or answer began with too."""
    reached: dict[int, int] = {}
    for prefix in traffic.history.prefixes if traffic.history else ():
        reached.update((key, end) for key, end in prefix if end > reached.get(key, 0))
    shared = [0] * len(traffic)
    for row, prefix in enumerate(traffic.prefixes):
        for key, end in prefix:
            seen = reached.get(key, 0)
            if seen:
                shared[row] = min(seen, end)
            if end > seen:
                reached[key] = end
    return np.minimum(shared, traffic.input_len)


def summarise_traffic(traffic: Traffic) -> TrafficSummary:
    shared = shared_lens(traffic)
    new_lens = traffic.input_len - shared
    return TrafficSummary(
        input_len=float(traffic.input_len.mean()),
        output_len=float(traffic.output_len.mean()),
        input_len_std=float(traffic.input_len.std()),
        output_len_std=float(traffic.output_len.std()),
        shared_len=float(shared.mean()),
        new_len_at={each: float(np.percentile(new_lens, each - _PERCENTILE_SLACK)) for each in PERCENTILES},
    )


def threshold_for_sessions(traffic: Traffic, usual: float) -> float | None:
    """A router's least match that new sessions do not reach by their system prompt alone, if they reach the usual."""
    if traffic.turns is None or not (is_first := traffic.turns.number == 0).any():
        return None
    share = float(np.percentile((shared_lens(traffic) / traffic.input_len)[is_first], _FIRST_TURNS_KEPT_OUT))
    return min(math.ceil(100 * share + 0.5) / 100, _HIGHEST_THRESHOLD) if share > usual else None
