"""How sure a serving estimate is, and the metrics that follow from its TTFT and TPOT, each with its range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from opcost.estimate.engine.costs import EngineProfile
from opcost.estimate.engine.step_time import read_tables
from opcost.estimate.forward.calls import PARTS
from opcost.estimate.forward.curves import BASIS, WIDTH, CurveStack
from opcost.estimate.forward.pricing import overall_basis
from opcost.estimate.steady.cycle import Steps
from opcost.features.ops.declaration import Floats, Ints

RANGED_METRICS = (
    "ttft_ms",
    "tpot_ms",
    "request_latency_ms",
    "output_tokens_per_s",
    "tokens_per_s_per_user",
    "tokens_per_s_per_gpu",
    "requests_per_s",
)


@dataclass(frozen=True)
class Sureness:
    """The ops' own log half-width and basis, weighted by the time that each part takes."""

    log_width: Floats
    basis: Floats


@dataclass(frozen=True, kw_only=True)
class Served:
    """Who is served by what. With TTFT and TPOT, this gives every rate."""

    clients: Floats
    output_len: Floats | int
    gpus: Floats | Ints


def sureness(stack: CurveStack, kinds_of_step: Sequence[Steps]) -> Sureness:
    times_ms = []
    widths = []
    bases = []
    for steps in kinds_of_step:
        part_widths = read_tables(stack, steps.load, WIDTH)
        part_bases = read_tables(stack, steps.load, BASIS)
        for part in PARTS:
            times_ms.append(steps.parts[part] * steps.count)
            widths.append(part_widths[part])
            bases.append(part_bases[part])
    weights = np.array(times_ms)
    return Sureness((weights * widths).sum(axis=0) / weights.sum(axis=0), overall_basis(weights, np.array(bases)))


def range_factors(log_range: ArrayLike, op_width: ArrayLike) -> tuple[Floats, Floats]:
    """Multipliers for the two ends. `log_range` has shape (2,) or (2, cases)."""
    below, above = np.asarray(log_range)
    return np.exp(-np.hypot(below, op_width)), np.exp(np.hypot(above, op_width))


def _metrics(ttft_ms: Floats, tpot_ms: Floats, served: Served) -> dict[str, Floats]:
    """Throughput follows from Little's law."""
    latency_ms = ttft_ms + (served.output_len - 1) * tpot_ms
    requests_per_s = 1000 * served.clients / latency_ms
    return {
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "request_latency_ms": latency_ms,
        "output_tokens_per_s": requests_per_s * served.output_len,
        "tokens_per_s_per_user": 1000 / tpot_ms,
        "tokens_per_s_per_gpu": requests_per_s * served.output_len / served.gpus,
        "requests_per_s": requests_per_s,
    }


def ranged_metrics(
    ttft_ms: Floats, tpot_ms: Floats, profiles: Sequence[EngineProfile], index: Ints, op_width: Floats, served: Served
) -> dict[str, Floats]:
    """One result column per metric, and per `_low` and `_high` end. Case i has the profile `index[i]`."""
    ttft_low, ttft_high = range_factors(np.array([profile.ttft_range for profile in profiles])[index].T, op_width)
    tpot_low, tpot_high = range_factors(np.array([profile.tpot_range for profile in profiles])[index].T, op_width)
    # Time moves between waiting and decoding without changing their sum, so totals are as sure as TPOT is.
    fast = _metrics(ttft_ms * tpot_low, tpot_ms * tpot_low, served) | {"ttft_ms": ttft_ms * ttft_low}
    slow = _metrics(ttft_ms * tpot_high, tpot_ms * tpot_high, served) | {"ttft_ms": ttft_ms * ttft_high}
    columns = _metrics(ttft_ms, tpot_ms, served)
    for name in RANGED_METRICS:
        columns[f"{name}_low"] = np.minimum(fast[name], slow[name])
        columns[f"{name}_high"] = np.maximum(fast[name], slow[name])
    return columns
