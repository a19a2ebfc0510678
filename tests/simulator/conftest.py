"""Toy engines whose step times can be worked out on paper, and a plain simulator to check the fast one against."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pytest

from opcost.serving.simulate.cluster import ClusterSpec
from opcost.serving.simulate.request import CacheShape, StepLimits
from opcost.serving.simulate.schedulers import SCHEDULERS
from opcost.serving.simulate.step_prices import StepPrices
from opcost.serving.simulate.worker import WorkerSpec
from opcost.serving.workloads.traffic import Traffic


@dataclass
class ToyTable:
    """10 ms a step and 1 ms a prompt token. `reading` adds a cost for each token that attention reads."""

    reading: float = 0.0
    window: int = 0

    def step_ms(self, chunks, decoding, context_len, width=1):
        prompts_ms = sum(new + self.reading * cached for new, cached in chunks)
        return 10 + prompts_ms + self.reading * decoding * context_len + self.window_ms(decoding, context_len)

    def window_ms(self, decoding, length):
        return 0.7 * self.reading * decoding * length if self.window else 0.0

    def pooling_saves_ms(self, own_tokens, mean_tokens):
        return 0.01 * max(own_tokens - mean_tokens, 0)


def toy_cluster(policy, *, pool=10_000, block=4, window=0, state=0, drafts=0, reading=0.0, overlap=False, **limits):
    """A token takes one byte of the pool, and one more within the window."""
    cache = CacheShape(
        pool_bytes=pool,
        block_tokens=block,
        token_bytes=1,
        window=window,
        window_token_bytes=1 if window else 0,
        state_bytes=state,
        lookahead=drafts,
    )
    usual = {"token_budget": 1000, "max_seqs": 100, "chunked_prefill": policy != "reserve"}
    limits = StepLimits(cache=cache, step_width=1 + drafts, **usual | limits)
    prices = StepPrices(ToyTable(reading, window))
    return ClusterSpec(
        worker=WorkerSpec(scheduler=SCHEDULERS[policy], limits=limits, prices=prices, overlaps_host=overlap)
    )


def toy_traffic(*requests, clients=None):
    """Each request is (arrival_ms, input_len, output_len) and perhaps a prefix."""
    arrival_ms, input_len, output_len = (np.array([request[i] for request in requests]) for i in range(3))
    prefixes = [request[3] if len(request) > 3 else () for request in requests]
    return Traffic(
        arrival_ms=arrival_ms.astype(float),
        input_len=input_len,
        output_len=output_len,
        prefixes=prefixes,
        clients=clients,
    )


@dataclass(eq=False)
class PlainRequest:
    index: int
    arrival_ms: float
    prompt: int
    output: int
    shared_blocks: list
    generated: int = 0
    computed: int = 0
    # Of a prompt in progress, the tokens that have blocks.
    placed: int = 0
    decoding: bool = False
    started: bool = False
    emitted_ms: list = field(default_factory=list)

    @property
    def known(self):
        return self.prompt + self.generated

    @property
    def held(self):
        return self.known if self.decoding else self.placed

    def block(self, position):
        return self.shared_blocks[position] if position < len(self.shared_blocks) else ("own", self.index, position)


class PlainEngine:
    """One step at a time, every request visited in every step, and every cached block in a list."""

    def __init__(self, policy, spec, traffic):
        self.policy, self.spec, self.limits, self.shape = policy, spec, spec.limits, spec.limits.cache
        self.requests = []
        for index, prefix in enumerate(traffic.prefixes):
            blocks = [(key, i) for key, tokens in prefix for i in range(tokens // self.shape.block_tokens)]
            lengths = int(traffic.input_len[index]), int(traffic.output_len[index])
            self.requests.append(PlainRequest(index, traffic.arrival_ms[index], *lengths, blocks))
        self.waiting, self.running, self.idle = [], [], []
        self.ticks = self.preemptions = self.hit_tokens = 0
        self.full = False
        self.share = 0.7

    def bytes_of(self, requests, tokens_of):
        shared = [block for request in requests for block in request.shared_blocks] if self.limits.prefix_cache else []
        held_twice = (len(shared) - len(set(shared))) * self.shape.block_tokens
        return sum(self.shape.sequence_bytes(tokens_of(request)) for request in requests) - held_twice

    def free(self):
        return self.shape.pool_bytes - self.bytes_of(self.running, lambda request: request.held)

    def evict(self):
        block_bytes = self.shape.block_tokens * (1 + self.shape.window_token_bytes)
        while self.idle and len(self.idle) * block_bytes > self.free():
            self.idle.pop(0)

    def release(self, request, computed):
        self.running.remove(request)
        self.full = False
        if not self.limits.prefix_cache:
            return
        in_use = {block for other in self.running for block in other.shared_blocks}
        for position in reversed(range(computed // self.shape.block_tokens)):
            if request.block(position) not in in_use:
                self.idle.append(request.block(position))

    def preempt(self, request):
        self.preemptions += 1
        self.release(request, request.known - 1 if request.decoding else request.computed)
        request.decoding = False

    def hit(self, request):
        cached = {*self.idle, *(block for other in self.running for block in other.shared_blocks)}
        blocks = 0
        while self.limits.prefix_cache and request.block(blocks) in cached:
            blocks += 1
        return min(blocks, (request.known - 1) // self.shape.block_tokens) * self.shape.block_tokens

    def has_room(self, request, promised):
        both = [*self.running, request]
        if self.policy == "recompute":
            return self.bytes_of(both, lambda each: each.known) <= self.shape.pool_bytes
        if self.policy == "reserve":
            return self.bytes_of(both, lambda each: each.prompt + each.output) <= self.shape.pool_bytes
        final = request.prompt + request.output + self.shape.block_tokens
        needed = self.bytes_of(both, lambda each: final if each is request else each.known)
        return needed < self.shape.pool_bytes - promised or not self.running

    def usable(self, new, budget):
        if new <= budget:
            return budget
        if not self.limits.chunked_prefill:
            return new if budget == self.limits.token_budget else 0
        return budget if self.policy == "recompute" else budget - budget % self.shape.block_tokens

    def add_chunk(self, chunks, request, budget):
        """Return the budget that is left."""
        chunks[request] = min(request.known - request.computed, budget)
        request.placed = request.computed + chunks[request] if self.policy == "recompute" else request.known
        return budget - chunks[request]

    def admit(self, chunks, budget, seen_until_ms):
        promised = sum((each.output - each.generated) * (self.share if each.decoding else 1) for each in self.running)
        while self.waiting and budget > 0 and not self.full:
            request = self.waiting[0]
            if request.arrival_ms > seen_until_ms:
                return
            if len(self.running) >= self.limits.max_seqs or not self.has_room(request, promised):
                self.full = True
                return
            hit = self.hit(request)
            budget = self.usable(request.known - hit, budget)
            if not budget:
                return
            self.running.append(self.waiting.pop(0))
            self.hit_tokens += 0 if request.started else hit
            self.idle = [b for b in self.idle if b not in request.shared_blocks and b[:2] != ("own", request.index)]
            request.computed, request.started = hit, True
            budget = self.add_chunk(chunks, request, budget)
            self.evict()
            promised += request.output - request.generated

    def schedule(self, seen_until_ms):
        """Return the prompt chunks by request, and the requests that decode."""
        self.evict()
        if not self.running:
            self.share = 0.7
        budget = self.limits.token_budget
        if self.policy != "retract":
            budget -= self.limits.step_width * sum(request.decoding for request in self.running)
        chunks = {}
        for half_done in [each for each in self.running if not each.decoding]:
            if self.policy == "reserve":
                budget = self.usable(half_done.known - half_done.computed, budget) or budget
            budget = self.add_chunk(chunks, half_done, budget)
        while self.policy == "recompute" and self.free() < 0:
            self.waiting.insert(0, self.running[-1])
            chunks.pop(self.running[-1], None)
            self.preempt(self.running[-1])
            budget = 0
        self.evict()
        self.admit(chunks, budget, seen_until_ms)
        if self.policy == "retract" and chunks:
            return chunks, []
        if self.policy == "retract" and self.free() < 0:
            while self.free() < 0:
                victim = min(reversed(self.running), key=lambda each: (each.generated, -each.prompt))
                self.preempt(victim)
                self.waiting.append(victim)
            self.share = min(
                1, sum(each.generated + 20 for each in self.running) / sum(each.output for each in self.running)
            )
        return chunks, [request for request in self.running if request.decoding]

    def step_ms(self, chunks, decoders):
        table = self.spec.prices.table
        lengths = [request.known + self.ticks % 1000 / 1000 for request in decoders]
        windowed = [
            length if request.known < table.window else table.window
            for request, length in zip(decoders, lengths, strict=True)
        ]
        prompts_ms = table.step_ms([(new, request.computed) for request, new in chunks.items()], 0, 0)
        return prompts_ms + table.reading * sum(lengths) + table.window_ms(1, sum(windowed))

    def finish_step(self, chunks, decoders, now_ms):
        self.evict()
        if decoders:
            before = self.ticks
            self.ticks += round(1000 * self.limits.accepted_length)
            self.share = max(self.share - (0.7 - 0.098) / 600, 0.098)
            for request in decoders:
                request.generated += self.ticks // 1000 - before // 1000
                request.emitted_ms.append(now_ms)
        ended = sorted(
            (each for each in decoders if each.generated >= each.output),
            key=lambda each: (each.output - each.generated, each.index),
        )
        for request, new in chunks.items():
            request.computed += new
            if request.computed == request.known:
                request.generated, request.decoding = request.generated + 1, True
                request.emitted_ms.append(now_ms)
                ended += [request] if request.generated == request.output else []
        for request in ended:
            self.release(request, request.prompt + request.output - 1)

    def run(self):
        coming = list(self.requests)
        now_ms = seen_until_ms = 0.0
        while coming or self.waiting or self.running:
            if not self.waiting and not self.running and coming[0].arrival_ms > now_ms:
                now_ms = seen_until_ms = coming[0].arrival_ms
            while coming and coming[0].arrival_ms <= now_ms:
                self.waiting.append(coming.pop(0))
            chunks, decoders = self.schedule(seen_until_ms)
            if not chunks and not decoders:
                chunks, decoders = self.schedule(now_ms)
            assert self.free() >= 0 or (self.policy == "retract" and chunks)
            start_ms, now_ms = now_ms, now_ms + self.step_ms(chunks, decoders)
            seen_until_ms = start_ms if self.spec.overlaps_host else now_ms
            self.finish_step(chunks, decoders, now_ms)
        return self

    @property
    def gaps_ms(self):
        return [later - earlier for request in self.requests for earlier, later in pairwise(request.emitted_ms)]


@pytest.fixture(scope="session")
def toy():
    """The helpers above, which test modules cannot import from here."""
    return type("Toy", (), {"cluster": toy_cluster, "traffic": toy_traffic, "plain": PlainEngine})
