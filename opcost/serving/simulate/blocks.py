"""Blocks of text that a cache or a router keeps, and drops least recently used first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from opcost.serving.workloads.prefixes import Span


class _Piece:
    """Consecutive blocks of one strand that were last used together."""

    __slots__ = ("end", "key", "start")

    def __init__(self, key: int, start: int, end: int) -> None:
        self.key = key
        self.start = start
        self.end = end


class RecentBlocks:
    """It keeps pieces, not single blocks, so that a long conversation costs no more than a short one."""

    __slots__ = ("_by_age", "_by_key", "tokens")

    def __init__(self) -> None:
        self.tokens = 0
        self._by_age: OrderedDict[_Piece, None] = OrderedDict()
        self._by_key: dict[int, list[_Piece]] = {}  # the piece nearest the strand's start comes last

    def reach(self, key: int, start: int) -> int:
        """How far a strand is here without a gap, from `start` on."""
        for piece in reversed(self._by_key.get(key, ())):
            if piece.start > start:
                break
            if piece.end > start:
                start = piece.end
        return start

    def match(self, spans: Sequence[Span]) -> int:
        """The leading tokens of a text that are here."""
        matched = 0
        for key, start, end in spans:
            if key not in self._by_key:
                break
            matched = self.reach(key, start)
            if matched < end:
                break
            matched = end
        return matched

    def remove(self, key: int, end: int) -> None:
        """Take out a strand's blocks before `end`."""
        pieces = self._by_key.get(key)
        while pieces and (piece := pieces[-1]).start < end:
            if piece.end > end:
                self.tokens -= end - piece.start
                piece.start = end
            else:
                self._drop(piece, pieces)

    def add(self, key: int, start: int, end: int) -> None:
        self.remove(key, end)
        piece = _Piece(key, start, end)
        self._by_key.setdefault(key, []).append(piece)
        self._by_age[piece] = None
        self.tokens += end - start

    def store(self, spans: Sequence[Span]) -> None:
        """A text's tail is the older, so that its beginning lives longest."""
        for span in reversed(spans):
            self.add(*span)

    def trim(self, tokens: int) -> None:
        """Drop the oldest blocks, each piece from its tail, until so many tokens are left."""
        while self.tokens > tokens:
            piece = next(iter(self._by_age))
            if piece.end - piece.start > self.tokens - tokens:
                piece.end -= self.tokens - tokens
                self.tokens = tokens
            else:
                self._drop(piece, self._by_key[piece.key])

    def _drop(self, piece: _Piece, pieces: list[_Piece]) -> None:
        self.tokens -= piece.end - piece.start
        del self._by_age[piece]
        pieces.remove(piece)
        if not pieces:
            del self._by_key[piece.key]
