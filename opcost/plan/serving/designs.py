"""What a simulated search tries: designs, their scheduler settings, and each one's ladder of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from opcost.engines.launchers import LAUNCHERS
from opcost.engines.obstacles import obstacle
from opcost.money import mean_price
from opcost.plan.serving.ceilings import Ceiling
from opcost.plan.serving.choice import Choice
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.reuse import offloads_for, routers_for, threshold_for
from opcost.spec.limits import BUDGET_ROUNDING

_BUDGETS = (512, 1024, 2048, 8192, 16384)
# Caps to try, as shares of the sequences at which the closed form reaches a limit.
_CAP_SHARES = (1.0, 0.8)
_CAP_ROOM = 1.15
# Prompts queue long before their workers are fully used; decoding sequences only slow down.
PREFILL_USE = 0.75
_RUNG_RATIO = 0.97
_RUNGS = 200


@dataclass(frozen=True, kw_only=True)
class Design:
    """All of a configuration but its size. With `prefill`, the replicas only decode."""

    choice: Choice
    ceiling: Ceiling
    doubt: float
    token_budget: int
    max_seqs: int
    # Of one replica.
    clients: int | None = None
    prefill: Choice | None = None
    prefill_per_s: float = math.inf
    prefill_max_seqs: int | None = None
    router: str = "least-loaded"
    cache_threshold: float | None = None
    offload_gb: float = 0.0

    @property
    def gpu(self) -> str:
        return self.choice.placement.gpu.name

    @property
    def choice_key(self) -> tuple[int, bool]:
        """Designs that share it differ only in their settings, router and prefill workers."""
        return id(self.choice.placement), self.prefill is None

    @property
    def family(self) -> tuple[object, ...]:
        """Designs whose ceilings are too hopeful in the same ways."""
        layout = self.choice.placement.layout
        return self.gpu, self.prefill is None, layout.pp > 1, layout.attention_dp > 1

    def has_room_for(self, rate_per_s: float) -> bool:
        """Whether the cap lets a replica run the sequences that this rate needs at the least, and some more."""
        needed = self.ceiling.running_at(rate_per_s) / self.choice.placement.layout.attention_dp
        return self.max_seqs >= _CAP_ROOM * needed


@dataclass(frozen=True, kw_only=True)
class Rung:
    """A design's size and load, with its ranking figure, of which less is better."""

    replicas: int
    prefill_workers: int = 0
    # In a closed loop, the closed form's guess.
    rate_per_s: float
    total_gpus: int
    score: float


def other_settings(request: ServingRequest, design: Design) -> Iterator[Design]:
    """Budgets and caps beside the usual ones. A budget only matters where prompts are chunked into mixed steps."""
    placement = design.choice.placement
    rules = design.choice.deployment.rules
    if not request.base.token_budget and rules.chunked_prefill and rules.mixes_steps and not design.prefill:
        for budget in sorted(set(_BUDGETS) - {design.token_budget}):
            least = max(request.base.max_seqs or 1, LAUNCHERS[placement.runtime.engine].least_token_budget(placement))
            choice = design.choice.with_budget(budget)
            if budget >= least and not obstacle(choice.deployment):
                max_seqs = choice.startable_cap(min(design.max_seqs, budget))
                yield replace(design, token_budget=budget, max_seqs=max_seqs)
    if not request.base.max_seqs and not design.clients:
        at_limit = design.ceiling.most_running / placement.layout.attention_dp
        caps = {8 * round(share * at_limit / 8) or max(round(share * at_limit), 1) for share in _CAP_SHARES}
        yield from (replace(design, max_seqs=cap) for cap in sorted(caps, reverse=True) if cap < design.max_seqs)


def usual_ways(request: ServingRequest, demand: Demand, design: Design) -> list[Design]:
    """With each router, and the most offload. What turns out needless is taken away later."""
    ways = ways_to_reuse(request, demand, design)
    return [each for each in ways if each.offload_gb == ways[0].offload_gb]


def ways_to_reuse(request: ServingRequest, demand: Demand, design: Design) -> list[Design]:
    """A design with each router and host tier that the search may choose."""
    front = design.prefill or design.choice
    ways = product(routers_for(request, demand, front), offloads_for(request, demand, front))
    return [
        replace(
            design, router=router, cache_threshold=threshold_for(request, demand, front, router), offload_gb=offload_gb
        )
        for router, offload_gb in ways
    ]


def _counts(fewest: int, most: int) -> Iterator[int]:
    """Each count up to 100, then steps of about 2%, which no prediction resolves."""
    count = fewest
    while count < most:
        yield count
        count += max(count // 50, 1)
    if fewest <= most:
        yield most


@dataclass(frozen=True)
class Ladders:
    """A ladder lists a design's sizes at the given load, or its loads at the largest size, most ambitious first."""

    request: ServingRequest
    demand: Demand

    def rung(self, design: Design, replicas: int, prefill_workers: int, rate_per_s: float) -> Rung:
        prefill_gpus = prefill_workers * design.prefill.gpus if design.prefill else 0
        gpus = replicas * design.choice.gpus + prefill_gpus
        price = design.choice.gpu_price
        if price and design.prefill:
            price = mean_price(price, design.prefill.gpu_price, prefill_gpus / gpus)
        score = gpus * (price or 1.0)
        if not self.demand.rate_per_s:
            score = (gpus * price if price else 1.0) / rate_per_s
        return Rung(
            replicas=replicas, prefill_workers=prefill_workers, rate_per_s=rate_per_s, total_gpus=gpus, score=score
        )

    def most_gpus(self, design: Design) -> int:
        """A budget is held against the dearer kind, where the prefill workers have their own."""
        prices = [each.gpu_price or 1.0 for each in (design.choice, design.prefill) if each]
        return int(self.request.most_gpus(max(prices)))

    def largest(self, design: Design) -> tuple[int, int] | None:
        """The (replicas, prefill workers) that serve the most, if any fit in the GPUs allowed."""
        request = self.request
        most_gpus = self.most_gpus(design)
        pinned = request.pinned("replicas")
        counts = [pinned] if pinned else _counts(1, most_gpus // design.choice.gpus)
        sizes = []
        for replicas in counts:
            left = most_gpus - replicas * design.choice.gpus
            if design.prefill:
                prefillers = request.pinned("prefill_workers") or max(left // design.prefill.gpus, 1)
                if prefillers * design.prefill.gpus <= left:
                    sizes.append((replicas, prefillers))
            elif left >= 0:
                sizes.append((replicas, 0))

        def balanced_per_s(size: tuple[int, int]) -> tuple[float, int]:
            prefill_per_s = size[1] * design.prefill_per_s * PREFILL_USE if design.prefill else math.inf
            return min(size[0] * design.ceiling.most_per_s, prefill_per_s), size[0]

        return max(sizes, key=balanced_per_s, default=None)

    def _sizes(self, design: Design, rate_per_s: float, load_factor: float) -> list[Rung]:
        request = self.request
        needed_per_s = rate_per_s * load_factor
        fewest = math.ceil(needed_per_s / design.ceiling.most_per_s)
        if request.pinned("replicas") and request.pinned("replicas") < fewest:
            return []
        if not design.prefill:
            counts = (
                [request.pinned("replicas")]
                if request.pinned("replicas")
                else _counts(fewest, request.options.max_gpus // design.choice.gpus)
            )
            sizes = [(replicas, 0) for replicas in counts]
        else:
            uses = _RUNG_RATIO ** np.arange(_RUNGS)
            decoders = np.ceil(needed_per_s / (uses * design.ceiling.most_per_s)).astype(int).tolist()
            prefillers = np.ceil(needed_per_s / (uses * PREFILL_USE * design.prefill_per_s)).astype(int).tolist()
            pairs = zip(decoders, prefillers, strict=True)
            sizes = [
                (request.pinned("replicas") or decode, request.pinned("prefill_workers") or prefill)
                for decode, prefill in pairs
            ]
        rungs = [self.rung(design, *size, rate_per_s) for size in dict.fromkeys(sizes)]
        return [rung for rung in rungs if self.allows(rung)]

    def allows(self, rung: Rung) -> bool:
        """At a given load, a rung's score is its cost."""
        budget = self.request.hourly_budget if self.demand.rate_per_s else None
        return rung.total_gpus <= self.request.options.max_gpus and rung.score <= BUDGET_ROUNDING * (budget or math.inf)

    def of(self, design: Design, load_factor: float) -> list[Rung]:
        """Only rungs that the closed form allows at `load_factor` times their load."""
        if not design.ceiling.most_per_s or not design.prefill_per_s:
            return []
        if self.demand.rate_per_s:
            return self._sizes(design, self.demand.rate_per_s, load_factor)
        size = self.largest(design)
        if size is None:
            return []
        replicas, prefill_workers = size
        if design.clients:
            each_per_s = np.interp(design.clients, design.ceiling.running, design.ceiling.rate_per_s)
            return [self.rung(design, replicas, 0, replicas * float(each_per_s))]
        most_per_s = min(replicas * design.ceiling.most_per_s, max(prefill_workers, 1) * design.prefill_per_s)
        rates = most_per_s / load_factor * _RUNG_RATIO ** np.arange(_RUNGS)
        return [self.rung(design, *size, float(f"{rate:.3g}")) for rate in rates.tolist() if rate >= 1e-3]
