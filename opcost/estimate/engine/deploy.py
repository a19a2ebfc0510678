"""Place a model on GPUs under an engine."""

from opcost.estimate.forward.deployment import deploy

__all__ = ["deploy"]
