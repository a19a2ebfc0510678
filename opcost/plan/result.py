"""What a search returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each configuration is a flat mapping of flags, metrics, and `_low` and `_high` ends of their ranges."""

    inputs: Mapping[str, Any]
    best: tuple[Mapping[str, Any], ...]
    # Serving: tokens/s per GPU against per user, within the TTFT limit. Training: tokens/s against memory.
    frontier: tuple[Mapping[str, Any], ...]
    searched: int
    qualified: int
    commands: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_frame(self) -> pd.DataFrame:
        """The best configurations by `rank`, then the frontier."""
        import pandas as pd

        ranked = [{"list": "best", "rank": rank, **row} for rank, row in enumerate(self.best, start=1)]
        return pd.DataFrame(ranked + [{"list": "frontier", **row} for row in self.frontier]).convert_dtypes()
