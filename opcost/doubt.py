"""A 90% range from the evidence: each reason for doubt has a width, and they add in quadrature."""

from collections.abc import Mapping, Sequence
from typing import Any

# By reason for doubt: how far a measurement may lie below and above the estimate, in logs.
Widths = Mapping[str, Any]
# By reason for doubt: how much of it applies to a case, as numbers or as arrays over cases. Most are 0 or 1.
Evidence = Mapping[str, Any]


def log_range(widths: Widths, evidence: Any, known: Sequence[Any] = (0.0, 0.0)) -> tuple[Any, Any]:
    """Below and above, both positive. `evidence` may be a DataFrame too, and `known` is a range that comes on top."""
    shared = [(widths[reason], amount) for reason, amount in evidence.items() if reason in widths]
    below, above = (known[end] ** 2 + sum((width[end] * amount) ** 2 for width, amount in shared) for end in (0, 1))
    return below**0.5, above**0.5
