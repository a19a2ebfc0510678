"""Routers: which worker gets a request. The cache-aware ones follow their namesakes' defaults."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from opcost.serving.simulate.blocks import RecentBlocks
from opcost.serving.simulate.request import Request
from opcost.serving.simulate.scheduler import Scheduler
from opcost.serving.simulate.worker import Worker, least_loaded

# A worker, and one of its DP attention ranks unless the worker chooses.
Target = tuple[Worker, int | None]


class RouterSettings(NamedTuple):
    seed: int = 0
    # In place of the router's own least match.
    threshold: float | None = None


class Router(ABC):
    KEEPS_SESSIONS = False

    def __init__(self, workers: Sequence[Worker], settings: RouterSettings) -> None:
        self._workers = list(workers)
        self._random = random.Random(settings.seed)
        self._threshold = settings.threshold

    @abstractmethod
    def route(self, request: Request) -> Target: ...

    def see_end(self, request: Request) -> None:  # noqa: B027  most need not know
        """A request that it routed has left its worker."""


class LeastLoaded(Router):
    def route(self, request: Request) -> Target:
        workers = self._workers
        return least_loaded(workers, request) if len(workers) > 1 else workers[0], None


class RoundRobin(Router):
    def __init__(self, workers: Sequence[Worker], settings: RouterSettings) -> None:
        super().__init__(workers, settings)
        self._in_turn = cycle(workers)

    def route(self, request: Request) -> Target:
        return next(self._in_turn), None


class Random(Router):
    def route(self, request: Request) -> Target:
        return self._random.choice(self._workers), None


class _CacheAware(Router):
    """Each DP attention rank has a cache of its own, and so is a target. Lists are by target."""

    KEEPS_SESSIONS = True

    def __init__(self, workers: Sequence[Worker], settings: RouterSettings) -> None:
        super().__init__(workers, settings)
        self._targets = [(worker, rank) for worker in workers for rank in range(len(worker.ranks))]
        self._requests = [0] * len(self._targets)
        self._prompt_tokens = [0] * len(self._targets)
        self._routed: dict[int, int] = {}

    @abstractmethod
    def _choose(self, request: Request) -> int: ...

    def route(self, request: Request) -> Target:
        target = self._routed[request.index] = self._choose(request)
        self._requests[target] += 1
        self._prompt_tokens[target] += request.prompt_len
        return self._targets[target]

    def see_end(self, request: Request) -> None:
        target = self._routed.pop(request.index)
        self._requests[target] -= 1
        self._prompt_tokens[target] -= request.prompt_len


class PrefixTree(_CacheAware):
    """SGLang's and vLLM's routers remember the prompts that they sent, and see neither answers nor evictions."""

    LEAST_MATCH = 0.3
    # The loads are out of balance when they differ by both of these.
    MOST_GAP = 64
    MOST_RATIO = 1.5
    # The limit is on characters, at about four a token.
    MOST_TOKENS = 2**26 // 4

    def __init__(self, workers: Sequence[Worker], settings: RouterSettings) -> None:
        super().__init__(workers, settings)
        self._trees = [RecentBlocks() for _ in self._targets]

    def _choose(self, request: Request) -> int:
        trees = self._trees
        spans = request.spans(request.prompt_len, 1)
        matches = [tree.match(spans) for tree in trees]
        target = matches.index(max(matches))
        most, least = max(self._requests), min(self._requests)
        is_unbalanced = most - least > self.MOST_GAP and most > self.MOST_RATIO * least
        if is_unbalanced or matches[target] <= (self._threshold or self.LEAST_MATCH) * request.prompt_len:
            idlest = (each for each, requests in enumerate(self._requests) if requests == least)
            target = min(idlest, key=lambda each: trees[each].tokens)
        trees[target].store(spans)
        trees[target].trim(self.MOST_TOKENS)
        return target


class _WeighsPrompts(_CacheAware):
    """A prompt's uncached tokens count against its target until the first token comes back."""

    def _pending_now(self) -> list[float]:
        return [sum(each.pending_tokens for each in worker.ranks[rank]) for worker, rank in self._targets]


class LlmD(_WeighsPrompts):
    """It keeps to the workers that hold most of a prompt, unless they are far behind. Its index only guesses."""

    LEAST_MATCH = 0.8
    # 18 seconds of prompts, at the pace that its guide assumes.
    MOST_LAG_TOKENS = 18 * 15_928
    BLOCK_TOKENS = 64
    INDEXED_TOKENS = 31_250 * BLOCK_TOKENS
    MATCHED_TOKENS = 131_072

    def __init__(self, workers: Sequence[Worker], settings: RouterSettings) -> None:
        super().__init__(workers, settings)
        self._indexes = [RecentBlocks() for _ in self._targets]
        # Equals take new texts in turn. Its measured runs are spread more evenly than chance would have it.
        self._chosen_at = [0] * len(self._targets)

    def _choose(self, request: Request) -> int:
        spans = request.spans(min(request.prompt_len, self.MATCHED_TOKENS), self.BLOCK_TOKENS)
        matches = [index.match(spans) for index in self._indexes]
        pending = self._pending_now()
        is_holder = [bool(spans) and match >= (self._threshold or self.LEAST_MATCH) * spans[-1][2] for match in matches]
        holders = [target for target, holds in enumerate(is_holder) if holds]
        if not holders or min(pending[target] for target in holders) - min(pending) > self.MOST_LAG_TOKENS:
            holders = list(range(len(matches)))
        new_tokens = [request.prompt_len - match for match in matches]
        target = min(holders, key=lambda each: (pending[each] + new_tokens[each], self._chosen_at[each]))
        request.pending_tokens = new_tokens[target]
        self._chosen_at[target] = self._chosen_at[target] if is_holder[target] else max(self._chosen_at) + 1
        self._indexes[target].store(spans)
        self._indexes[target].trim(self.INDEXED_TOKENS)
        return target


class Dynamo(_WeighsPrompts):
    """Workers report what they hold. The cost is the prompt tokens to compute, and those that would be in flight."""

    HOST_CREDIT = 0.75

    def _choose(self, request: Request) -> int:
        for worker in self._workers:
            worker.evict_until(request.arrival_ms)
        savings = [self._savings(request, worker.ranks[rank]) for worker, rank in self._targets]
        parts = zip(self._pending_now(), self._prompt_tokens, savings, strict=True)
        costs = [pending + in_flight - sum(saved) for pending, in_flight, saved in parts]
        lowest = min(costs)
        target = self._random.choice([target for target, cost in enumerate(costs) if cost == lowest])
        request.pending_tokens = request.prompt_len - savings[target][0]
        return target

    def _savings(self, request: Request, schedulers: Sequence[Scheduler]) -> tuple[float, float]:
        """The credit for cached tokens; and the tokens in flight that would be shared, and so count only once."""
        on_gpu, held_bytes = max(each.cache.look_up(request) for each in schedulers)
        on_host = max((each.host_hit(request) for each in schedulers if each.host.tokens), default=0)
        shared_bytes = held_bytes + sum(each.cache.saved_bytes for each in schedulers)
        token_bytes = max(schedulers[0].limits.cache.token_bytes, 1)
        return on_gpu + self.HOST_CREDIT * max(on_host - on_gpu, 0), shared_bytes / token_bytes


ROUTERS: dict[str, type[Router]] = {
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "random": Random,
    "prefix-tree": PrefixTree,
    "llm-d": LlmD,
    "dynamo": Dynamo,
}
