"""The requests that a workload's flags describe."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.workloads.history import MOST_HISTORY, History
from opcost.serving.workloads.prefixes import Prefix, behind
from opcost.serving.workloads.session_pool import SessionPool
from opcost.serving.workloads.traffic import Traffic
from opcost.serving.workloads.turns import Turns
from opcost.spec.workload import WorkloadSpec

# Made-up sessions are drawn from a pool with so many requests, and at least so many sessions.
_POOL_REQUESTS = 20_000
_LEAST_POOL_SESSIONS = 20
# After so many requests for each prefix and replica, nearly every replica has seen every prefix.
_VISITS_TO_SETTLE = 4
# The keys of `prefix_len`'s strands lie above all others.
_FIRST_PREFIX_KEY = 2**31


def _gaps(count: int, burstiness: float, generator: np.random.Generator) -> Floats:
    """Gamma gaps with a mean of 1, as `vllm bench serve` draws them."""
    return np.ones(count) if burstiness == math.inf else (generator.gamma(burstiness, size=count) + 1e-12) / burstiness


def _arrivals_ms(count: int, case: WorkloadSpec, generator: np.random.Generator) -> Floats:
    """They are scaled so that the last comes when the rate has brought all the requests."""
    if case.request_rate is None or case.request_rate == math.inf:
        return np.zeros(count)
    arrivals = np.cumsum(_gaps(count, case.burstiness, generator))
    return np.asarray(arrivals * (1000 * case.request_count / case.request_rate / arrivals[-1]))


def _lengths(count: int, mean: int, std: float, generator: np.random.Generator) -> Ints:
    """A gamma distribution, which is never negative and has the long tail of real lengths."""
    if not std or not mean:
        return np.full(count, mean, dtype=np.int64)
    return np.rint(generator.gamma((mean / std) ** 2, std**2 / mean, count)).astype(np.int64)


def _unrelated(case: WorkloadSpec, count: int, inputs: np.random.Generator, outputs: np.random.Generator) -> Traffic:
    if case.lengths:
        from opcost.serving.workloads.traces import read_lengths

        known = read_lengths(Path(case.lengths))
        # Every pair is drawn once before any is drawn again.
        return known.take(inputs.permutation(max(count, len(known)))[:count] % len(known))
    input_len = case.prefix_len + _lengths(count, case.input_len - case.prefix_len, case.input_len_std, inputs)
    output_len = _lengths(count, case.output_len, case.output_len_std, outputs)
    return Traffic(arrival_ms=np.zeros(count), input_len=np.maximum(input_len, 1), output_len=np.maximum(output_len, 1))


@lru_cache(maxsize=4)  # a search draws from the same few many times
def _made_up_sessions(case: WorkloadSpec, _lengths_stamp: object) -> SessionPool:
    """Later turns' new tokens vary as much, for their size, as the first prompt's own."""
    inputs, outputs, additions = np.random.default_rng([case.seed, 1]).spawn(3)
    shape = (max(_POOL_REQUESTS // case.turns, _LEAST_POOL_SESSIONS), case.turns)
    drawn = _unrelated(case, math.prod(shape), inputs, outputs)
    spread = 0.0 if case.lengths else case.input_len_std / max(case.input_len - case.prefix_len, 1)
    added = _lengths(len(drawn), case.turn_input_len, spread * case.turn_input_len, additions).reshape(shape)
    added[:, 0] = drawn.input_len[:: case.turns]
    ends = np.cumsum(added + drawn.output_len.reshape(shape), axis=1).ravel()
    session = np.repeat(np.arange(shape[0]), case.turns)
    turns = Turns.in_order(session, np.full(len(drawn), 1000 * case.think_time_s)).opening_on_time()
    prefixes = [((key, end),) for key, end in zip(session.tolist(), ends.tolist(), strict=True)]
    return SessionPool(replace(drawn, input_len=ends - drawn.output_len, prefixes=prefixes, turns=turns))


def session_pool(case: WorkloadSpec) -> SessionPool | None:
    """The sessions that the case's load is made of, unless it has none or a trace gives their times."""
    if case.trace:
        from opcost.serving.workloads.traces import read_session_pool

        return read_session_pool(Path(case.trace))
    if case.turns == 1:
        return None
    from opcost.files.reads import file_stamp

    flags = {name: getattr(case, name) for name in WorkloadSpec.FLAGS}
    flags |= {"request_rate": None, "concurrency": None, "requests": None, "warmup_requests": 0, "prefix_count": 1}
    return _made_up_sessions(WorkloadSpec(**flags), case.lengths and file_stamp(Path(case.lengths)))


def _shared_prefixes(requests: History, case: WorkloadSpec, chosen: Ints) -> list[Prefix]:
    """`chosen` is each session's prefix, or each request's. A prompt shorter than they are shares nothing."""
    owners = np.where(requests.session < 0, np.arange(len(requests)), requests.session)
    keys = (_FIRST_PREFIX_KEY + chosen[owners]).tolist()
    rows = zip(keys, (requests.input_len >= case.prefix_len).tolist(), strict=True)
    if np.any(requests.session >= 0):
        return [
            behind(own, key, case.prefix_len) if fits else own
            for own, (key, fits) in zip(requests.prefixes, rows, strict=True)
        ]
    prefixes: dict[int, Prefix] = {key: ((key, case.prefix_len),) for key in set(keys)}
    return [prefixes[key] if fits else () for key, fits in rows]


def _with_shared_prefixes(traffic: Traffic, case: WorkloadSpec, generator: np.random.Generator) -> Traffic:
    if traffic.prefixes and not traffic.turns:
        traffic = replace(traffic, notes=(*traffic.notes, "prefix_len replaces the trace's own hashes."))
    own = traffic.as_history()
    history = traffic.history
    count = max(max(len(each), int(each.session.max()) + 1) for each in (own, history) if each)
    chosen = generator.integers(case.prefix_count, size=count)
    history = replace(history, prefixes=_shared_prefixes(history, case, chosen)) if history else None
    return replace(traffic, prefixes=_shared_prefixes(own, case, chosen), history=history)


def _completed(traffic: Traffic, case: WorkloadSpec, generator: np.random.Generator) -> Traffic:
    if case.prefix_len:
        traffic = _with_shared_prefixes(traffic, case, generator)
    if case.warmup_requests >= len(traffic):
        raise InputError(
            f"warmup_requests is {case.warmup_requests:,}, which leaves none of {len(traffic):,} to count."
        )
    return replace(traffic, clients=case.concurrency, warmup_requests=case.warmup_requests)


def make_traffic(case: WorkloadSpec) -> Traffic:
    """A run from its start. Each quantity has a random stream of its own, so that a rate changes no length."""
    arrivals, inputs, outputs, prefixes = np.random.default_rng(case.seed).spawn(4)
    pool = session_pool(case)
    if case.trace and not (pool and case.request_rate):
        from opcost.serving.workloads.traces import read_trace

        if case.request_rate:
            raise InputError(
                "this trace has its own arrivals. Change its pace with speed_up, or give it as lengths to draw only"
                " its lengths at a request_rate."
            )
        traffic = read_trace(Path(case.trace), case.requests).faster(case.speed_up)
    elif pool:
        traffic = pool.whole(case.request_count, lambda count: _arrivals_ms(count, case, arrivals), inputs)
    else:
        traffic = _unrelated(case, case.request_count, inputs, outputs)
        traffic = replace(traffic, arrival_ms=_arrivals_ms(len(traffic), case, arrivals))
    return _completed(traffic, case, prefixes)


def ongoing_traffic(case: WorkloadSpec, ms_per_token: float, replicas: int, max_tokens: int) -> Traffic:
    """A window on a load that has long been going on, if a request takes `ms_per_token` for each output token.

    Its sessions leave out the turns that have more than `max_tokens`.
    """
    arrivals, inputs, outputs, prefixes, earlier = np.random.default_rng(case.seed).spawn(5)
    pool = session_pool(case)
    pool = pool and pool.within(max_tokens)
    rate = case.request_rate
    if pool and case.concurrency and not rate:
        traffic = pool.for_clients(case.request_count, case.concurrency, ms_per_token, inputs)
    elif pool and rate and rate < math.inf and not case.concurrency:
        traffic = pool.at_rate(
            case.request_count, rate, lambda count: _gaps(count, case.burstiness, arrivals), ms_per_token, inputs
        )
    else:
        traffic = make_traffic(case)
        if pool or not case.prefix_len or case.prefix_count == 1:
            return traffic
        count = min(_VISITS_TO_SETTLE * case.prefix_count * replicas, MOST_HISTORY)
        history = _with_shared_prefixes(_unrelated(case, count, earlier, outputs), case, earlier)
        return replace(traffic, history=history.as_history())
    return _completed(traffic, case, prefixes)
