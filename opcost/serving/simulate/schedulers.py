"""Each engine's scheduler: whom it admits, whether prompts and decodes share a step, and who leaves a full cache."""

from __future__ import annotations

from opcost.serving.simulate.log import Log
from opcost.serving.simulate.request import Request, StepLimits
from opcost.serving.simulate.scheduler import Scheduler


class RecomputingScheduler(Scheduler):
    """vLLM: decodes first, then prompts.

    A prompt enters if all of it fits, but takes its blocks chunk by chunk. When they run out, the newest gives way.
    One with blocks on the host steps aside while they load, and the queue goes on.
    """

    CUTS_AT_BLOCKS = False

    def schedule(self, seen_until_ms: float) -> None:
        batch = self.batch
        cache = self.cache
        preempted = False
        if self.loading:
            self._end_loads(seen_until_ms)
        while not cache.fits(batch.clock):
            self._preempt_newest()
            preempted = True
        if not (self.waiting or self._prefilling):
            self.decodes = len(batch.requests)
            return
        budget = self.limits.token_budget - len(batch.requests) * self.limits.step_width
        if self._prefilling:
            half_done = self._prefilling[0]
            if cache.extend(half_done, min(half_done.known_tokens, half_done.computed + budget)):
                budget -= self._add_chunk(half_done, budget)
            else:
                self._preempt_newest()
                preempted = True
        while self.waiting and budget > 0 and not preempted and (request := self._next_in_queue(seen_until_ms)):
            hit_tokens, held_bytes = cache.look_up(request)
            if not cache.fits(batch.clock, cache.shape.sequence_bytes(request.known_tokens) - held_bytes):
                self.full = True
                break
            if self.limits.host and self._start_load(request, hit_tokens, seen_until_ms):
                continue
            if budget := self._usable_budget(request, hit_tokens, budget):
                budget -= self._admit(hit_tokens, budget, seen_until_ms)
        self.decodes = len(batch.requests)

    def _start_load(self, request: Request, hit_tokens: int, now_ms: float) -> bool:
        """Loads take turns on the link."""
        tier = self.limits.host
        stored_tokens = self.host_hit(request)
        if not tier or stored_tokens <= hit_tokens:
            return False
        self.cache.take(self.waiting.popleft(), stored_tokens, stored_tokens)
        request.loaded_tokens = stored_tokens - hit_tokens
        start_ms = max(now_ms, self.loading[-1][0]) if self.loading else now_ms
        self.loading.append((start_ms + request.loaded_tokens * tier.load_ms_per_token, request, stored_tokens))
        return True

    def _end_loads(self, seen_until_ms: float) -> None:
        """They return to the front of the queue, and find their blocks in the cache."""
        loaded = []
        while self.loading and self.loading[0][0] <= seen_until_ms:
            _, request, tokens = self.loading.popleft()
            self.cache.catch_up()
            self.cache.end_prefill(request)
            self.cache.release(request, tokens, returns=True)
            loaded.append(request)
            self.full = False
        self.waiting.extendleft(reversed(loaded))

    def _preempt_newest(self) -> None:
        newest = self._prefilling[0] if self._prefilling else next(reversed(self.batch.requests.values()))
        self._preempt(newest)
        self.waiting.appendleft(newest)

    def _first_held_tokens(self, request: Request, reached_tokens: int) -> int:
        return request.known_tokens if request.transferred else min(request.known_tokens, reached_tokens)


class RetractingScheduler(Scheduler):
    """SGLang: prompts first, while decodes wait. It admits by a guess at the output to come, and retracts if wrong."""

    # The guess is a share of the output that requests may still produce. It falls while all goes well.
    FIRST_SHARE = 0.7
    LAST_SHARE = 0.098
    FALLING_STEPS = 600
    COUNTED_OUTPUT_TOKENS = 4096
    STEPS_AFTER_RETRACTION = 20

    def __init__(self, limits: StepLimits, log: Log) -> None:
        super().__init__(limits, log)
        self._share = self.FIRST_SHARE * limits.caution
        self._has_long_outputs = False

    def schedule(self, seen_until_ms: float) -> None:
        if not self.batch.requests and not self._prefilling:
            self._share = self.FIRST_SHARE * self.limits.caution
            self._has_long_outputs = False
        if self._prefilling or self.waiting:
            self._schedule_prompts(seen_until_ms)
        if not self.chunks and not self.cache.fits(self.batch.clock):
            self._retract()
        self.decodes = 0 if self.chunks else len(self.batch.requests)

    def complete(self, steps: int, start_ms: float, end_ms: float) -> list[Request]:
        if self.decodes:
            fall = (self.FIRST_SHARE - self.LAST_SHARE) * self.limits.caution * steps / self.FALLING_STEPS
            self._share = max(self._share - fall, self.LAST_SHARE * self.limits.caution)
        return super().complete(steps, start_ms, end_ms)

    def with_load_ms(self, step_ms: float) -> float:
        """Each layer waits only for its own blocks."""
        return max(step_ms, self.load_ms)

    def _schedule_prompts(self, seen_until_ms: float) -> None:
        cache = self.cache
        shape = cache.shape
        budget = self.limits.token_budget
        promised_tokens = self._share * self._counted_output()
        if self._prefilling:
            promised_tokens += self._allowed_output(self._prefilling[0])
            budget -= self._add_chunk(self._prefilling[0], budget)
        while budget > 0 and (request := self._next_in_queue(seen_until_ms)):
            hit_tokens, held_bytes = self._look_up_tiers(request)
            output_tokens = self._allowed_output(request)
            needed_bytes = shape.sequence_bytes(request.known_tokens + output_tokens + shape.block_tokens) - held_bytes
            room_bytes = cache.free_bytes(self.batch.clock) - promised_tokens * shape.token_bytes
            if needed_bytes >= room_bytes and (self.batch.requests or self._prefilling):
                self.full = True
                break
            if budget := self._usable_budget(request, hit_tokens, budget):
                promised_tokens += output_tokens
                self._add_load(request)
                self._has_long_outputs |= request.output_len > self.COUNTED_OUTPUT_TOKENS
                budget -= self._admit(hit_tokens, budget, seen_until_ms)

    def _allowed_output(self, request: Request) -> int:
        return min(request.output_len - request.generated, self.COUNTED_OUTPUT_TOKENS)

    def _counted_output(self) -> int:
        batch = self.batch
        if not self._has_long_outputs:
            return batch.tokens_to_come()
        to_come = (request.output_len - batch.generated(request) for request in batch.requests.values())
        return sum(min(tokens, self.COUNTED_OUTPUT_TOKENS) for tokens in to_come)

    def _retract(self) -> None:
        """Those with the least output go to the back of the queue, and the guess starts again from the survivors."""
        batch = self.batch
        victims = sorted(
            batch.requests.values(), key=lambda request: (request.prompt_len - request.offset, request.prompt_len)
        )
        while not self.cache.fits(batch.clock):
            self._preempt(victims[-1])
            self.waiting.append(victims.pop())
        output_tokens = sum(request.output_len for request in victims)
        decoded = output_tokens - batch.tokens_to_come() + self.STEPS_AFTER_RETRACTION * len(victims)
        self._share = min(1.0, decoded / output_tokens)


class ReservingScheduler(Scheduler):
    """TensorRT-LLM: decodes first, then prompts. A request enters only with the blocks to finish."""

    def __init__(self, limits: StepLimits, log: Log) -> None:
        super().__init__(limits, log)
        self._reserved_bytes = 0

    def schedule(self, seen_until_ms: float) -> None:
        cache = self.cache
        budget = self.limits.token_budget - len(self.batch.requests) * self.limits.step_width
        if self._prefilling:
            half_done = self._prefilling[0]
            budget = self._usable_budget(half_done, half_done.computed, budget) or budget
            budget -= self._add_chunk(half_done, budget)
        while budget > 0 and (request := self._next_in_queue(seen_until_ms)):
            hit_tokens, held_bytes = self._look_up_tiers(request)
            final_bytes = self._final_bytes(request)
            if self._reserved_bytes - cache.saved_bytes + final_bytes - held_bytes > cache.shape.pool_bytes:
                self.full = True
                break
            if budget := self._usable_budget(request, hit_tokens, budget):
                self._reserved_bytes += final_bytes
                self._add_load(request)
                budget -= self._admit(hit_tokens, budget, seen_until_ms)
        self.decodes = len(self.batch.requests)

    def _final_bytes(self, request: Request) -> int:
        return self.cache.shape.sequence_bytes(request.prompt_len + request.output_len)

    def _release(self, request: Request, computed: int, *, returns: bool) -> None:
        self._reserved_bytes -= self._final_bytes(request)
        super()._release(request, computed, returns=returns)


SCHEDULERS: dict[str, type[Scheduler]] = {
    "recompute": RecomputingScheduler,
    "retract": RetractingScheduler,
    "reserve": ReservingScheduler,
}
