"""The engines, gathered. A new engine is a folder with its rules, and one entry here."""

from __future__ import annotations

from opcost.engines.interface import Engine
from opcost.engines.placement import Placement
from opcost.engines.sglang.rules import Sglang
from opcost.engines.trtllm.rules import Trtllm
from opcost.engines.vllm.rules import Vllm

ENGINE_RULES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang(), "trtllm": Trtllm()}


def engine_of(placement: Placement) -> Engine:
    return ENGINE_RULES[placement.runtime.engine]
