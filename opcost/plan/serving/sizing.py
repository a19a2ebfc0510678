"""Find each promising design's best rung, without simulating those that cannot make the list."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count

from opcost.interruption import is_interrupted
from opcost.parallel import in_parallel
from opcost.plan.serving.designs import Design, Ladders, Rung, other_settings
from opcost.plan.serving.outcomes import BACKLOG, FITS, KEEPS_UP, Lessons, Outcome
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.trials import FULL, SKETCH, Trials
from opcost.progress import reporting
from opcost.spec.limits import latency_of

FRESH_SEEDS = (1, 2)
# Without a rung to beat, the search strides down a ladder by this factor on the score.
_STRIDE = 1.3
# Past the first of these, only what could win or lead on its GPU is simulated. Past the second, the search ends.
_LISTING_REQUESTS = 27_000
_MOST_REQUESTS = 400_000
# Other settings shift time between prompts and decoding. They do not mend a wait that is further off than this.
_MENDABLE = 1.5
# A sketch that misses by no more than these may hold at full scale.
_NEAR = 1.15
_NEAR_TTFT = 1.6
_VERY_NEAR = 1.05
_ROUNDING = 1e-9
Miss = tuple[Outcome, Design, Rung]


@dataclass(frozen=True, kw_only=True)
class Sized:
    """A design at the best rung where it holds."""

    design: Design
    rung: Rung
    standing: float
    strain: float

    @property
    def tie_break(self) -> tuple[float, ...]:
        """Small replicas scale in finer steps, and the loss of one costs less. Offload needs the host's memory."""
        return self.design.choice.gpus, bool(self.design.offload_gb), self.strain

    @property
    def order(self) -> tuple[float, float, tuple[float, ...]]:
        return self.standing, self.design.doubt, self.tie_break


def _is_near_miss(sketch: Outcome) -> bool:
    """A larger fleet evens out the queues for a first token far more than it speeds up decoding."""
    if sketch.holds or sketch.strains.get(KEEPS_UP, 0) > 1:
        return False
    return all(
        strain <= (_NEAR_TTFT if (latency_of(name) or name) in ("ttft", BACKLOG) else _NEAR)
        for name, strain in sketch.strains.items()
    )


def _strain_on(miss: Outcome, *names: str) -> float:
    """The worst on any statistic of these latencies, or on these other results."""
    return max((strain for name, strain in miss.strains.items() if (latency_of(name) or name) in names), default=0.0)


def _slows_decoding(miss: Outcome) -> bool:
    return _strain_on(miss, "tpot", "itl", "preemptions") > 1


def _might_mend(usual: Design, other: Design, miss: Outcome) -> bool:
    """A smaller budget or cap favours decoding at the prompts' expense, and a larger budget does the reverse."""
    if FITS in miss.strains:
        return other.token_budget < usual.token_budget  # it leaves more memory to the cache
    waiting = _strain_on(miss, "ttft", "request_latency", KEEPS_UP, BACKLOG)
    if other.token_budget == usual.token_budget:
        return _slows_decoding(miss) and waiting <= 1
    if other.token_budget > usual.token_budget and _slows_decoding(miss):
        return False
    if other.token_budget < usual.token_budget and not _slows_decoding(miss):
        # All it can do for a wait is to serve a little more, since decoding rides along with the chunks.
        return _strain_on(miss, KEEPS_UP) > 1 and waiting <= _NEAR
    return waiting <= _MENDABLE and _strain_on(miss, KEEPS_UP) <= _NEAR


class Sizing:
    """A design must hold at `load_factor` times its load. `found` stays in order, best first."""

    def __init__(
        self, request: ServingRequest, ladders: Ladders, trials: Trials, load_factor: float, failed: Sequence[Sized]
    ) -> None:
        """`failed` held in the search but not in a settled run, so their kinds must now do with a worse score."""
        self._failed_scores = {each.design.choice_key: each.rung.score for each in failed}
        self._request = request
        self._ladders = ladders
        self._trials = trials
        self.load_factor = load_factor
        self.found: list[Sized] = []
        self.unexamined = 0
        # Each design that failed, at the last rung tried.
        self.misses: list[Miss] = []

    def _best_on(self, gpu: str) -> float:
        return next((each.standing for each in self.found if each.design.gpu == gpu), math.inf)

    def _outcome(self, design: Design, rung: Rung) -> Outcome:
        """A sketch decides, unless it is a close call on a rung that would be the best on its kind of GPU."""
        sketch = self._trials.outcome(design, rung, self.load_factor, SKETCH)
        standing = rung.score * design.doubt
        would_win = not self.found or standing <= self.found[0].standing
        would_lead_its_gpu = standing < self._best_on(design.gpu) and sketch.strain <= _VERY_NEAR
        if (would_win or would_lead_its_gpu) and _is_near_miss(sketch):
            return self._trials.outcome(design, rung, self.load_factor, FULL)
        return sketch

    def _sized(self, design: Design, rung: Rung) -> Sized:
        outcome = self._outcome(design, rung)
        score = rung.score
        if not self._trials.is_paced(design):  # the rung's rate is only a guess, and more sessions may get less
            score = self._ladders.rung(design, rung.replicas, 0, outcome.results["requests_per_s"]).score
        return Sized(design=design, rung=rung, standing=score * design.doubt, strain=outcome.strain)

    def cutoff(self, gpu: str, doubt: float) -> float:
        """The worst score at which such a design would still be shown."""
        if not self.found:
            return math.inf
        leader = self.found[0]
        to_lead = leader.standing * (1 + _ROUNDING)
        to_lead_its_gpu = self._best_on(gpu)
        to_be_listed = 0.0
        if self._trials.lessons.simulated_requests < _LISTING_REQUESTS:
            top = self._request.options.top
            to_be_listed = self.found[top - 1].standing if len(self.found) >= top else math.inf
        standing = max(to_lead, (1 - _ROUNDING) * max(to_lead_its_gpu, to_be_listed))
        to_merit_a_trial = min(each.rung.score for each in self.found) * (1 - _ROUNDING)
        return max(standing / doubt, to_merit_a_trial)

    def _first_holding(self, design: Design, rungs: Sequence[Rung]) -> int | None:
        """Stride down the ladder until a rung holds, then bisect back up."""
        scores = [rung.score for rung in rungs]
        failed = -1
        while failed < len(rungs) - 1:
            probe = max(bisect_right(scores, _STRIDE * scores[max(failed, 0)]) - 1, failed + 1)
            outcome = self._outcome(design, rungs[probe])
            if outcome.holds:
                return bisect_left(rungs, True, failed + 1, probe, key=lambda rung: self._outcome(design, rung).holds)
            # After a second miss, make sure that there is anything to find.
            if FITS in outcome.strains or (failed >= 0 and not self._outcome(design, rungs[-1]).holds):
                break
            failed = probe
        return None

    def _best_rung(self, design: Design, rungs: Sequence[Rung], *, is_bounded: bool) -> int | None:
        """Where there is a score to beat, or others have failed, most designs fail even at their last rung."""
        if is_bounded and not self._outcome(design, rungs[-1]).holds:
            return None
        return self._first_holding(design, rungs)

    def _size(self, usual: Design, rungs: Sequence[Rung], *, is_bounded: bool) -> Sized | None:
        """The usual settings, then any others that might reach a better rung."""
        position = self._best_rung(usual, rungs, is_bounded=is_bounded)
        best = None if position is None else self._sized(usual, rungs[position])
        better = rungs[:position]
        # The most favourable budget for decoding goes first. If even that is too slow, so are those above it.
        tried_budget: Design | None = None
        for other in other_settings(self._request, usual):
            if not better:
                break
            is_budget = other.token_budget != usual.token_budget
            if is_budget and tried_budget and _slows_decoding(self._outcome(tried_budget, better[-1])):
                continue
            if not is_budget and not other.has_room_for(better[-1].rate_per_s * self.load_factor / better[-1].replicas):
                continue
            if _might_mend(usual, other, self._outcome(usual, better[-1])):
                tried_budget = other if is_budget else tried_budget
                position = self._best_rung(other, better, is_bounded=True)
                if position is not None:
                    best = self._sized(other, better[position])
                    better = better[:position]
        return best and self._trimmed(best)

    def _trimmed(self, sized: Sized, rejected: Collection[Rung] = ()) -> Sized:
        """A disaggregated design's ladder grows both pools at once, which can leave one of them too large."""
        design = sized.design
        request = self._request
        if not (design.prefill and request.has_load):
            return sized
        for fewer_decode, fewer_prefill in (
            (not request.pinned("replicas"), 0),
            (0, not request.pinned("prefill_workers")),
        ):
            while fewer_decode or fewer_prefill:
                rung = sized.rung
                replicas = rung.replicas - fewer_decode * max(rung.replicas // 10, 1)
                prefill_workers = rung.prefill_workers - fewer_prefill * max(rung.prefill_workers // 10, 1)
                if min(replicas, prefill_workers) < 1:
                    break
                smaller = self._ladders.rung(design, replicas, prefill_workers, rung.rate_per_s)
                if smaller in rejected or not self._outcome(design, smaller).holds:
                    break
                sized = self._sized(design, smaller)
        return sized

    def _leads(self, sized: Sized) -> bool:
        return not self.found or sized.order < self.found[0].order

    def _is_confirmed(self, design: Design, rung: Rung) -> bool:
        """A trace has no other seeds. Pessimistic rows show the user's seed, so it must hold at full scale too."""
        seeds: tuple[int, ...] = (0,) if self._request.is_replay else FRESH_SEEDS
        if self._request.options.pessimistic:
            seeds = (0, *seeds)
        return all(self._trials.outcome(design, rung, self.load_factor, FULL, seed).holds for seed in seeds)

    def _confirmed(self, sized: Sized, ladder: Sequence[Rung]) -> Sized | None:
        """One seed may have been kind. A new leader steps down its ladder until it holds on fresh ones too."""
        design = sized.design
        rejected: set[Rung] = set()
        for rung in (sized.rung, *(each for each in ladder if each.score > sized.rung.score)):
            if not self._outcome(design, rung).holds:
                continue
            while rung not in rejected:
                sized = self._trimmed(self._sized(design, rung), rejected)
                if not self._leads(sized) or self._is_confirmed(design, sized.rung):
                    return sized
                rejected.add(sized.rung)
        return None

    def _held_to_its_doubt(self, sized: Sized, ladder: Sequence[Rung]) -> Sized:
        """GPUs come whole, so a tiny gain can save one. To lead, a design must save it even at its slow end."""
        design = sized.design
        surer = next((each for each in self.found if each.design.doubt < design.doubt), None)
        if not surer or not self._request.has_load or not self._leads(sized):
            return sized
        cheaper = max((sized.rung, *(each for each in ladder if each.score < surer.rung.score)), key=lambda r: r.score)
        slowdown = design.doubt / surer.design.doubt
        if self._trials.outcome(design, cheaper, self.load_factor, FULL, slowdown=slowdown).holds:
            return sized
        return replace(sized, standing=surer.standing)

    def _without_needless_offload(self, sized: Sized) -> Sized:
        design = sized.design
        if not design.offload_gb or self._request.pinned("offload_gb"):
            return sized
        plain = replace(design, offload_gb=0.0)
        # In a closed loop there is no load to hold, only more or less throughput.
        with_it, without = (self._outcome(each, sized.rung) for each in (design, plain))
        if not self._trials.is_paced(design) and (
            without.results["requests_per_s"] * _VERY_NEAR < with_it.results["requests_per_s"]
        ):
            return sized
        if without.holds and (not self._leads(sized) or self._is_confirmed(plain, sized.rung)):
            return replace(sized, design=plain)
        return sized

    def best_rung_from(self, design: Design, score: float) -> Rung | None:
        """The best at which it holds, among those with no better score than this."""
        rungs = [rung for rung in self._ladders.of(design, self.load_factor) if rung.score >= score]
        position = self._first_holding(design, rungs)
        return None if position is None else rungs[position]

    def _ladder(self, design: Design) -> list[Rung]:
        failed_score = self._failed_scores.get(design.choice_key, 0.0)
        return [rung for rung in self._ladders.of(design, self.load_factor) if rung.score > failed_score]

    def _examine(self, design: Design) -> tuple[Sized | None, list[Miss], Lessons]:
        """It changes nothing, so that several designs can be examined at once."""
        cutoff = self.cutoff(design.gpu, design.doubt)
        ladder = self._ladder(design)
        rungs = [rung for rung in ladder if rung.score <= cutoff]
        with self._trials.apart() as lessons:
            sized = self._size(design, rungs, is_bounded=cutoff < math.inf or bool(self.misses))
            misses = [] if sized else [(self._outcome(design, rungs[-1]), design, rungs[-1])]
            sized = sized and self._confirmed(sized, ladder)
            sized = sized and self._held_to_its_doubt(self._without_needless_offload(sized), ladder)
        return sized, misses, lessons

    def _record(self, sized: Sized | None, misses: list[Miss], lessons: Lessons) -> None:
        self._trials.lessons.add(lessons)
        self.misses += misses
        kinds: dict[tuple[int, bool], Sized] = {}
        for each in sorted([*self.found, *filter(None, [sized])], key=lambda each: each.order):
            kinds.setdefault(each.design.choice_key, each)
        self.found = list(kinds.values())

    @property
    def _is_over(self) -> bool:
        return self._trials.lessons.simulated_requests > _MOST_REQUESTS or is_interrupted()

    def _bar(self) -> tuple[object, ...]:
        """All that the examination of one design takes from those before it."""
        is_listing = self._trials.lessons.simulated_requests < _LISTING_REQUESTS
        return self.found, is_listing, bool(self.misses), self._is_over

    def _in_order(self, designs: Sequence[Design]) -> list[tuple[Design, float]]:
        """With their best scores. Sure layouts go first. Others take turns by family, since a whole one may fail."""
        hopes = [(design, ladder[0].score) for design in designs if (ladder := self._ladder(design))]
        hopes.sort(key=lambda pair: (pair[0].doubt, pair[1], -pair[0].ceiling.most_per_s / pair[0].choice.gpus))
        least_doubt = hopes[0][0].doubt if hopes and not self.found else 1
        turns: defaultdict[object, Iterator[int]] = defaultdict(lambda: count(1))
        doubtful = sorted(
            (pair for pair in hopes if pair[0].doubt > least_doubt), key=lambda pair: pair[1] * pair[0].doubt
        )
        sure = [pair for pair in hopes if pair[0].doubt <= least_doubt]
        return sure + sorted(doubtful, key=lambda pair: next(turns[pair[0].family]))

    def search(self, designs: Sequence[Design], describe: Callable[[Sized], str]) -> None:
        """Branch and bound. Other cores examine the next designs, and their work stands while the bar does."""
        pending = self._in_order(designs)
        shared = [part for each in designs for part in (each.choice, each.prefill, each.ceiling) if part]
        spent_before = self._trials.lessons.simulated_requests
        done = 0
        with reporting("Simulating designs", lambda: describe(self.found[0]) if self.found else "") as report:
            while pending := [pair for pair in pending if pair[1] <= self.cutoff(pair[0].gpu, pair[0].doubt)]:
                if self._is_over:
                    self.unexamined += len(pending)
                    return
                bar = self._bar()
                with closing(in_parallel(self._examine, [design for design, _ in pending], shared)) as answers:
                    for answer in answers:
                        self._record(*answer)
                        del pending[0]
                        done += 1
                        spent = max(self._trials.lessons.simulated_requests - spent_before, 1)
                        affordable = math.ceil(done * (_MOST_REQUESTS - spent_before) / spent)
                        report(done, min(done + len(pending), affordable))
                        if self._bar() != bar:
                            break
