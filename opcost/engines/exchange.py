"""How DP attention ranks send their tokens to the experts, where each way can run, and the memory that it takes."""

from __future__ import annotations

from opcost.engines.placement import Placement
from opcost.hardware.platforms import CUDA

# DeepEP's low-latency kernels take no more tokens from one GPU. Its makers advise the second.
MOST_LOW_LATENCY_TOKENS = 1024
USUAL_LOW_LATENCY_TOKENS = 256
# They are compiled for these widths of the hidden state.
LOW_LATENCY_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
_HOPPER = 90


def hardware_obstacle(placement: Placement, exchange: str) -> str | None:
    """Why no engine can use this exchange here, as the rest of a sentence that begins with the engine's name."""
    gpu = placement.gpu
    gpus = placement.layout.stage_gpus
    if exchange == "allgather":
        return None
    if not (placement.architecture.experts and placement.layout.is_wide):
        return (
            f"is priced with the {exchange} exchange only for experts under DP attention, with ep = tp x attention_dp"
        )
    if gpu.platform is not CUDA or gpu.sm_version < _HOPPER or gpu.links_by_pcie:
        return f"needs Hopper or Blackwell GPUs with NVLink for the {exchange} exchange, which {gpu.name} is not"
    if gpus > gpu.linked_gpus and (exchange == "nvlink" or gpu.linked_gpus > gpu.gpus_per_node):
        return (
            f"cannot run the {exchange} exchange among {gpus} x {gpu.name}, since NVLink joins only {gpu.linked_gpus}"
        )
    if gpus > gpu.linked_gpus and gpus % gpu.linked_gpus:
        return f"needs whole nodes of {gpu.linked_gpus} GPUs for the deepep exchange"
    return None


def low_latency_bytes(placement: Placement, tokens: float) -> float:
    """DeepEP keeps room for all of a GPU's `tokens` at every expert.

    It has two buffers each for sending and receiving, in bf16, and the experts' kernels work on as many rows.
    """
    experts = placement.architecture.experts
    assert experts is not None
    hidden = experts.routed_width(placement.architecture.hidden)
    row_bytes = 4 * 2 * hidden + 3 * hidden + 2 * experts.expert.matrices * experts.expert.width
    return (experts.count + placement.spec.redundant_experts) * tokens * row_bytes
