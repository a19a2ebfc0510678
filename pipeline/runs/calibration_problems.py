"""What serving and training calibrations have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats

# With n runs, a range is this many runs' worth of the uncalibrated one and n of the runs' own errors.
_PRIOR_RUNS = 2
_STANDARD_DEVIATIONS_IN_90_PCT = 1.645

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Problem:
    """`fit` takes a mask of runs and gives parameters; `predict` gives shape (runs, metrics), at least in its mask."""

    start: Any
    fit: Callable[[Mask], Any]
    predict: Callable[[Any, Mask], Floats]
    # From the parameters and the log errors of runs left out, to what the export keeps.
    store: Callable[[Any, Floats], dict[str, Any]]


def blended_width(prior: float, log_errors: Floats) -> float:
    """The log half-width of a 90% range, from the uncalibrated one and the errors of runs left out."""
    widths = _STANDARD_DEVIATIONS_IN_90_PCT * log_errors[np.isfinite(log_errors)]
    mean_square = (_PRIOR_RUNS * prior**2 + np.sum(widths**2)) / (_PRIOR_RUNS + len(widths))
    return round(float(np.sqrt(mean_square)), 4)
