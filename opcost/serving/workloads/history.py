"""Requests that ended before a run, and whose text the caches and the router still know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opcost.features.ops.declaration import Ints
from opcost.serving.workloads.prefixes import Prefix

MOST_HISTORY = 30_000
# Behind a router that scatters them, a session's earlier turns lie on other replicas than its last.
REMEMBERED_TURNS = 16
# Text that is this many times the caches' size has pushed out all that came before, however it was spread.
_OVERFLOW = 3


@dataclass(frozen=True, kw_only=True)
class History:
    """Arrays are by request, the oldest first."""

    input_len: Ints
    output_len: Ints
    prefixes: Sequence[Prefix]
    # -1 for a request that is in none.
    session: Ints

    def __len__(self) -> int:
        return len(self.input_len)

    def then(self, later: History) -> History:
        return History(
            input_len=np.concatenate([self.input_len, later.input_len]),
            output_len=np.concatenate([self.output_len, later.output_len]),
            prefixes=[*self.prefixes, *later.prefixes],
            session=np.concatenate([self.session, later.session]),
        )

    def telling_rows(self, cache_tokens: int, turns: int) -> list[int]:
        """Those that could leave a trace in caches of this size, with at most so many `turns` of a conversation."""
        rows = []
        seen: Counter[tuple[int, int]] = Counter()
        room_tokens = _OVERFLOW * cache_tokens
        for row in reversed(range(len(self))):
            prefix = self.prefixes[row]
            common = prefix
            if prefix and (session := self.session[row]) >= 0:
                seen[session, prefix[-1][0]] += 1
                if seen[session, prefix[-1][0]] > turns:
                    continue
                common = prefix[:-1]
            rows.append(row)
            room_tokens -= int(self.input_len[row] + self.output_len[row]) - (common[-1][1] if common else 0)
            if room_tokens < 0:
                break
        return rows[::-1]


def remembered(session: Ints) -> Ints:
    """Of requests in order of time, those that matter most to a cache: each session's last, and recent ones."""
    order = np.argsort(session, kind="stable")
    from_last = np.empty(len(session), dtype=np.int64)
    from_last[order] = np.searchsorted(session[order], session[order], side="right") - 1 - np.arange(len(session))
    kept = np.lexsort((-np.arange(len(session)), from_last))[:MOST_HISTORY]
    return np.sort(kept[from_last[kept] < REMEMBERED_TURNS])
