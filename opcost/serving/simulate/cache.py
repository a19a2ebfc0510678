"""The KV cache of one scheduler: blocks that requests own, prefixes that they share, and idle prefixes."""

from __future__ import annotations

from opcost.serving.simulate.batch import DecodeBatch
from opcost.serving.simulate.blocks import RecentBlocks
from opcost.serving.simulate.request import CacheShape, Request


class Cache:
    """Idle prefixes count as free. They are evicted, least recently used first, as the room is taken.

    A shared prefix is held once. Window layers and recurrent state stay each request's own while it runs.
    """

    def __init__(self, shape: CacheShape, batch: DecodeBatch, *, keeps_prefixes: bool) -> None:
        self.shape = shape
        self._batch = batch
        self._keeps_prefixes = keeps_prefixes
        self._block_bytes = shape.block_tokens * shape.token_bytes
        self._window_block_bytes = shape.block_tokens * shape.window_token_bytes
        self._whole_window_bytes = shape.window_bytes(shape.window)
        self._all_token_bytes = max(shape.token_bytes + shape.window_token_bytes, 1)
        # The most that a sequence holds beyond its length, in tokens.
        self._most_padding = shape.lookahead + shape.block_tokens + shape.state_bytes // self._all_token_bytes + 1
        # What the requests with a prompt in progress hold, and what all running requests save by sharing.
        self._prefilling_bytes = 0
        self.saved_bytes = 0
        # By strand: how many running requests hold it up to each token.
        self._holders: dict[int, dict[int, int]] = {}
        self.idle = RecentBlocks()
        # Until a request comes or goes, the running ones only grow, so one late eviction does for many steps.
        self.owes_eviction = False

    def free_bytes(self, clock: int) -> int:
        """What is left once the batch has the blocks for the step that starts at `clock`."""
        shape = self.shape
        lengths = self._batch.lengths
        used_bytes = self._prefilling_bytes - self.saved_bytes + lengths.count * shape.state_bytes
        used_bytes += lengths.blocks(clock + shape.lookahead) * self._block_bytes
        if self._window_block_bytes:
            young = self._batch.within_window
            used_bytes += young.blocks(clock) * self._window_block_bytes
            used_bytes += (lengths.count - young.count) * self._whole_window_bytes
        return shape.pool_bytes - used_bytes

    def fits(self, clock: int, more_bytes: int = 0) -> bool:
        """Whether `free_bytes` is at least `more_bytes`. Mostly a rough bound settles it, with no blocks counted."""
        lengths = self._batch.lengths
        most_tokens = lengths.offsets + lengths.count * (clock + self._most_padding)
        if most_tokens * self._all_token_bytes + self._prefilling_bytes + more_bytes <= self.shape.pool_bytes:
            return True
        return self.free_bytes(clock) >= more_bytes

    def evict(self, clock: int) -> None:
        """Drop idle blocks, each prefix from its tail, until the rest fit beside the running requests."""
        block_tokens = self.shape.block_tokens
        self.idle.trim(max(self.free_bytes(clock), 0) // self._all_token_bytes // block_tokens * block_tokens)

    def catch_up(self) -> None:
        if self.owes_eviction and self.idle.tokens:
            self.evict(self._batch.clock)
        self.owes_eviction = False

    def look_up(self, request: Request) -> tuple[int, int]:
        """Return the leading tokens that need no computing, and the bytes that running requests already hold of it."""
        self.catch_up()
        if not self._keeps_prefixes or not (request.prefix or self.idle.tokens):
            return 0, 0
        block_tokens = self.shape.block_tokens
        known_tokens = request.known_tokens
        hit_tokens = 0
        held_tokens = 0
        for key, start, end in request.spans(known_tokens, block_tokens):
            held_end = min(max(self._holders[key]), end) if key in self._holders else start
            held_tokens += held_end - start
            hit_tokens = end if held_end == end else min(self.idle.reach(key, held_end), end)
            if hit_tokens < end:
                break
        # The last token is always computed, since its logits are needed.
        return min(hit_tokens, (known_tokens - 1) // block_tokens * block_tokens), held_tokens * self.shape.token_bytes

    def take(self, request: Request, tokens: int, shared_tokens: int) -> None:
        """Give a request the blocks for its first `tokens`. Others may count on its first `shared_tokens`."""
        request.prefill_bytes = self.shape.sequence_bytes(tokens)
        self._prefilling_bytes += request.prefill_bytes
        if not self._keeps_prefixes or not (request.prefix or self.idle.tokens):
            return
        spans = request.spans(shared_tokens, self.shape.block_tokens)
        for key, start, end in spans:
            self.idle.remove(key, end)
            if holders := self._holders.get(key):
                self.saved_bytes += (min(max(holders), end) - start) * self.shape.token_bytes
                holders[end] = holders.get(end, 0) + 1
            elif key >= 0:
                self._holders[key] = {end: 1}
        request.shared_spans = spans[:-1] if spans and spans[-1][0] < 0 else spans
        if self.idle.tokens:
            self.evict(self._batch.clock)

    def extend(self, request: Request, tokens: int) -> bool:
        """Give a half-done prompt the blocks for its first `tokens`, if they are free."""
        more_bytes = self.shape.sequence_bytes(tokens) - request.prefill_bytes
        if not self.fits(self._batch.clock, more_bytes):
            return False
        request.prefill_bytes += more_bytes
        self._prefilling_bytes += more_bytes
        self.owes_eviction = True
        return True

    def end_prefill(self, request: Request) -> None:
        """From here the decode batch counts the request's blocks, if it goes on."""
        self._prefilling_bytes -= request.prefill_bytes

    def release(self, request: Request, computed: int, *, returns: bool) -> None:
        """Make a request's `computed` tokens idle, its tail first, so that its prefix lives longest."""
        # What nobody will ask for again matters only in that older idle blocks are evicted before it.
        if not self._keeps_prefixes or not (returns or request.prefix or self.idle.tokens):
            return
        for key, start, end in request.shared_spans:
            holders = self._holders[key]
            if (others := holders.pop(end) - 1) > 0:
                holders[end] = others
            if holders:
                self.saved_bytes -= (min(max(holders), end) - start) * self.shape.token_bytes
            else:
                del self._holders[key]
        request.shared_spans = ()
        for key, start, end in reversed(request.spans(computed, self.shape.block_tokens)):
            held_end = max(self._holders[key]) if key in self._holders else start
            if end > held_end:
                self.idle.add(key, held_end, end)
