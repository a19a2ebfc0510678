"""Records whose fields are arrays with one entry per case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Ints

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class CaseArrays:
    """A field is an array over the cases, or another such record."""

    def take(self, rows: Ints | Flags | int) -> Self:
        def taken(values: Any) -> Any:
            if isinstance(values, dict):
                return {name: each[rows] for name, each in values.items()}
            return values.take(rows) if isinstance(values, CaseArrays) else values[rows]

        return type(self)(**{name: taken(values) for name, values in vars(self).items()})

    @classmethod
    def join(cls, records: Sequence[Self]) -> Self:
        joined = {}
        for name, first in vars(records[0]).items():
            parts = [getattr(record, name) for record in records]
            joined[name] = type(first).join(parts) if isinstance(first, CaseArrays) else np.concatenate(parts)
        return cls(**joined)
