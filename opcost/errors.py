"""The errors a user can act on. Anything else is a bug."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 16


class InputError(ValueError):
    """A file, name or value that cannot be used. The message names the cause."""


class DoesNotFitError(Exception):
    """A valid request that no allowed configuration meets, for memory or a latency limit."""


def unknown_name(kind: str, value: object, known: Iterable[str], hint: str = "") -> InputError:
    """Build the error for a name outside `known`, with the nearest match."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1, cutoff=0.5)
    parts = [f"unknown {kind} '{value}'."]
    if nearest:
        parts.append(f"Did you mean '{by_lower_case[nearest[0]]}'?")
    if hint:
        parts.append(hint)
    elif len(by_lower_case) <= _MAX_LISTED_CHOICES:
        parts.append(f"Accepted: {', '.join(by_lower_case.values())}.")
    return InputError(" ".join(parts))
