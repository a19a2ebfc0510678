"""Memory that a running model needs beside its weights and cache."""

from __future__ import annotations

import numpy as np

from opcost.architectures.layers import Experts
from opcost.estimate.engine.interface import GIB
from opcost.estimate.forward.deployment import Deployment
from opcost.features.ops.declaration import Floats

_CONTEXT_BYTES = 0.7 * GIB
_COMMUNICATION_BYTES = 0.5 * GIB


def context_bytes(deployment: Deployment) -> float:
    """The CUDA context and kernels, and NCCL's buffers."""
    return _CONTEXT_BYTES + (_COMMUNICATION_BYTES if deployment.layout.gpus > 1 else 0)


def activation_bytes(deployment: Deployment, step_tokens: Floats, sequences: Floats) -> Floats:
    """One layer's widest tensors are alive at a time, and the sampler holds two fp32 copies of the logits."""
    architecture, layout, widest = deployment.architecture, deployment.layout, 0.0
    for layer, _ in architecture.layers:
        block = layer.feed_forward
        if isinstance(block, Experts):
            rows = block.topk * layout.attention_dp
            widest = max(widest, rows * (architecture.hidden + 3 * block.expert.width / layout.expert_tp))
        else:
            widest = max(widest, 3 * block.width / layout.tp)
    return (
        2 * step_tokens * (4 * architecture.hidden + widest) + 8 * np.minimum(sequences, 1024) * architecture.vocabulary
    )
