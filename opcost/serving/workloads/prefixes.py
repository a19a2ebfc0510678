"""What requests' texts have in common.

Text is made of strands. A strand starts at a fixed place behind fixed text, and requests follow it to different
lengths. A conversation is then one strand, however many turns it has.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

# The strands that a request's prompt and answer begin with: (key from 0 up, the token at which it leaves the strand).
Prefix = tuple[tuple[int, int], ...]
# (key, first token, the token after the last)
Span = tuple[int, int, int]
NO_SOURCE = -1


def spans_of(prefix: Prefix, own_key: int, tokens: int, block_tokens: int) -> list[Span]:
    """The whole blocks of a text's first `tokens`. What nobody shares goes under `own_key`."""
    tokens -= tokens % block_tokens
    spans = []
    start = 0
    for key, end in prefix:
        end = end - end % block_tokens if end < tokens else tokens
        if end > start:
            spans.append((key, start, end))
            start = end
    if tokens > start:
        spans.append((own_key, start, tokens))
    return spans


def cut(prefix: Prefix, tokens: int) -> Prefix:
    for position, (key, end) in enumerate(prefix):
        if end >= tokens:
            return (*prefix[:position], (key, tokens)) if tokens else ()
    return prefix


def behind(prefix: Prefix, key: int, tokens: int) -> Prefix:
    """The same text, but that it begins with so many tokens of another strand."""
    return ((key, tokens), *(strand for strand in prefix if strand[1] > tokens))


def prefixes_from(
    sources: Sequence[int], shared_lens: Sequence[int], known: Mapping[int, Prefix] | None = None
) -> list[Prefix]:
    """Each request repeats the first `shared_lens` tokens of its source, which is an earlier request.

    A request without a source may begin with a `known` prefix, whose keys must lie above the requests' count.
    """
    sources = list(sources)
    # The later request that repeats the most of each one's own text carries on its strand.
    heirs: dict[int, int] = {}
    for row, shared in enumerate(shared_lens):
        source = sources[row] if shared else NO_SOURCE
        while source != NO_SOURCE and sources[source] != NO_SOURCE and shared <= shared_lens[source]:
            source = sources[source]
        sources[row] = source
        if source == NO_SOURCE or shared <= shared_lens[source]:
            continue
        if source not in heirs or shared > shared_lens[heirs[source]]:
            heirs[source] = row
    prefixes: list[Prefix] = []
    for row, source in enumerate(sources):
        prefix = (known or {}).get(row, ()) if source == NO_SOURCE else cut(prefixes[source], shared_lens[row])
        if row in heirs:
            end = shared_lens[heirs[row]]
            prefix = (*prefix[:-1], (prefix[-1][0], end)) if heirs.get(source) == row else (*prefix, (row, end))
        prefixes.append(prefix)
    return prefixes
