"""Kimi's delta attention: a gated delta net with a gate per channel, and as many key heads as value heads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.ops.declaration import Shape, Work
from opcost.features.ops.gdn import Gdn

if TYPE_CHECKING:
    import pandas as pd

# Decode kernels that do the convolution, the recurrence and the norm at once.
_FUSED_KERNELS = "fused_kda_decode|kda_fused_decode"


class Kda(Gdn):
    name = "kda"
    aliases = ("kimi_delta_attention",)
    columns = {"batch_size": None, "seq_len": 1, "num_v_heads": None}
    geometry = ("num_v_heads",)  # type: ignore[assignment]

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        named = [rows.kernel.str.contains("conv1d"), rows.kernel.str.contains(_FUSED_KERNELS), rows.kernel != ""]
        return {"part": np.select(named, ["convolution", "fused", "recurrence"], rows.part)}

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        return ~rows.phase.isin(["context", "generation", "verify"]), "phase must be context, generation or verify"

    def work(self, shape: Shape) -> Work:
        return super().work({**shape, "num_k_heads": shape["num_v_heads"]})
