"""The layouts that a search covers, and the ways in which a wide one may exchange its tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from opcost.architectures.layers import Architecture
from opcost.engines.placement import LAYOUT_NAMES, Layout, Placement, check_layout
from opcost.engines.prefill_workers import prefill_layout
from opcost.engines.rules import engine_of
from opcost.errors import InputError
from opcost.plan.serving.request import ServingRequest
from opcost.spec.deployment import EXPERT_FLAGS
from opcost.spec.fleet import PREFILL_LAYOUT_FLAGS

_MAX_WORKER_GPUS = 72
_NODE_GPUS = 8
_MAX_PIPELINE = 8
_TENSOR_WAYS = (*range(1, 9), 16)
# Beside the powers of two. Redundant experts fill the GPUs of these.
_WIDE_WAYS = (24, 48, 72)
# DeepSeek's own service has 32 copies beside 256 experts.
_REDUNDANT_SHARE = 1 / 8


def _powers_of_two(limit: int) -> list[int]:
    return [2**power for power in range(limit.bit_length())]


def _expert_ways(experts: int, tp: int, pp: int, dp: int) -> list[int]:
    """Within a node, any. A larger worker keeps its experts whole, or without DP attention splits each one."""
    if not experts:
        return [1]
    if dp in _WIDE_WAYS:
        return [tp * dp]
    ways = [ep for ep in _powers_of_two(tp * dp) if experts % ep == 0]
    return ways if tp * pp * dp <= _NODE_GPUS else sorted({ways[-1], ways[0] if dp == 1 else ways[-1]})


def _layouts(request: ServingRequest, experts: int) -> Iterator[Layout]:
    pins = {name: [size] for name in LAYOUT_NAMES if (size := request.pinned(name))}
    limit = min(request.options.max_gpus, _MAX_WORKER_GPUS)
    most_gpus = request.options.max_gpus if pins.keys() - {"ep"} else limit
    # For a dense model, DP attention is the same as more replicas.
    dps = pins.get("attention_dp", [*_powers_of_two(limit), *_WIDE_WAYS] if experts else [1])
    for tp, pp, dp in product(pins.get("tp", _TENSOR_WAYS), pins.get("pp", _powers_of_two(_MAX_PIPELINE)), dps):
        # Engines do not combine pipelines with DP attention.
        is_mixed = pp > 1 and dp > 1 and not pins.keys() >= {"pp", "attention_dp"}
        is_odd = dp in _WIDE_WAYS and "attention_dp" not in pins
        if is_mixed or tp * pp * dp > most_gpus or (is_odd and tp > 1):
            continue
        yield from (Layout(tp, pp, ep, dp) for ep in pins.get("ep", _expert_ways(experts, tp, pp, dp)))


def _checked(
    architecture: Architecture, layouts: Iterable[Layout], redundant_experts: int = 0
) -> tuple[list[Layout], list[InputError]]:
    """Those that can split the model, and why each other cannot."""
    valid, reasons = [], []
    for layout in layouts:
        try:
            check_layout(architecture, layout, redundant_experts)
        except InputError as error:
            reasons.append(error)
        else:
            valid.append(layout)
    return valid, reasons


def valid_layouts(architecture: Architecture, request: ServingRequest) -> list[Layout]:
    layouts = _layouts(request, architecture.experts.count if architecture.experts else 0)
    valid, reasons = _checked(architecture, layouts, request.base.redundant_experts)
    if valid:
        return valid
    if reasons:
        raise reasons[-1]
    pinned = ", ".join(f"{name} {request.pinned(name)}" for name in LAYOUT_NAMES if request.pinned(name))
    raise InputError(f"no layout with {pinned} can be launched on {request.options.max_gpus} GPUs.")


def prefill_layouts(architecture: Architecture, request: ServingRequest, layouts: list[Layout]) -> list[Layout]:
    """The replicas' layouts, as the pins of the prefill workers change them."""
    if not any(map(request.pinned, PREFILL_LAYOUT_FLAGS)):
        return layouts
    valid, reasons = _checked(architecture, dict.fromkeys(prefill_layout(each, request.pins) for each in layouts))
    if not valid:
        raise InputError(f"on the prefill workers, {reasons[0]}")
    return valid


def other_expert_flags(request: ServingRequest, usual: Placement) -> list[dict[str, Any]]:
    """Past one node, tokens go only to their experts' GPUs, and copies of busy experts even out the loads."""
    layout, experts = usual.layout, usual.architecture.experts
    if not (experts and layout.is_wide and layout.tp == 1 and layout.gpus > usual.gpu.gpus_per_node):
        return []
    redundant = round(_REDUNDANT_SHARE * experts.count)
    redundant += -(experts.count + redundant) % layout.ep
    pins = {name: request.pins[name] for name in EXPERT_FLAGS if name in request.pins}
    default = engine_of(usual).default_exchange(usual)
    found = [usual.spec.expert_flags]
    for exchange, overlaps in (("deepep", False), ("deepep", True), ("nvlink", False)):
        flags = dict(zip(EXPERT_FLAGS, (redundant, "auto" if exchange == default else exchange, overlaps), strict=True))
        if flags | pins not in found:
            found.append(flags | pins)
    return found[1:]
