"""The engines, gathered. A new engine is a folder with its rules, and one entry here."""

from __future__ import annotations

from dataclasses import replace

from opcost.engines.interface import Engine, Given, SchedulerRules
from opcost.engines.placement import Placement
from opcost.engines.sglang.rules import Sglang
from opcost.engines.trtllm.rules import Trtllm
from opcost.engines.vllm.rules import Vllm

__all__ = ["ENGINE_RULES", "Given", "SchedulerRules", "default_scheduler", "engine_of"]

ENGINE_RULES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang(), "trtllm": Trtllm()}


def engine_of(placement: Placement) -> Engine:
    return ENGINE_RULES[placement.runtime.engine]


def default_scheduler(placement: Placement, given: Given | None = None) -> SchedulerRules:
    """What the engine's version does with this deployment, when started with no other flags than the given ones."""
    rules = engine_of(placement).scheduler(placement, given or Given())
    return rules if placement.chunked_prefill is None else replace(rules, chunks_prompts=placement.chunked_prefill)
