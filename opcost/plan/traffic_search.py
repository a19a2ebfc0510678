"""The search for real traffic: the closed form prunes, the simulator decides, and fresh seeds confirm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opcost.errors import DoesNotFitError
from opcost.estimate.context import Context
from opcost.estimate.engine.description import deployment_inputs
from opcost.estimate.engine.launching import Role, Settings
from opcost.plan.demand import Demand
from opcost.plan.designs import Design, Ladders, Rung, all_designs
from opcost.plan.options import Findings, Option, Pool, describe, frontier_of
from opcost.plan.request import LAYOUT_NAMES, ServingRequest
from opcost.plan.result import Row
from opcost.plan.sizing import Sized, Sizing
from opcost.plan.space import Choice, Space, too_few_gpus
from opcost.plan.trials import FITS, FULL, KEEPS_UP, LISTED, REPORTED, Outcome, Trials, strain_of, worse_end

# A plan must hold at this many times its load, so that one run's luck does not decide.
LOAD_FACTOR = 1.1
_HEADROOM_PRECISION = 1.05
_MOST_HEADROOM = 2**14
_LIGHTER_LOADS = (0.3, 0.65)
_HEAVIER_LOAD = 1.12
# The frontier also shows the winner with its load a replica changed by these factors.
_FRONTIER_LOADS = (0.7, 1.3)
_OPPOSITE_ENDS = {"": "", "_low": "_high", "_high": "_low"}


@dataclass(frozen=True)
class _Reporter:
    """Turns what the search settled on into rows, each from a full simulation with ranges."""

    request: ServingRequest
    demand: Demand
    trials: Trials
    ladders: Ladders

    def settings_row(self, design: Design, rung: Rung) -> dict[str, Any]:
        row: dict[str, Any] = {"mode": "disaggregated" if design.prefill else "aggregated"}
        row |= deployment_inputs(design.choice.deployment)
        row |= {"replicas": rung.replicas, "total_gpus": rung.total_gpus}
        row |= {"token_budget": design.token_budget, "max_seqs": design.max_seqs}
        if design.prefill:
            row |= {"decode_workers": rung.replicas, "prefill_workers": rung.prefill_workers}
            row |= {f"prefill_{name}": getattr(design.prefill.case, name) for name in LAYOUT_NAMES}
        return row | {"simulated": True, "margin": design.doubt - 1}

    def _meets_limits(self, design: Design, row: Row) -> bool:
        if row["saturated"] and self.trials.is_paced(design):
            return False
        is_pessimistic = self.request.pessimistic
        values = ((each, worse_end(each, row) if is_pessimistic else row[each.metric]) for each in self.request.limits)
        return all(strain_of(limit, value) <= 1 for limit, value in values)

    def row(self, design: Design, rung: Rung, *, is_winner: bool = False) -> tuple[dict[str, Any], Sequence[str]]:
        """Return the row, and the simulation's notes."""
        # A pessimistic row must be the very run whose ranges were judged.
        scale = REPORTED if is_winner else LISTED
        if self.request.pessimistic:
            scale = FULL
        case = self.trials.case(design, rung, 1.0, scale)
        row, notes = self.trials.with_ranges(design, rung, scale)
        row |= self.settings_row(design, rung)
        in_flight = row["requests_per_s"] * row["request_latency_ms"] / 1000
        row["concurrency"] = design.clients or max(round(in_flight / rung.replicas), 1)
        if design.prefill:
            row["decode_batch"] = row["concurrency"]
            row["prefill_batch"] = max(int(design.token_budget // self.demand.input_len), 1)
        if self.trials.is_paced(design):
            row["request_rate"] = rung.rate_per_s
        row |= {"requests": case.requests, "seed": case.seed, "simulated_replicas": case.replicas}
        price = design.choice.gpu_price
        for end, opposite in _OPPOSITE_ENDS.items():
            gap_ms = row[f"tpot_ms{opposite}"] or row[f"ttft_ms{opposite}"]
            row[f"tokens_per_s_per_user{end}"] = 1000 / gap_ms
            if price:
                row["cost_per_hour"] = price * rung.total_gpus
                tokens_per_hour = 3600 * row[f"output_tokens_per_s{opposite}"]
                row[f"cost_per_million_tokens{end}"] = 1e6 * row["cost_per_hour"] / tokens_per_hour
        row["meets_limits"] = self._meets_limits(design, row)
        return self.settings_row(design, rung) | row, notes

    def _pool(self, design: Design, choice: Choice, role: Role, count: int) -> Pool:
        request = self.request
        settings = Settings(
            deployment=choice.deployment,
            role=role,
            token_budget=design.token_budget,
            max_seqs=design.max_seqs,
            memory_fraction=request.memory_fraction,
            prefix_cache=request.prefix_cache,
            draft_method=request.draft_method,
            draft_tokens=request.draft_tokens,
        )
        return Pool(settings, count)

    def option(self, sized: Sized, *, is_winner: bool) -> Option:
        design = sized.design
        rung = sized.rung
        row, notes = self.row(design, rung, is_winner=is_winner)
        pools = [self._pool(design, design.choice, "decode" if design.prefill else "replica", rung.replicas)]
        if design.prefill:
            pools.insert(0, self._pool(design, design.prefill, "prefill", rung.prefill_workers))
        score = rung.score
        standing = sized.standing
        if not self.trials.is_paced(design):  # the rung's rate was only a guess
            score = self.ladders.rung(design, rung.replicas, 0, row["requests_per_s"]).score
            standing = score * design.doubt
        return Option(
            row=row, pools=tuple(pools), score=score, standing=standing, tie_break=sized.tie_break, notes=notes
        )

    def neighbours(self, winner: Sized) -> list[Row]:
        """What a smaller or larger fleet would do, or without a given load, a higher or lower one."""
        design = winner.design
        rung = winner.rung
        if not self.trials.is_paced(design):
            return []
        rungs = set()
        for factor in _FRONTIER_LOADS:
            if self.demand.rate_per_s:
                rounded = math.ceil if factor < 1 else math.floor
                replicas = max(rounded(rung.replicas / factor), 1)
                prefill_workers = max(rounded(rung.prefill_workers / factor), 1) if design.prefill else 0
                rungs.add(self.ladders.rung(design, replicas, prefill_workers, rung.rate_per_s))
            else:
                rate_per_s = float(f"{rung.rate_per_s * factor:.3g}")
                rungs.add(self.ladders.rung(design, rung.replicas, rung.prefill_workers, rate_per_s))
        others = [each for each in rungs - {rung} if each.total_gpus <= self.request.max_gpus]
        return [self.row(design, each)[0] for each in sorted(others, key=lambda each: each.score)]


def _breaking_point(trials: Trials, winner: Sized, holds_at: float) -> tuple[float, float]:
    """Return factors on the load that lie close together: one at which the winner holds, and one at which not."""
    design = winner.design
    stride = 1.1
    breaks_at = holds_at * stride
    while trials.outcome(design, winner.rung, breaks_at, FULL).holds and breaks_at < _MOST_HEADROOM:
        holds_at = breaks_at
        stride = min(stride**2, 4)
        breaks_at *= stride
    while breaks_at / holds_at > _HEADROOM_PRECISION:
        middle = math.sqrt(holds_at * breaks_at)
        if trials.outcome(design, winner.rung, middle, FULL).holds:
            holds_at = middle
        else:
            breaks_at = middle
    return holds_at, breaks_at


def _load_curve(trials: Trials, winner: Sized, winner_row: Row, holds_at: float, breaks_at: float) -> list[Row]:
    design = winner.design
    is_paced = trials.is_paced(design)
    load = winner.rung.rate_per_s if is_paced else winner_row["concurrency"]
    lighter = {share * holds_at for share in _LIGHTER_LOADS}
    rows: dict[float, Row] = {}
    for factor in sorted({*lighter, 1.0, holds_at, breaks_at, _HEAVIER_LOAD * breaks_at}):
        outcome = Outcome({}, winner_row) if factor == 1 else trials.thorough_outcome(design, winner.rung, factor)
        if outcome.results:
            latencies = {name: value for name, value in outcome.results.items() if name.endswith("_ms")}
            verdict = {"saturated": outcome.strains.get(KEEPS_UP, 0) > 1, "meets_limits": outcome.holds}
            rows[factor] = {"load": load * factor, **latencies, **verdict}
    return list(rows.values())


def _cause(request: ServingRequest, miss: Outcome) -> str:
    if FITS in miss.strains:
        return miss.refusal
    causes = [
        f"{request.flag_of(limit)} binds (it is {worse_end(limit, miss.results):,.4g})"
        for limit in request.limits
        if miss.strains.get(limit.metric, 0) > 1
    ]
    if miss.strains.get(KEEPS_UP, 0) > 1:
        load = f"--request-rate {request.request_rate:g}" if request.request_rate else "the trace's rate"
        causes.insert(0, f"{load} binds ({1 / miss.strains[KEEPS_UP]:.0%} of it can be served)")
    return " and ".join(causes) or "a limit holds on one seed but not on the next"


def _untried(count: int) -> str:
    return f"the search ended with {count:,} designs untried; pin some choices to cover them."


def _nothing_qualifies(reporter: _Reporter, designs: Sequence[Design], sizing: Sizing) -> DoesNotFitError:
    """Name what the nearest miss breaks. The closed form may have ruled out all, so a few more are simulated."""
    request = reporter.request
    ladders = reporter.ladders
    sizes = [(design, size) for design in designs if (size := ladders.largest(design))]
    if not sizes:
        return too_few_gpus(request)

    plain = [pair for pair in sizes if pair[0].doubt == 1] or sizes
    strongest = max(plain, key=lambda pair: pair[1][0] * pair[0].ceiling.rate_per_s.max())
    strongest_in_limits = max(plain, key=lambda pair: pair[1][0] * pair[0].ceiling.most_per_s)
    quickest = max(plain, key=lambda pair: pair[0].ceiling.rate_per_s[0])
    misses = list(sizing.misses)
    for design, size in dict.fromkeys([strongest, strongest_in_limits, quickest]):
        nearly_idle_per_s = 0.1 * design.ceiling.rate_per_s[0]
        rung = ladders.rung(design, *size, reporter.demand.rate_per_s or nearly_idle_per_s)
        misses.append((reporter.trials.thorough_outcome(design, rung, 1.0), design, rung))
    miss, design, rung = min(misses, key=lambda each: each[0].strain)
    row = reporter.settings_row(design, rung)
    untried = sizing.unexamined
    message = f"none of {len(designs) - untried:,} designs qualifies: {_cause(request, miss)}."
    message += f" Nearest miss: {describe(row)}."
    return DoesNotFitError(f"{message} Note that {_untried(untried)}" if untried else message)


def _shown(request: ServingRequest, found: Sequence[Sized]) -> list[Sized]:
    """The list, the best of each GPU, and the one that looks best on paper."""
    best_of_gpus = {each.design.gpu: each for each in reversed(found)}.values()
    kept = {*found[: request.top], *best_of_gpus, min(found, key=lambda each: each.rung.score)}
    return [each for each in found if each in kept]


def _ranked_by(request: ServingRequest) -> str:
    if request.has_load:
        return "cost_per_hour" if request.gpu_prices else "total_gpus"
    return "cost_per_million_tokens" if request.gpu_prices else "requests_per_s"


def _floor_binds(request: ServingRequest, row: Row) -> DoesNotFitError:
    broken = [limit for limit in request.limits if not limit.is_met(row[limit.metric])]
    causes = [f"{request.flag_of(limit)} binds (it is {row[limit.metric]:,.4g})" for limit in broken]
    cause = " and ".join(causes) or "a limit holds under more load, but by chance not under this"
    return DoesNotFitError(f"no design qualifies: {cause}. Nearest miss: {describe(row)}.")


def traffic_search(context: Context, request: ServingRequest, demand: Demand, space: Space) -> Findings:
    """With a load, the least that serves it within the limits. Without, the highest load that meets them."""
    designs = all_designs(context, request, demand, space)
    trials = Trials(context, request, demand)
    ladders = Ladders(request, demand)
    reporter = _Reporter(request, demand, trials, ladders)
    # The worse end of a range is margin enough, and a closed loop has no more load to come.
    is_exact = request.pessimistic or (request.concurrencies and not request.has_load)
    notes = []
    for load_factor in (1.0,) if is_exact else (LOAD_FACTOR, 1.0):
        sizing = Sizing(request, ladders, trials, load_factor)
        sizing.search(designs)
        if sizing.found:
            break
        notes.append(f"nothing holds at {LOAD_FACTOR - 1:.0%} more load, so this plan has next to no room for error.")
    else:
        raise _nothing_qualifies(reporter, designs, sizing)
    if sizing.unexamined:
        notes.append(_untried(sizing.unexamined))

    options = [
        (reporter.option(each, is_winner=each is sizing.found[0]), each) for each in _shown(request, sizing.found)
    ]
    options.sort(key=lambda pair: pair[0].order)
    qualified = [(option, sized) for option, sized in options if option.row["meets_limits"]]
    if not qualified:
        raise _floor_binds(request, options[0][0].row)
    first, winner = qualified[0]
    if first.row["simulated_replicas"] < winner.rung.replicas:
        notes.append(
            f"{first.row['simulated_replicas']} of the {winner.rung.replicas:,} replicas are simulated, with their"
            " share of the load. The whole fleet absorbs bursts a little better."
        )
    holds_at, breaks_at = _breaking_point(trials, winner, sizing.load_factor)
    return Findings(
        ranked=[option for option, _ in qualified],
        frontier=frontier_of([option.row for option, _ in options] + reporter.neighbours(winner)),
        load_curve=_load_curve(trials, winner, first.row, holds_at, breaks_at),
        headroom=holds_at - 1,
        ranked_by=_ranked_by(request),
        searched=len(designs),
        qualified=len(sizing.found),
        notes=notes,
    )
