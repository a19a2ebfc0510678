"""The errors a user can act on. Anything else is a bug."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 16
_MAX_SUGGESTIONS = 3
_TYPO_SIMILARITY = 0.75


class InputError(ValueError):
    """A file, name or value that cannot be used. The message names the cause."""


class DoesNotFitError(Exception):
    """A valid request that no allowed configuration meets, for memory or a latency limit."""


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+(?:\.\d+)?", name.lower())


def _similarity(given: str, name: str) -> float:
    """How alike two spellings are. Another first letter or model number makes another thing, however alike."""
    first = "".join(_words(given))
    second = "".join(_words(name))
    if first[:1] != second[:1] or sorted(re.findall(r"\d", first)) != sorted(re.findall(r"\d", second)):
        return 0
    return difflib.SequenceMatcher(None, first, second).ratio()


def plausible_names(given: str, known: Iterable[str]) -> list[str]:
    """The names that `given` could be a slip for: a misspelling of one, or the first words of a few."""
    names = list(dict.fromkeys(known))
    given = given[:200]
    words = _words(given)
    longer = [name for name in names if words and _words(name)[: len(words)] == words]
    if 0 < len(longer) <= _MAX_SUGGESTIONS:
        return longer
    nearest = max(names, key=lambda name: _similarity(given, name), default="")
    return [nearest] if nearest and _similarity(given, nearest) >= _TYPO_SIMILARITY else []


def unknown_name(kind: str, value: object, known: Iterable[str], hint: str = "") -> InputError:
    """Build the error for a name outside `known`, with a suggestion if there is a plausible one."""
    names = list(dict.fromkeys(known))
    parts = [f"unknown {kind} '{value}'."]
    if suggestions := plausible_names(str(value), names):
        parts.append(f"Did you mean {' or '.join(map(repr, suggestions))}?")
    if hint:
        parts.append(hint)
    elif len(names) <= _MAX_LISTED_CHOICES:
        parts.append(f"Accepted: {', '.join(names)}.")
    return InputError(" ".join(parts))
