"""Layers to the op calls that one GPU makes in a forward pass. Sizes are filled in later."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from opcost.architectures.layers import Attention, Experts, Layer, Linear, Mixer, share
from opcost.estimate.forward.deployment import Deployment, Formats
from opcost.estimate.forward.mixers import mixer_work

# What a call's size follows: all tokens of the step, its sampled sequences, or one phase's (batch, length).
Axis = Literal["tokens", "sequences", "prefill", "decode"]
# The part of the time that each call counts toward, and that part's axis.
PARTS: dict[str, Axis] = {
    "projections": "tokens",
    "mlp": "tokens",
    "experts": "tokens",
    "communication": "tokens",
    "output_head": "sequences",
    "prefill_attention": "prefill",
    "decode_attention": "decode",
}
_ROUTING = "power_law_1.01"
_STATIC_SCALES = ("fp8", "nvfp4")
_BF16_ROLES = ("router", "decay_gates", "index_key", "output_head")


@dataclass(frozen=True, slots=True)
class Call:
    """`count` runs of an op with these labels and this geometry. Its first size is `scale` times the axis."""

    name: str
    part: str
    op: str
    fixed: tuple[tuple[str, str | float], ...]
    count: float = 1
    scale: float = 1
    # Whether the checkpoint stores its activation scales.
    static_scales: bool = False


def call(name: str, part: str, op: str, /, count: float = 1, scale: float = 1, **fixed: str | float) -> Call:
    return Call(name, part, op, tuple(fixed.items()), count, scale)


def gemm_call(name: str, part: str, outputs: int, inputs: int, dtype: str = "bf16", count: float = 1) -> Call:
    return call(name, part, "gemm", count, gemm_dtype=dtype, launch="graph", n=outputs, k=inputs)


def nccl_call(name: str, collective: str, gpus: int, elements: float, count: float = 1) -> Call:
    return call(name, "communication", "nccl", count, elements, nccl_dtype="bf16", collective=collective, num_gpus=gpus)


def stored_dtype(formats: Formats, linear: Linear) -> str:
    if linear.role in _BF16_ROLES:
        return "bf16"
    return (formats.dense_mlps if linear.role.startswith("mlp") else formats.attention) or formats.weights


def _linear_call(deployment: Deployment, linear: Linear, part: str) -> Call:
    dtype = deployment.kernel_dtype(stored_dtype(deployment.formats, linear))
    return replace(
        gemm_call(linear.role, part, linear.outputs, linear.inputs, dtype), static_scales=dtype in _STATIC_SCALES
    )


def mixer_calls(deployment: Deployment, mixer: Mixer) -> Iterator[Call]:
    work = mixer_work(deployment, mixer)
    if not work.includes_projections:
        for linear in mixer.linears(deployment.architecture.hidden, deployment.layout.tp):
            # Decode works on the latent and never expands it.
            part = "prefill_attention" if linear.role == "kv_up" else "projections"
            yield _linear_call(deployment, linear, part)
    for kernel in work.kernels:
        yield Call(kernel.name, kernel.part, kernel.op, tuple(kernel.fixed.items()), kernel.count)


def _experts_call(deployment: Deployment, experts: Experts) -> Call:
    layout, dtype = deployment.layout, deployment.kernel_dtype(deployment.formats.weights)
    if dtype == "mxfp4" and deployment.gpu.supports("fp4"):
        dtype = "w4a8_mxfp4"
    return call(
        "experts", "experts", "moe", scale=layout.attention_dp,
        moe_dtype=dtype, distribution=_ROUTING,
        hidden_size=deployment.architecture.hidden, inter_size=experts.expert.width, matrices=2 + experts.expert.gated,
        topk=experts.topk, num_experts=experts.count, moe_tp_size=layout.expert_tp, moe_ep_size=layout.ep,
    )  # fmt: skip


def compute_calls(deployment: Deployment, layer: Layer) -> Iterator[Call]:
    yield from mixer_calls(deployment, layer.mixer)
    for linear in layer.feed_forward.linears(deployment.architecture.hidden, deployment.layout.tp):
        yield _linear_call(deployment, linear, "mlp")
    if isinstance(layer.feed_forward, Experts):
        yield _experts_call(deployment, layer.feed_forward)


def _communication_calls(deployment: Deployment, layer: Layer) -> Iterator[Call]:
    layout, hidden = deployment.layout, deployment.architecture.hidden
    exchanges = layout.attention_dp > 1 and isinstance(layer.feed_forward, Experts)
    if layout.tp > 1:
        group: dict[str, str | float] = {"allreduce_dtype": "bf16", "launch": "graph", "num_gpus": layout.tp}
        yield call("all_reduce", "communication", "all_reduce", 1 if exchanges else 2, hidden, **group)
        if isinstance(layer.mixer, Attention) and layer.mixer.qk_norm == "across_heads":
            # The heads are spread over GPUs, so the norms' two fp32 sums per token must be reduced as well.
            yield call("qk_norm_all_reduce", "communication", "all_reduce", 1, 4, **group)
    if exchanges:
        for collective in ("all_gather", "reduce_scatter"):
            yield nccl_call(collective, collective, layout.stage_gpus, hidden * layout.attention_dp)


def head_call(deployment: Deployment) -> Call:
    architecture = deployment.architecture
    outputs = share(architecture.vocabulary, deployment.layout.tp)
    return gemm_call("output_head", "output_head", outputs, architecture.hidden)


def forward_calls(deployment: Deployment) -> list[Call]:
    """Every call of a pass through all pipeline stages, equal ones merged."""
    counts: dict[Call, float] = {}
    for layer, layers in deployment.architecture.layers:
        for each in (*compute_calls(deployment, layer), *_communication_calls(deployment, layer)):
            key = replace(each, count=1)
            counts[key] = counts.get(key, 0) + each.count * layers
    calls = [*(replace(each, count=count) for each, count in counts.items()), head_call(deployment)]
    if deployment.layout.tp > 1:
        gather = nccl_call("gather_logits", "all_gather", deployment.layout.tp, deployment.architecture.vocabulary)
        calls.append(replace(gather, part="output_head"))
    return calls
