"""The engines, gathered. A new engine is a folder with its rules, and one entry here."""

from __future__ import annotations

from opcost.estimate.engine.interface import Engine, Scheduler
from opcost.estimate.engine.sglang.rules import Sglang
from opcost.estimate.engine.trtllm.rules import Trtllm
from opcost.estimate.engine.vllm.rules import Vllm
from opcost.estimate.forward.deployment import Deployment

__all__ = ["ENGINE_RULES", "Scheduler", "default_scheduler"]

ENGINE_RULES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang(), "trtllm": Trtllm()}


def default_scheduler(deployment: Deployment, max_seqs: int | None = None) -> Scheduler:
    """What the engine's version does with this model on this GPU, when started with no flag but `max_seqs`."""
    return ENGINE_RULES[deployment.source.engine].scheduler(deployment, max_seqs)
