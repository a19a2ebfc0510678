"""What can run a shape on a device, best first, and whose kernel each one is."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import torch
from torch.nn import functional

from opcost.collect.device import Device
from opcost.collect.shapes import Job
from opcost.collect.timing import Run
from opcost.features.engine_names import NO_ENGINE
from opcost.files.op_tables.collected import PLAIN_PYTORCH

_BLOCK = 128
_INT4_GROUP = 128
_ROUTING_SKEW = 1.01


@dataclass(frozen=True)
class Kernel:
    name: str
    # Makes fresh operands, and returns the call on them.
    prepare: Callable[[Job, Device], Run]
    # An engine's name, NO_ENGINE for a kernel that the engines share, or PLAIN_PYTORCH for one that none would run.
    framework: str = PLAIN_PYTORCH
    version: str = ""


@cache
def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError):  # a build for another CUDA fails in all these ways
        return None


def _linear(job: Job, device: Device) -> Run:
    activations = device.random(job["m"], job["k"])
    weights = device.random(job["n"], job["k"])
    return lambda: functional.linear(activations, weights)


def _fp8_type(device: Device) -> torch.dtype:
    is_mi300 = device.is_rocm and "gfx942" in torch.cuda.get_device_properties(device.handle).gcnArchName
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def _scaled_fp8(job: Job, device: Device, input_scales: torch.Tensor, weight_scales: torch.Tensor) -> Run:
    """The cast of the input is timed too: one pass, as with a checkpoint's stored scales."""
    fp8 = _fp8_type(device)
    activations = device.random(job["m"], job["k"])
    weights = device.random(job["n"], job["k"], dtype=fp8).t()
    return lambda: torch._scaled_mm(activations.to(fp8), weights, input_scales, weight_scales, out_dtype=device.half)


def _fp8(job: Job, device: Device) -> Run:
    scale = torch.ones((), device=device.handle)
    return _scaled_fp8(job, device, scale, scale)


def _fp8_block(job: Job, device: Device) -> Run:
    k_blocks = math.ceil(job["k"] / _BLOCK)
    input_scales = torch.ones(k_blocks, job["m"], device=device.handle).t()
    n_blocks = math.ceil(job["n"] / _BLOCK)
    # PyTorch insists on unpadded strides, while cuBLAS reads as if the blocks along k came in fours.
    padded = torch.ones(n_blocks * 4 * math.ceil(k_blocks / 4), device=device.handle)
    return _scaled_fp8(job, device, input_scales, padded[: n_blocks * k_blocks].view(n_blocks, k_blocks).t())


def _nvfp4(job: Job, device: Device) -> Run:
    def operand(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        pairs = device.random(rows, job["k"] // 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        # One scale for 16 values, in tiles of 128 rows by 4 scales.
        scales = _BLOCK * math.ceil(rows / _BLOCK) * 4 * math.ceil(job["k"] / 64)
        return pairs, torch.ones(scales, device=device.handle).to(torch.float8_e4m3fn)

    activations, input_scales = operand(job["m"])
    weights, weight_scales = operand(job["n"])
    return lambda: torch._scaled_mm(activations, weights.t(), input_scales, weight_scales, out_dtype=device.half)


def _int8(job: Job, device: Device) -> Run:
    # On CUDA this kernel takes no fewer than 17 rows.
    activations = device.random(max(job["m"], 17) if device.kind == "cuda" else job["m"], job["k"])
    weights = device.random(job["n"], job["k"], dtype=torch.int8).t()
    return lambda: torch._int_mm(activations.to(torch.int8), weights)


def _int4(job: Job, device: Device) -> Run:
    activations = device.random(job["m"], job["k"])
    weights = torch._convert_weight_to_int4pack(device.random(job["n"], job["k"] // 2, dtype=torch.uint8), 8)
    scales_and_zeros = device.random(job["k"] // _INT4_GROUP, job["n"], 2)
    return lambda: torch._weight_int4pack_mm(activations, weights, _INT4_GROUP, scales_and_zeros)


GEMM_KERNELS = {
    "bf16": Kernel("torch_linear", _linear, NO_ENGINE),
    "fp8": Kernel("torch_scaled_mm", _fp8, NO_ENGINE),
    "fp8_block": Kernel("torch_scaled_mm_block", _fp8_block),
    "nvfp4": Kernel("torch_scaled_mm_nvfp4", _nvfp4),
    "int8": Kernel("torch_int_mm", _int8),
    "int4": Kernel("torch_int4pack_mm", _int4),
}


def gemm_kernels(job: Job, device: Device) -> Iterator[Kernel]:
    if job.dtype in GEMM_KERNELS:
        yield GEMM_KERNELS[job.dtype]


@dataclass(frozen=True)
class _Experts:
    tokens: torch.Tensor  # (tokens, hidden)
    up: torch.Tensor  # (experts, 2 x width, hidden): gate and up
    down: torch.Tensor  # (experts, hidden, width)
    router_logits: torch.Tensor  # (tokens, experts)
    topk: int

    def route(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's (weights, experts). The tables time this selection too."""
        chosen = self.router_logits.softmax(dim=-1).topk(self.topk)
        return chosen.values, chosen.indices


def _experts(job: Job, device: Device) -> _Experts:
    experts = job["num_experts"]
    width = job["inter_size"] // job["moe_tp_size"]
    generator = torch.Generator().manual_seed(job["num_tokens"])
    # Loads from 1 to most of the tokens, with a density that falls as a power, as in the public tables.
    power = 1 - _ROUTING_SKEW
    highest = max(0.8 * job["num_tokens"], 2)
    loads = (1 + (highest**power - 1) * torch.rand(experts, generator=generator)) ** (1 / power)
    # The top k of these draw k experts in proportion to their loads.
    gumbel = -torch.empty(job["num_tokens"], experts).exponential_(generator=generator).log()
    return _Experts(
        tokens=device.random(job["num_tokens"], job["hidden_size"]),
        up=device.random(experts, 2 * width, job["hidden_size"]),
        down=device.random(experts, job["hidden_size"], width),
        router_logits=(loads.log() + gumbel).to(device.handle),
        topk=job["topk"],
    )


def _triton_experts(job: Job, device: Device) -> Run:
    fused_experts = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe").fused_experts
    layer = _experts(job, device)

    def run() -> object:
        weights, chosen = layer.route()
        return fused_experts(layer.tokens, layer.up, layer.down, weights, chosen.to(torch.int32))

    return run


def _grouped_experts(job: Job, device: Device) -> Run:
    layer = _experts(job, device)
    expert_numbers = torch.arange(job["num_experts"], device=device.handle)

    def run() -> object:
        weights, chosen = layer.route()
        expert_of_row, order = chosen.flatten().sort()
        ends = torch.searchsorted(expert_of_row, expert_numbers, right=True, out_int32=True)
        token_of_row = order // layer.topk
        gate, up = torch._grouped_mm(layer.tokens[token_of_row], layer.up.mT, offs=ends).chunk(2, dim=-1)
        rows = torch._grouped_mm(functional.silu(gate) * up, layer.down.mT, offs=ends)
        weighted = rows * weights.flatten()[order, None].to(rows.dtype)
        return torch.zeros_like(layer.tokens).index_add_(0, token_of_row, weighted)

    return run


def _vllm_prefers_triton(device: Device) -> bool:
    """Elsewhere it runs FlashInfer's experts or AITER's, which only a whole engine sets up."""
    if device.is_rocm:
        settings = importlib.import_module("vllm.envs")
        return not (settings.VLLM_ROCM_USE_AITER and settings.VLLM_ROCM_USE_AITER_MOE)
    return device.sm_version < 90


def expert_kernels(job: Job, device: Device) -> Iterator[Kernel]:
    is_gated = job["matrices"] == 3
    if job.dtype != "bf16" or not is_gated:
        return
    if device.kind == "cuda" and (vllm := optional_module("vllm")):
        owner = ("vllm", vllm.__version__) if _vllm_prefers_triton(device) else ()
        yield Kernel("vllm_triton_experts", _triton_experts, *owner)
    yield Kernel("torch_grouped_mm", _grouped_experts)
