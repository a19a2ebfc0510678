"""Weight matrices, and their division among GPUs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The groups of matrices that checkpoints quantize, or leave alone, together.
Module = Literal[
    "attention", "attention_output", "recurrent", "mlp", "shared_experts", "expert_latent", "experts", "output_head"
]


def share(count: int, ways: int) -> int:
    """One GPU's part of `count`. What cannot be split further is replicated."""
    return max(1, -(-count // ways))


@dataclass(frozen=True, slots=True)
class Linear:
    """A weight matrix as one GPU holds it. Without a `module` it stays in bf16, as routers and gates do."""

    role: str
    outputs: int
    inputs: int
    module: Module | None = None

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs
