"""How many times better than a sure configuration a less sure one must look, to be ranked above it.

Among thousands of candidates, the best-looking is often the one whose prediction errs the most in its favour. So each
is ranked by the slow end of what is unknown about it: its layout, and its kernels' times.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opcost.context import Context
from opcost.doubt import Evidence, log_range
from opcost.engines.placement import Layout, Placement
from opcost.features.ops.declaration import Floats
from opcost.plan.serving.request import ServingRequest
from opcost.serving.step.costs import EngineProfile, engine_profile

# Measured kernels are known to within this log half-width, which is also the error of the engines' own costs.
_SURE_WIDTH = 0.2
# Doubts that differ by less than this are not told apart.
_STEP = 1.05


def is_unvouched(request: ServingRequest, layout: Layout, prefix: str = "") -> bool:
    """Whether the search, not the user, chose a kind of layout that no body of measured runs validates."""
    has_pinned_ranks = request.pinned("attention_dp") or request.pinned(f"{prefix}attention_dp")
    return (layout.pp > 1 and not request.pinned("pp")) or (layout.attention_dp > 1 and not has_pinned_ranks)


def layout_doubt(context: Context, request: ServingRequest, placements: Sequence[Placement]) -> float:
    """The slow end of what its pipeline, DP attention and disaggregation add to a range."""
    pools = zip(reversed(placements), ("", "prefill_"), strict=False)
    unvouched = [each.layout for each, prefix in pools if is_unvouched(request, each.layout, prefix)]
    reasons = {
        "disaggregated": len(placements) > 1 and len(request.modes) > 1,
        "pipeline": any(layout.pp > 1 for layout in unvouched),
        "dp_attention": any(layout.attention_dp > 1 for layout in unvouched),
    }
    if not any(reasons.values()):
        return 1.0
    profile = engine_profile(context.export, placements[-1].runtime)
    return math.exp(log_range(profile.widths["step"], {"any": 1, **reasons})[1])


def kernel_doubt(profile: EngineProfile, evidence: Evidence) -> Floats:
    """Of an unmeasured GPU, borrowed tables or sizes past their edge, unless the user's own runs calibrated them."""
    excess = np.sqrt(np.maximum(evidence["kernels"] ** 2 - _SURE_WIDTH**2, 0)) * (not profile.calibrated)
    return np.asarray(_STEP ** np.floor(excess / math.log(_STEP)))
