"""The KV cache of one scheduler: blocks that requests own, prefixes that they share, and idle prefixes."""

from __future__ import annotations

from collections import OrderedDict

from opcost.serving.simulate.batch import DecodeBatch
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
        self._users: dict[int, int] = {}  # by prefix key
        self._idle: OrderedDict[int, int] = OrderedDict()  # tokens by key, the next to be evicted first
        self.idle_tokens = 0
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
        room_tokens = max(self.free_bytes(clock), 0) // self._all_token_bytes // block_tokens * block_tokens
        while self.idle_tokens > room_tokens:
            key, tokens = next(iter(self._idle.items()))
            dropped = min(tokens, self.idle_tokens - room_tokens)
            self.idle_tokens -= dropped
            if dropped == tokens:
                del self._idle[key]
            else:
                self._idle[key] = tokens - dropped

    def catch_up(self) -> None:
        if self.owes_eviction and self.idle_tokens:
            self.evict(self._batch.clock)
        self.owes_eviction = False

    def look_up(self, request: Request) -> tuple[int, int]:
        """Return the leading tokens that need no computing, and the bytes that running requests already hold of it."""
        self.catch_up()
        if not self._keeps_prefixes or not (request.prefix or request.generated or self.idle_tokens):
            return 0, 0
        hit_tokens = 0
        held_tokens = 0
        for key, tokens in request.prefix:
            if key in self._users:
                hit_tokens += tokens
                held_tokens += tokens
                continue
            idle_tokens = self._idle.get(key, 0)
            hit_tokens += idle_tokens
            if idle_tokens < tokens:
                break
        else:
            hit_tokens += self._idle.get(_own_key(request), 0)
        # The last token is always computed, since its logits are needed.
        block_tokens = self.shape.block_tokens
        hit_tokens = min(hit_tokens, (request.known_tokens - 1) // block_tokens * block_tokens)
        return hit_tokens, held_tokens * self.shape.token_bytes

    def take(self, request: Request, tokens: int) -> None:
        """Give an admitted request the blocks for its first `tokens`."""
        request.prefill_bytes = self.shape.sequence_bytes(tokens)
        self._prefilling_bytes += request.prefill_bytes
        if not self._keeps_prefixes:
            return
        request.shared_tokens = 0
        for key, shared_tokens in request.prefix:
            request.shared_tokens += shared_tokens
            users = self._users.get(key, 0)
            self._users[key] = users + 1
            if users:
                self.saved_bytes += shared_tokens * self.shape.token_bytes
            else:
                self.idle_tokens -= self._idle.pop(key, 0)
        if self.idle_tokens:
            self.idle_tokens -= self._idle.pop(_own_key(request), 0)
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
        if not self._keeps_prefixes or not (returns or request.prefix or self.idle_tokens):
            return
        computed -= computed % self.shape.block_tokens
        self._make_idle(_own_key(request), computed - request.shared_tokens)
        start = request.shared_tokens
        for key, tokens in reversed(request.prefix):
            start -= tokens
            self._users[key] -= 1
            if self._users[key]:
                self.saved_bytes -= tokens * self.shape.token_bytes
            else:
                del self._users[key]
                self._make_idle(key, min(tokens, computed - start))

    def _make_idle(self, key: int, tokens: int) -> None:
        if tokens > 0:
            self._idle[key] = tokens
            self.idle_tokens += tokens


def _own_key(request: Request) -> int:
    """Shared prefixes have keys from 0 up."""
    return -1 - request.index
