"""Calls that are priced from another table than their own engine's and version's, each with its reason."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from opcost.estimate.forward.calls import Call
from opcost.features.engines import version_position
from opcost.models.catalog import Source
from opcost.models.ranges import Basis


@dataclass(frozen=True, kw_only=True)
class Substitution:
    """Where it `applies`, the newest table of `engine` answers, and no answer is surer than `basis`."""

    applies: Callable[[Source, Call], bool]
    engine: str
    basis: Basis
    reason: str


def _generated_experts(source: Source, call: Call) -> bool:
    datacenter_blackwell = source.gpu.sm_version // 10 == 10
    generated_format = dict(call.fixed).get("moe_dtype") in ("nvfp4", "fp8_block")
    return source.engine == "trtllm" and datacenter_blackwell and generated_format


def _generic_experts(source: Source, call: Call) -> bool:
    return source.engine == "vllm" and call.op == "moe" and version_position(source.version) < version_position("0.24")


SUBSTITUTIONS = (
    Substitution(
        applies=_generated_experts,
        engine="sglang",
        basis=Basis.MEASURED,
        reason="TensorRT-LLM serves this format with the trtllm-gen kernels, which only SGLang's table times whole",
    ),
    Substitution(
        applies=_generic_experts,
        engine="vllm",
        basis=Basis.MEASURED,
        reason="before 0.24, vLLM's benchmark timed a generic kernel, not the one that the engine picks",
    ),
)


def substitution(source: Source, call: Call) -> Substitution | None:
    """An engine's own table is wrong for a call when its benchmark timed another kernel than the engine serves with."""
    return next((rule for rule in SUBSTITUTIONS if rule.applies(source, call)), None)
