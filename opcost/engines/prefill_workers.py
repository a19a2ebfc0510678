"""The prefill workers that a fleet's flags describe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from opcost.architectures.layers import Architecture
from opcost.engines.placement import LAYOUT_NAMES, Layout, Placement
from opcost.spec.cases import SimulationCase
from opcost.spec.deployment import PlacementSpec
from opcost.spec.fleet import PREFILL_LAYOUT_FLAGS


def prefill_layout(decode: Layout, flags: Mapping[str, Any]) -> Layout:
    """The replicas' layout, unless `prefill_tp` or `prefill_attention_dp` is given. The other of them is then 1."""
    tp, ranks, ep = map(flags.get, PREFILL_LAYOUT_FLAGS)
    if not (tp or ranks):
        return replace(decode, ep=ep or decode.ep)
    tp, ranks = tp or 1, ranks or 1
    return Layout(tp=tp, attention_dp=ranks, ep=ep or (tp * ranks if decode.ep > 1 else 1))


def layout_flags(prefill: Layout, decode: Layout) -> dict[str, int]:
    if prefill == decode:
        return {}
    return dict(zip(PREFILL_LAYOUT_FLAGS, (prefill.tp, prefill.attention_dp, prefill.ep), strict=True))


def expert_flags(architecture: Architecture, decode: PlacementSpec, layout: Layout) -> dict[str, Any]:
    """Those given for the replicas hold for the prefill workers too, as far as their layout can use them."""
    slots = (architecture.experts.count if architecture.experts else 0) + decode.redundant_experts
    return {
        "redundant_experts": decode.redundant_experts if layout.ep > 1 and slots % layout.ep == 0 else 0,
        "expert_exchange": decode.expert_exchange if layout.is_wide else "auto",
        "batch_overlap": decode.batch_overlap and layout.is_wide,
    }


def shares_expert_flags(prefill: Placement, decode: Placement) -> bool:
    return prefill.spec.expert_flags == expert_flags(decode.architecture, decode.spec, prefill.layout)


def has_flags(prefill: Placement, decode: Placement) -> bool:
    """Whether a fleet's flags can describe this pair."""
    layout = prefill.layout
    has_layout = prefill_layout(decode.layout, layout_flags(layout, decode.layout)) == layout
    return has_layout and shares_expert_flags(prefill, decode)


def prefill_case(architecture: Architecture, case: SimulationCase) -> SimulationCase:
    """Limits are each DP attention rank's, so it takes those given for the replicas only if it has as many."""
    layout = prefill_layout(Layout(*(getattr(case, name) for name in LAYOUT_NAMES)), vars(case))
    has_like_ranks = layout.attention_dp == case.attention_dp
    return replace(
        case,
        gpu=case.prefill_gpu or case.gpu,
        **asdict(layout),
        **expert_flags(architecture, case, layout),
        token_budget=case.prefill_token_budget or (case.token_budget if has_like_ranks else None),
        max_seqs=case.prefill_max_seqs or (case.max_seqs if has_like_ranks else None),
        draft_method=None,
        draft_tokens=None,
        accepted_length=None,
        kv_cache_tokens=None,
    )
