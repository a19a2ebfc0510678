"""An engine written the plain way, to check the fast one against."""

import math
from dataclasses import dataclass, field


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
    # The shared blocks that it took when it was let in.
    holds: list = field(default_factory=list)
    loaded: int = 0
    loaded_ms: float = 0.0

    @property
    def known(self):
        return self.prompt + self.generated

    @property
    def held(self):
        return self.known if self.decoding else self.placed

    def block(self, position):
        return self.shared_blocks[position] if position < len(self.shared_blocks) else ("own", self.index, position)

    def blocks(self, count):
        return [self.block(position) for position in range(count)]


def blocks_of(prefix, block_tokens):
    """A block belongs to the strand that its last token is in."""
    count = prefix[-1][1] // block_tokens if prefix else 0
    return [(next(key for key, end in prefix if end >= (i + 1) * block_tokens), i) for i in range(count)]


def leading(blocks, cached):
    return next((position for position, block in enumerate(blocks) if block not in cached), len(blocks))


def touched(recent, blocks):
    """The oldest come first, and a text's tail is older than its head."""
    return [block for block in recent if block not in blocks] + blocks[::-1]


class PlainEngine:
    """One step at a time, every request visited in every step, and every cached block in a list."""

    def __init__(self, policy, spec):
        self.policy, self.spec, self.limits, self.shape = policy, spec, spec.limits, spec.limits.cache
        self.block_tokens = self.shape.block_tokens
        self.waiting, self.loading, self.running, self.idle, self.host = [], [], [], [], []
        self.ticks = self.preemptions = self.hit_tokens = self.host_tokens = self.load_ms = 0
        self.full = False
        self.share = 0.7
        self.step, self.start_ms, self.end_ms = None, 0.0, math.inf

    @property
    def requests(self):
        return self.waiting + self.loading + self.running

    def would_hold(self, request, tokens):
        return request.shared_blocks[: tokens // self.block_tokens] if self.limits.prefix_cache else []

    def held_blocks(self):
        return [block for request in self.running + self.loading for block in request.holds]

    def bytes_of(self, tokens_of, newcomer=None):
        shared = self.held_blocks() + (self.would_hold(newcomer, newcomer.known) if newcomer else [])
        tokens = [*map(tokens_of, filter(None, [*self.running, newcomer])), *(each.placed for each in self.loading)]
        return sum(map(self.shape.sequence_bytes, tokens)) - (len(shared) - len(set(shared))) * self.block_tokens

    def free(self):
        return self.shape.pool_bytes - self.bytes_of(lambda request: request.held)

    def evict(self):
        block_bytes = self.shape.block_tokens * (1 + self.shape.window_token_bytes)
        while self.idle and len(self.idle) * block_bytes > self.free():
            self.idle.pop(0)

    def take(self, request, tokens):
        request.holds = self.would_hold(request, tokens)
        self.idle = [block for block in self.idle if block not in request.blocks(tokens // self.block_tokens)]

    def make_idle(self, request, computed):
        if self.limits.prefix_cache:
            blocks = request.blocks(computed // self.block_tokens)
            self.idle = touched(self.idle, [block for block in blocks if block not in self.held_blocks()])

    def offload(self, request, computed):
        if tier := self.limits.host:
            tokens = computed if tier.keeps_answers else min(computed, request.prompt)
            self.host = touched(self.host, request.blocks(tokens // self.block_tokens))
            self.host = self.host[max(len(self.host) - tier.tokens // self.block_tokens, 0) :]

    def release(self, request, computed):
        self.running.remove(request)
        self.full = False
        self.make_idle(request, computed)
        if self.limits.host and self.limits.host.keeps_answers:
            self.offload(request, computed)

    def preempt(self, request):
        self.preemptions += 1
        self.release(request, request.known - 1 if request.decoding else request.computed)
        request.decoding = False

    def hits(self, request):
        """On the GPU, and on the host."""
        blocks = request.blocks((request.known - 1) // self.block_tokens)
        return [self.block_tokens * leading(blocks, tier) for tier in (self.idle + self.held_blocks(), self.host)]

    def has_room(self, request, promised):
        if self.policy == "recompute":
            return self.bytes_of(lambda each: each.known, request) <= self.shape.pool_bytes
        if self.policy == "reserve":
            return self.bytes_of(lambda each: each.prompt + each.output, request) <= self.shape.pool_bytes
        final = request.prompt + request.output + self.block_tokens
        needed = self.bytes_of(lambda each: final if each is request else each.known, request)
        return needed < self.shape.pool_bytes - promised or not self.running

    def start_load(self, request, stored, now_ms):
        start_ms = max([now_ms, *(each.loaded_ms for each in self.loading)])
        request.loaded_ms = start_ms + request.loaded * self.limits.host.load_ms_per_token
        request.placed = stored
        self.loading.append(self.waiting.pop(0))
        self.take(request, stored)
        self.evict()

    def end_loads(self, seen_until_ms):
        loaded = [request for request in self.loading if request.loaded_ms <= seen_until_ms]
        for request in loaded:
            self.loading.remove(request)
            self.make_idle(request, request.placed)
            self.full = False
        self.waiting = loaded + self.waiting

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
            hit, stored = self.hits(request)
            if self.policy != "recompute":
                request.loaded, hit = max(stored - hit, 0), max(stored, hit)
            elif stored > hit:
                request.loaded = stored - hit
                self.start_load(request, stored, seen_until_ms)
                continue
            budget = self.usable(request.known - hit, budget)
            if not budget:
                return
            self.running.append(self.waiting.pop(0))
            self.hit_tokens += 0 if request.started else hit
            self.host_tokens += 0 if request.started else min(request.loaded, hit)
            if self.policy != "recompute" and request.loaded:
                self.load_ms += request.loaded * self.limits.host.load_ms_per_token
            self.take(request, request.known)
            request.computed, request.started = hit, True
            budget = self.add_chunk(chunks, request, budget)
            self.evict()
            promised += request.output - request.generated

    def schedule(self, seen_until_ms):
        """Return the prompt chunks by request, and the requests that decode."""
        self.evict()
        self.end_loads(seen_until_ms)
        self.load_ms = 0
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
        if chunks:
            self.evict()
        self.admit(chunks, budget, seen_until_ms)
        self.evict()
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
        step_ms = prompts_ms + table.reading * sum(lengths) + table.window_ms(1, sum(windowed))
        step_ms += table.straggler_ms(len(lengths), max(lengths) - sum(lengths) / len(lengths)) if lengths else 0
        return max(step_ms, self.load_ms) if self.policy == "retract" else step_ms + self.load_ms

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
                self.offload(request, request.computed)
                request.generated, request.decoding = request.generated + 1, True
                request.emitted_ms.append(now_ms)
                ended += [request] if request.generated == request.output else []
        for request in ended:
            self.release(request, request.prompt + request.output - 1)
        return ended

    def submit(self, request):
        self.waiting.append(request)
        if not self.step:
            self.end_ms = min(self.end_ms, request.arrival_ms)

    def advance(self):
        """End the step that is running and start the next. Return the requests that ended."""
        now_ms = self.end_ms
        ended = self.finish_step(*self.step, now_ms) if self.step else []
        step = self.schedule(self.start_ms if self.step and self.spec.overlaps_host else now_ms)
        step = step if any(step) else self.schedule(now_ms)
        assert self.free() >= 0 or (self.policy == "retract" and step[0])
        self.step, self.start_ms = step if any(step) else None, now_ms
        loaded_ms = min((each.loaded_ms for each in self.loading), default=math.inf)
        self.end_ms = now_ms + self.step_ms(*step) if self.step else loaded_ms
        return ended
