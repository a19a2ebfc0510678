"""Turn a search's deployments into designs. Pricing one takes time, so only those that could matter are priced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opcost.context import Context
from opcost.engines.exchange import MOST_LOW_LATENCY_TOKENS
from opcost.engines.prefill_workers import has_flags
from opcost.interruption import is_interrupted
from opcost.parallel import in_parallel
from opcost.plan.serving.ceilings import Ceiling, Ceilings
from opcost.plan.serving.choice import Choice
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.designs import Design, usual_ways
from opcost.plan.serving.doubt import is_unvouched, layout_doubt
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.space import Offer, Space
from opcost.progress import progress

# Below this cap vLLM would capture fewer graphs.
_LEAST_USUAL_CAP = 256
_PREFILL_KINDS = 2
# From a worker that decodes and the doubt of its layout and mode, the most that its smallest fleet may cost.
Budget = Callable[[Choice, float], float]


@dataclass(frozen=True)
class _Priced:
    """A prefill worker has no ceiling, only the prompts a second that it gets through."""

    ceiling: Ceiling | None = None
    kernel_doubt: float = 1.0
    prefill_per_s: float = 0.0


def _usual_cap(request: ServingRequest, choice: Choice, ceiling: Ceiling) -> int:
    """The engine's default, unless the cache holds far fewer: every slot costs graphs and start-up time."""
    if request.base.max_seqs:
        return choice.startable_cap(request.base.max_seqs)
    held = ceiling.running[-1] / choice.placement.layout.attention_dp
    roomy = max(_LEAST_USUAL_CAP, 2 ** math.ceil(math.log2(2 * held)))
    if choice.deployment.low_latency_tokens:
        roomy = min(roomy, MOST_LOW_LATENCY_TOKENS // (1 + (request.base.draft_tokens or 0)))
    return choice.startable_cap(min(choice.deployment.default_rules.max_seqs, choice.token_budget, int(roomy)))


def _prefill_cap(request: ServingRequest, prefill: Choice, decode: Choice) -> int:
    """A given cap is that of the decode workers' DP attention ranks."""
    if pinned := request.pinned("prefill_max_seqs"):
        return prefill.startable_cap(pinned)
    if request.base.max_seqs and prefill.case.attention_dp == decode.case.attention_dp:
        return prefill.startable_cap(request.base.max_seqs)
    return prefill.startable_cap(min(_LEAST_USUAL_CAP, prefill.token_budget))


class Designer:
    def __init__(self, context: Context, request: ServingRequest, demand: Demand, space: Space) -> None:
        self._context = context
        self._request = request
        self._demand = demand
        self.space = space
        self._priced: dict[Choice, _Priced] = {}
        self._decoders: dict[Choice, Choice | None] = {}

    def _price(self, choice: Choice) -> _Priced:
        ceilings = Ceilings(self._context, self._request, self._demand, choice)
        if choice.deployment.role == "prefill":
            return _Priced(prefill_per_s=ceilings.prefiller_per_s())
        ceiling = ceilings.decoder() if choice.deployment.role == "decode" else ceilings.replica()
        return _Priced(ceiling, ceilings.kernel_doubt())

    def _price_all(self, choices: Sequence[Choice]) -> None:
        """A deployment's roles go together, since they share its kernels' times."""
        groups: dict[object, list[Choice]] = {}
        for choice in choices:
            if choice not in self._priced:
                groups.setdefault((choice.placement.runtime, choice.placement.layout), []).append(choice)
        tasks = list(groups.values())
        answers = in_parallel(lambda group: list(map(self._price, group)), tasks)
        for answer, group in zip(progress(answers, len(tasks), "Pricing layouts"), tasks, strict=True):
            self._priced.update(zip(group, answer, strict=True))
            if is_interrupted():
                return answers.close()

    def _decoder(self, choice: Choice) -> Choice | None:
        if choice not in self._decoders:
            self._decoders[choice] = choice.in_role("decode")
        return self._decoders[choice]

    def _partners(self, prefillers: list[Choice], decode: Choice) -> list[Choice]:
        """The first that can be simulated beside it, and the first few that add no doubt of their own."""
        partners: list[Choice] = []
        sure_count = 0
        for prefill in prefillers:
            layout = prefill.placement.layout
            is_sure = layout == decode.placement.layout or not is_unvouched(self._request, layout, "prefill_")
            is_wanted = is_sure or not partners
            if is_wanted and prefill.can_hand_over_to(decode) and has_flags(prefill.placement, decode.placement):
                partners.append(prefill)
                sure_count += is_sure
            if sure_count == _PREFILL_KINDS:
                break
        return partners

    def _design(self, choice: Choice, prefill: Choice | None = None) -> Design:
        priced = self._priced[choice]
        assert priced.ceiling is not None
        placements = [each.placement for each in (prefill, choice) if each]
        return Design(
            choice=choice,
            ceiling=priced.ceiling,
            doubt=priced.kernel_doubt * layout_doubt(self._context, self._request, placements),
            token_budget=choice.token_budget,
            max_seqs=_usual_cap(self._request, choice, priced.ceiling),
            prefill=prefill,
            prefill_per_s=self._priced[prefill].prefill_per_s if prefill else math.inf,
            prefill_max_seqs=_prefill_cap(self._request, prefill, choice) if prefill else None,
        )

    def _spare(self, choice: Choice, budget: Budget, pools: int) -> float:
        doubt = layout_doubt(self._context, self._request, [choice.placement] * pools)
        return budget(choice, doubt) - choice.cost

    def _pairs(self, offer: Offer, budget: Budget) -> tuple[dict[Choice, float], list[Choice]]:
        """The decode workers with what is left to spend beside each, and the prefill workers that this could buy."""
        if not offer.prefillers:
            return {}, []
        cheapest = min(each.cost for each in offer.prefillers)
        spares = {each: self._spare(each, budget, 2) for each in offer.choices}
        decoders = {
            decode: spare for each, spare in spares.items() if spare >= cheapest and (decode := self._decoder(each))
        }
        longest = min(self._demand.longest_prompt, offer.choices[0].placement.architecture.max_positions)
        most = max(decoders.values(), default=0)
        affordable = [each for each in offer.prefillers if each.cost <= most and each.holds_a_request]
        return decoders, [each for each in affordable if each.flooded().cache_tokens[0] > longest] or affordable

    def designs(self, budget: Budget = lambda *_: math.inf, offers: Sequence[Offer] = ()) -> list[Design]:
        """Each at its usual settings. A decode worker is paired with the prefill workers that do most for a GPU."""
        request = self._request
        offers = offers or self.space.offers
        choices = [each for offer in offers for each in offer.choices] if "aggregated" in request.modes else []
        replicas = [each for each in choices if self._spare(each, budget, 1) >= 0]
        pairs = [self._pairs(offer, budget) for offer in offers]
        self._price_all([*replicas, *(each for pair in pairs for workers in pair for each in workers)])
        if is_interrupted():
            return []
        designs = [self._design(each) for each in replicas]
        if request.concurrencies:
            designs = [replace(each, clients=clients) for each in designs for clients in request.concurrencies]
        for decoders, prefillers in pairs:
            prefillers.sort(key=lambda each: (-self._priced[each].prefill_per_s / each.gpus, each.gpus))
            for decode, spare in decoders.items():
                affordable = [each for each in prefillers if each.cost <= spare]
                designs += [self._design(decode, each) for each in self._partners(affordable, decode)]
        routers = 1 if self._demand.needs_affinity else None
        return [way for design in designs for way in usual_ways(request, self._demand, design)[:routers]]
