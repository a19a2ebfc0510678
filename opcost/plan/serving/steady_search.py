"""The search for clients in a closed loop, which the closed form answers alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcost.context import Context
from opcost.engines.prefill_workers import shares_expert_flags
from opcost.errors import DoesNotFitError
from opcost.features.ops.declaration import Floats, Ints
from opcost.interruption import is_interrupted
from opcost.models.ranges import Basis
from opcost.parallel import in_parallel
from opcost.plan.frontier import evenly_thinned, pareto_rows
from opcost.plan.result import Row
from opcost.plan.serving.candidates import Candidates, aggregated, disaggregated
from opcost.plan.serving.choice import Choice, by_expert_flags
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.fleet_parts import sizes_in_closed_form
from opcost.plan.serving.options import Findings, Option, curves_of, frontier_of, ranked
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow, Pool, describe_fleet
from opcost.plan.serving.space import Offer, Space, too_few_gpus
from opcost.progress import progress
from opcost.spec.limits import BUDGET_ROUNDING

_WHOLE_DEPLOYMENT = ("output_tokens_per_s", "requests_per_s")
_CURVE_SHARES = (0.1, 0.25, 0.5, 0.75, 1, 1.15, 1.3, 1.5)
_CURVE_POINTS = 8
_LEAST_PREFILL_CAP = 8


@dataclass(frozen=True)
class _Shortfall:
    """How many times over one limit each candidate is, and the candidate's own value."""

    ratio: Floats
    value: Floats


@dataclass(frozen=True)
class _Judged:
    """Candidates, replicated and held against the request."""

    request: ServingRequest
    candidates: Candidates

    @property
    def _rate_per_replica(self) -> Floats:
        return self.candidates.metrics["requests_per_s_low" if self.request.options.pessimistic else "requests_per_s"]

    @cached_property
    def _most_replicas(self) -> Ints:
        """In disaggregated serving these are groups, and pinned workers make one."""
        pinned = self.request.pinned("replicas")
        if self.candidates.pairing and (pinned or self.request.pinned("prefill_workers")):
            pinned = 1
        most = self.request.options.max_gpus // self.candidates.replica_gpus
        if not (self.request.base.request_rate or pinned):
            affordable = self.request.most_gpus(self.candidates.mean_gpu_price) // self.candidates.replica_gpus
            most = np.minimum(most, np.maximum(affordable, 1))
        return np.minimum(most, pinned) if pinned else most

    @cached_property
    def replicas(self) -> Ints:
        if not self.request.base.request_rate or self.request.pinned("replicas"):
            return self._most_replicas
        needed = np.ceil(self.request.base.request_rate / self._rate_per_replica)
        return np.minimum(needed, self._most_replicas).astype(np.int64)

    @cached_property
    def shortfalls(self) -> dict[str, _Shortfall]:
        request = self.request
        shortfalls = {}
        for limit in request.limits:
            value = self.candidates.metrics[f"{limit.metric}_high" if request.options.pessimistic else limit.metric]
            shortfalls[f"--slo {limit}"] = _Shortfall(value / limit.value, value)
        if budget := request.hourly_budget:
            ratio = self._cost_per_hour / (BUDGET_ROUNDING * budget)
            shortfalls[f"--slo cost_per_hour={budget:g}"] = _Shortfall(ratio, self._cost_per_hour)
        if request.base.request_rate:
            most = self._rate_per_replica * self._most_replicas
            shortfalls[f"--request-rate {request.base.request_rate:g}"] = _Shortfall(
                request.base.request_rate / most, most
            )
        return shortfalls

    @cached_property
    def worst(self) -> Floats:
        ratios = [shortfall.ratio for shortfall in self.shortfalls.values()]
        return np.asarray(np.max([np.zeros(len(self.replicas)), *ratios], axis=0))

    @cached_property
    def _token_score(self) -> Floats:
        return self.candidates.mean_gpu_price / self.candidates.metrics["tokens_per_s_per_gpu"]

    @cached_property
    def _cost_per_hour(self) -> Floats:
        return np.asarray(self.candidates.mean_gpu_price * self.replicas * self.candidates.replica_gpus)

    @property
    def _score(self) -> Floats:
        return self._cost_per_hour if self.request.base.request_rate else self._token_score

    def _pool(self, choice: Choice, sequences: float, count: int) -> Pool:
        cap = math.ceil(sequences / choice.case.attention_dp)
        pinned = self.request.base.max_seqs
        if choice.deployment.role == "prefill":
            # A prompt keeps its slot until its KV cache has left, and the budget limits a step anyway.
            cap = max(2 * cap, _LEAST_PREFILL_CAP)
            pinned = self.request.pinned("prefill_max_seqs") or pinned
        max_seqs = choice.startable_cap(pinned or cap)
        deployment = choice.deployment.started_with(token_budget=choice.token_budget, max_seqs=max_seqs)
        return Pool(deployment, count, choice.gpu_price)

    def row(self, position: int) -> PlanRow:
        candidates = self.candidates
        choice = candidates.choices[candidates.choice[position]]
        copies = int(self.replicas[position])
        clients = int(candidates.concurrency[position])
        results: dict[str, Any] = {}
        if pairing := candidates.pairing:
            batch = int(pairing.decode_batch[position])
            results |= {"prefill_batch": pairing.prefill_batch, "decode_batch": batch}
            prefill = self._pool(
                pairing.prefill, pairing.prefill_batch, copies * int(pairing.prefill_workers[position])
            )
            replicas = self._pool(choice, batch, copies * int(pairing.decode_workers[position]))
        else:
            prefill = None
            replicas = self._pool(choice, clients, copies)
        for name, column in candidates.metrics.items():
            results[name] = float(column[position]) * (copies if name.startswith(_WHOLE_DEPLOYMENT) else 1)
        base = self.request.base
        counted_len = base.output_len or base.input_len + choice.placement.image_tokens
        return PlanRow(
            replicas=replicas,
            prefill=prefill,
            simulated=False,
            doubt=float(candidates.doubt[position]),
            results=results | {"basis": Basis(int(candidates.basis[position])).label},
            meets_limits=bool(self.worst[position] <= 1),
            in_flight=copies * clients,
            has_clients=True,
            asked_tokens_per_s=(base.request_rate or math.inf) * counted_len,
        )

    def option(self, position: int) -> Option:
        row = self.row(position)
        score = float(self._score[position])
        tie_break = (float(self._token_score[position]), float(self.candidates.replica_gpus[position]))
        return Option(row=row, score=score, standing=score * row.doubt, tie_break=tie_break)

    def leaders(self) -> list[Option]:
        """The best load of each deployment, for as many as might be listed, and the best on paper."""
        candidates = self.candidates
        rows = np.flatnonzero(self.worst <= 1)
        keys = (candidates.replica_gpus, self._token_score, self._score * candidates.doubt)
        rows = rows[np.lexsort([key[rows] for key in keys])]
        rows = rows[np.sort(np.unique(candidates.choice[rows], return_index=True)[1])]
        on_paper = rows[np.argsort(self._score[rows], kind="stable")[:1]]
        return [self.option(position) for position in dict.fromkeys([*rows[: self.request.options.top], *on_paper])]

    def frontier(self) -> list[Row]:
        """TPOT is the frontier's own axis, so only the TTFT limit narrows it."""
        in_time: NDArray[np.bool_] = np.ones(len(self.replicas), dtype=bool)
        for flag, shortfall in self.shortfalls.items():
            if "ttft" in flag:
                in_time &= shortfall.ratio <= 1
        rows = np.flatnonzero(in_time)
        if not len(rows):
            return []
        speed = self.candidates.metrics["tokens_per_s_per_user"]
        return [self.row(position).flat for position in rows[pareto_rows(speed[rows], -self._token_score[rows])]]


@dataclass
class _Misses:
    """What is kept of the candidates that fail, to say why if none qualifies."""

    # By limit: the least ratio, and that candidate's value.
    closest: dict[str, tuple[float, float]] = field(default_factory=dict)
    nearest_ratio: float = math.inf
    nearest: Row = field(default_factory=dict)
    nearest_breaks: list[str] = field(default_factory=list)

    def merge(self, other: _Misses) -> None:
        for flag, found in other.closest.items():
            self.closest[flag] = min(self.closest.get(flag, found), found)
        if other.nearest_ratio < self.nearest_ratio:
            self.nearest_ratio, self.nearest = other.nearest_ratio, other.nearest
            self.nearest_breaks = other.nearest_breaks

    @staticmethod
    def of(part: _Judged) -> _Misses:
        closest = {}
        for flag, shortfall in part.shortfalls.items():
            best = shortfall.ratio.argmin()
            closest[flag] = (float(shortfall.ratio[best]), float(shortfall.value[best]))
        position = int(part.worst.argmin())
        breaks = [flag for flag, each in part.shortfalls.items() if each.ratio[position] > 1]
        return _Misses(closest, part.worst[position], part.row(position).flat, breaks)

    def error(self, searched: int) -> DoesNotFitError:
        alone = [
            f"{flag} binds (the best is {value:,.1f})" for flag, (ratio, value) in self.closest.items() if ratio > 1
        ]
        cause = (
            " and ".join(alone)
            or f"each limit can be met alone, but together {' and '.join(self.nearest_breaks)} binds"
        )
        miss = self.nearest
        return DoesNotFitError(
            f"none of {searched:,} configurations qualifies: {cause}. Nearest miss: {describe_fleet(miss)}"
            f" at concurrency {miss['concurrency']} a replica, with TTFT {miss['ttft_ms']:,.0f} ms,"
            f" TPOT {miss['tpot_ms']:,.1f} ms and"
            f" {miss['requests_per_s']:,.1f} requests/s."
        )


@dataclass
class _Kept:
    """Of all the candidates so far, the few that could be shown."""

    options: list[Option] = field(default_factory=list)
    frontier: list[Row] = field(default_factory=list)
    curves: list[Row] = field(default_factory=list)
    misses: _Misses = field(default_factory=_Misses)
    searched: int = 0
    qualified: int = 0

    @staticmethod
    def of(part: _Judged) -> _Kept:
        options, frontier = part.leaders(), part.frontier()
        misses = _Misses() if options else _Misses.of(part)
        return _Kept(options, frontier, frontier, misses, len(part.worst), int(np.sum(part.worst <= 1)))

    def merge(self, other: _Kept) -> None:
        self.options += other.options
        self.frontier = frontier_of(self.frontier + other.frontier) if other.frontier else self.frontier
        self.curves = curves_of(self.curves + other.curves)
        self.misses.merge(other.misses)
        self.searched += other.searched
        self.qualified += other.qualified

    def best(self) -> str:
        return describe_fleet(min(self.options, key=lambda each: each.order).row.flat) if self.options else ""


def _parts(context: Context, request: ServingRequest, offer: Offer) -> Iterator[Candidates]:
    most_gpus = request.options.max_gpus / (request.pinned("replicas") or 1)
    choices = [each for each in offer.choices if each.gpus <= most_gpus]
    if choices and "aggregated" in request.modes:
        yield aggregated(context, request, choices, request.concurrencies)
    prefillers = [each for each in offer.prefillers if each.holds_a_request]
    for group in by_expert_flags(choices) if prefillers else ():
        partners = [each for each in prefillers if shares_expert_flags(each.placement, group[0].placement)]
        yield from disaggregated(context, request, group, partners)


def _search_offer(context: Context, request: ServingRequest, offer: Offer) -> _Kept:
    kept = _Kept()
    for candidates in _parts(context, request, offer):
        kept.merge(_Kept.of(_Judged(request, candidates)))
    return kept


def _load_curve(context: Context, request: ServingRequest, space: Space, winner: Option) -> list[Row]:
    """The winner's workers with fewer and more clients, as if no cap held them back."""
    row = winner.row.flat
    decode = next(
        each
        for offer in space.offers
        for each in offer.choices
        if each.placement is winner.row.replicas.deployment.placement
    )
    if pool := winner.row.prefill:
        prefill = next(
            each for offer in space.offers for each in offer.prefillers if each.placement is pool.deployment.placement
        )
        _, group_gpus = winner.tie_break
        parts = [_Judged(request, each) for each in disaggregated(context, request, [decode], [prefill])]
        rows = [
            part.row(each).flat
            for part in parts
            for each in np.flatnonzero(part.candidates.replica_gpus == group_gpus).tolist()
        ]
        rows = [each for each in rows if each["prefill_batch"] == row["prefill_batch"]]
        rows = [each for each in rows if each["prefill_workers"] * row["replicas"] == pool.count * each["replicas"]]
        rows = [each for each in evenly_thinned(rows, _CURVE_POINTS) if each["decode_batch"] != row["decode_batch"]]
        rows = sorted([*rows, row], key=lambda each: each["decode_batch"])
    else:
        loads = sorted(
            {max(round(share * row["concurrency"]), 1) for share in _CURVE_SHARES} | {row["concurrency"] + 1}
        )
        part = _Judged(request, aggregated(context, request, [decode], loads))
        rows = [part.row(position).flat for position in range(len(loads))]
    return [{**each, "load": each["concurrency"]} for each in rows]


def steady_search(context: Context, request: ServingRequest, demand: Demand, space: Space) -> Findings:
    """Answer every deployment at every load."""
    kept = _Kept()
    answers = in_parallel(partial(_search_offer, context, request), space.offers, space.members)
    with closing(answers):
        for answer in progress(answers, len(space.offers), "Pricing GPUs and engines", kept.best):
            kept.merge(answer)
            if is_interrupted():
                break
    if is_interrupted() and not kept.options:
        raise KeyboardInterrupt
    if not kept.searched:
        raise too_few_gpus(request)
    if not kept.options:
        raise kept.misses.error(kept.searched)
    best = ranked(kept.options)
    rate = request.base.request_rate
    priced_by = "cost_per_hour" if rate else "cost_per_million_tokens"
    unpriced_by = "total_gpus" if rate else "tokens_per_s_per_gpu"
    return Findings(
        ranked=best,
        frontier=kept.frontier,
        throughput_curves=kept.curves,
        load_curve=_load_curve(context, request, space, best[0]),
        headroom=best[0].row.results["requests_per_s"] / rate - 1 if rate else 0.0,
        sizes_by_period=sizes_in_closed_form(request, best[0].row),
        ranked_by=priced_by if request.has_prices else unpriced_by,
        searched=kept.searched,
        qualified=kept.qualified,
        is_complete=not is_interrupted(),
        demand=demand,
    )
