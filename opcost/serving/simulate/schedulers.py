"""Each engine's scheduler.

All three keep one invariant: a request has computed tokens and known tokens, and a step lets the first catch up
within a budget. Chunks, prefix hits and recomputation follow from it. They differ in whom they admit, whether
prompts and decodes share a step, and who leaves when the cache runs out.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque

from opcost.serving.simulate.batch import DecodeBatch
from opcost.serving.simulate.cache import Cache
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.request import Request, StepLimits
from opcost.serving.step.table import Chunk


class Scheduler(ABC):
    """`schedule` fills `chunks` and `decodes` for the next step, and `complete` applies them."""

    CUTS_AT_BLOCKS = True

    def __init__(self, limits: StepLimits, log: Log) -> None:
        self.limits = limits
        self.batch = DecodeBatch(limits.cache.block_tokens, limits.cache.window, limits.accepted_length)
        self.cache = Cache(limits.cache, self.batch, keeps_prefixes=limits.prefix_cache)
        self.waiting: deque[Request] = deque()
        self.load = 0  # requests here, waiting or not
        self.chunks: list[Chunk] = []
        self.decodes = 0
        # The first in the queue lacks cache or a slot, so nothing is admitted until a request leaves.
        self.full = False
        self._log = log
        # Those with a chunk in this step. Between steps, at most one half-done prompt.
        self._prefilling: list[Request] = []
        # Those that joined the batch since it last decoded, so that their last token came at another time.
        self._newcomers: list[Request] = []
        self._last_decode_ms = 0.0

    @abstractmethod
    def schedule(self, seen_until_ms: float) -> None:
        """Plan one step. Requests that arrived after `seen_until_ms` are not yet known to the scheduler."""

    def repeatable_steps(self) -> int:
        """How often the planned step can run before the schedule might change, if nothing arrives."""
        if self.chunks or self._newcomers or (self.waiting and not self.full):
            return 1
        batch = self.batch
        steps = batch.steps_to_next_event()
        if self.cache.fits(batch.clock_after(steps - 1)):
            return steps
        return bisect_left(range(steps), True, key=lambda step: not self.cache.fits(batch.clock_after(step)))

    def complete(self, steps: int, start_ms: float, end_ms: float) -> list[Request]:
        """Apply the planned step `steps` times. Return the requests that ended."""
        if self.chunks:
            self.cache.catch_up()
        ended = self._complete_decodes(steps, start_ms, end_ms) if self.decodes else []
        if self.chunks:
            self._complete_chunks(end_ms, ended)
        if ended:
            self.load -= len(ended)
            self.full = False
            for request in ended:
                self._release(request, request.prompt_len + request.output_len - 1, returns=False)
        self.cache.owes_eviction = True
        return ended

    def _complete_decodes(self, steps: int, start_ms: float, end_ms: float) -> list[Request]:
        regulars = self.decodes
        if self._newcomers:
            regulars -= len(self._newcomers)
            for request in self._newcomers:
                if request.generated:
                    self._log.add_gaps(end_ms - request.last_token_ms, 1)
                else:
                    request.first_token_ms = end_ms
            self._newcomers = []
            self._log.add_gaps(end_ms - self._last_decode_ms, regulars)
        elif self._last_decode_ms == start_ms:
            self._log.add_gaps((end_ms - start_ms) / steps, regulars * steps)
        else:
            step_ms = (end_ms - start_ms) / steps
            self._log.add_gaps(start_ms - self._last_decode_ms + step_ms, regulars)
            self._log.add_gaps(step_ms, regulars * (steps - 1))
        self._last_decode_ms = end_ms
        self.decodes = 0
        if self.cache.idle_tokens and steps >= self.batch.steps_to_next_event():
            self.cache.evict(self.batch.clock_after(steps - 1))
        return self.batch.advance(steps)

    def _complete_chunks(self, end_ms: float, ended: list[Request]) -> None:
        """A prompt's last chunk yields a token."""
        half_done = []
        for request, (new, _) in zip(self._prefilling, self.chunks, strict=True):
            request.computed += new
            if request.computed < request.prompt_len + request.generated:
                half_done.append(request)
                continue
            self.cache.end_prefill(request)
            if request.generated:
                self._log.add_gaps(end_ms - request.last_token_ms, 1)
            else:
                request.first_token_ms = end_ms
            request.generated += 1
            request.last_token_ms = end_ms
            if request.generated == request.output_len:
                ended.append(request)
                continue
            if not self.batch.requests:
                self._last_decode_ms = end_ms
            self.batch.add(request)
            if self._last_decode_ms != end_ms:
                self._newcomers.append(request)
        self._prefilling = half_done
        self.chunks = []

    def _next_in_queue(self, seen_until_ms: float) -> Request | None:
        if self.full or not self.waiting or self.waiting[0].arrival_ms > seen_until_ms:
            return None
        if len(self.batch.requests) + len(self._prefilling) >= self.limits.max_seqs:
            self.full = True
            return None
        return self.waiting[0]

    def _usable_budget(self, request: Request, computed: int, budget: int) -> int:
        """What a prompt may use of the step's `budget`. At 0, it waits for a step with more room."""
        new = request.known_tokens - computed
        if new <= budget or request.transferred:
            return budget
        if self.limits.chunked_prefill:
            return budget - budget % self.limits.cache.block_tokens if self.CUTS_AT_BLOCKS else budget
        # Only its own output, to be recomputed, makes a whole prompt longer than an empty step.
        return new if budget == self.limits.token_budget else 0

    def _admit(self, hit_tokens: int, budget: int, seen_until_ms: float) -> int:
        """Start the first in the queue. Return the tokens that it takes from this step's budget."""
        request = self.waiting.popleft()
        self.cache.take(request, self._first_held_tokens(request, hit_tokens + budget))
        is_new = not request.last_token_ms and not request.computed
        if is_new:
            self._log.queued_ms[request.index] += seen_until_ms - request.arrival_ms
        if request.transferred:
            request.transferred = False
            self.cache.end_prefill(request)
            self.batch.add(request)
            self._newcomers.append(request)
            return self.limits.step_width
        if is_new:
            self._log.cached_tokens[request.index] += hit_tokens
        request.computed = hit_tokens
        self._prefilling.append(request)
        return self._add_chunk(request, budget)

    def _first_held_tokens(self, request: Request, reached_tokens: int) -> int:
        """The tokens that get blocks on admission, where the first chunk can reach `reached_tokens`."""
        return request.known_tokens

    def _add_chunk(self, request: Request, budget: int) -> int:
        new = min(request.prompt_len + request.generated - request.computed, budget)
        self.chunks.append((new, request.computed))
        return new

    def _preempt(self, request: Request) -> None:
        """It keeps its output, and later recomputes whatever the cache has lost by then."""
        self.cache.catch_up()
        self._log.preemptions += 1
        self.full = False
        if request.index not in self.batch.requests:
            self._prefilling.remove(request)
            self.cache.end_prefill(request)
            self._release(request, request.computed, returns=True)
            return
        self.batch.remove(request)
        if request in self._newcomers:
            self._newcomers.remove(request)
        else:
            request.last_token_ms = self._last_decode_ms
        self._release(request, request.known_tokens - 1, returns=True)

    def _release(self, request: Request, computed: int, *, returns: bool) -> None:
        self.cache.release(request, computed, returns=returns)


class RecomputingScheduler(Scheduler):
    """vLLM: decodes first, then prompts.

    A prompt enters if all of it fits, but takes its blocks chunk by chunk. When they run out, the newest gives way.
    """

    CUTS_AT_BLOCKS = False

    def schedule(self, seen_until_ms: float) -> None:
        batch = self.batch
        cache = self.cache
        preempted = False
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
            if budget := self._usable_budget(request, hit_tokens, budget):
                budget -= self._admit(hit_tokens, budget, seen_until_ms)
        self.decodes = len(batch.requests)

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

    def _schedule_prompts(self, seen_until_ms: float) -> None:
        cache = self.cache
        shape = cache.shape
        budget = self.limits.token_budget
        promised_tokens = self._share * self._counted_output()
        if self._prefilling:
            promised_tokens += self._allowed_output(self._prefilling[0])
            budget -= self._add_chunk(self._prefilling[0], budget)
        while budget > 0 and (request := self._next_in_queue(seen_until_ms)):
            hit_tokens, held_bytes = cache.look_up(request)
            output_tokens = self._allowed_output(request)
            needed_bytes = shape.sequence_bytes(request.known_tokens + output_tokens + shape.block_tokens) - held_bytes
            room_bytes = cache.free_bytes(self.batch.clock) - promised_tokens * shape.token_bytes
            if needed_bytes >= room_bytes and (self.batch.requests or self._prefilling):
                self.full = True
                break
            if budget := self._usable_budget(request, hit_tokens, budget):
                promised_tokens += output_tokens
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
        victims = sorted(batch.requests.values(), key=lambda request: (-batch.generated(request), request.prompt_len))
        while not self.cache.fits(batch.clock):
            self._preempt(victims[-1])
            self.waiting.append(victims.pop())
        decoded = sum(batch.generated(request) + self.STEPS_AFTER_RETRACTION for request in victims)
        self._share = min(1.0, decoded / sum(request.output_len for request in victims))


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
            hit_tokens, held_bytes = cache.look_up(request)
            final_bytes = self._final_bytes(request)
            if self._reserved_bytes - cache.saved_bytes + final_bytes - held_bytes > cache.shape.pool_bytes:
                self.full = True
                break
            if budget := self._usable_budget(request, hit_tokens, budget):
                self._reserved_bytes += final_bytes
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
