"""A model placed on GPUs: its layout, and the number format of each part."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.architectures.layers import Architecture, Attention, GatedDeltaNet, share
from opcost.errors import InputError
from opcost.estimate.cases import CACHE_DTYPES, WEIGHT_DTYPES, DeploymentCase, check_count, checked_dtype
from opcost.features.dtypes import DTYPES
from opcost.features.engines import engine_name
from opcost.features.gpus import Gpu
from opcost.models.catalog import Source

MAX_WAYS = 4096
_FOUR_BIT = ("nvfp4", "mxfp4", "int4")
# Checkpoints in these formats usually ship scales for an fp8 cache, which the engines then use.
_FP8_CACHE_WEIGHTS = ("fp8", "nvfp4")


@dataclass(frozen=True, slots=True)
class Layout:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    attention_dp: int = 1

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.attention_dp

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def expert_tp(self) -> int:
        return self.stage_gpus // self.ep


@dataclass(frozen=True, slots=True, kw_only=True)
class Formats:
    """The dtype in which each part's weights are stored."""

    weights: str = "bf16"
    attention: str | None = None
    dense_mlps: str | None = None
    kv_cache: str = "bf16"

    @property
    def cache_element_bytes(self) -> float:
        return DTYPES[self.kv_cache].weight_bytes


@dataclass(frozen=True, eq=False)
class Deployment:
    architecture: Architecture
    source: Source
    layout: Layout
    formats: Formats
    notes: tuple[str, ...] = ()
    # What an engine's start-up log showed beyond our own figure for the cache pool.
    pool_correction_bytes: float = 0

    @property
    def gpu(self) -> Gpu:
        return self.source.gpu

    @property
    def stage_share(self) -> float:
        """The share of layers on the fullest pipeline stage."""
        layers = self.architecture.layer_count
        return share(layers, self.layout.pp) / layers

    def kernel_dtype(self, stored: str) -> str:
        """Without the matching unit, a kernel widens the weights to bf16 as it reads them."""
        if self.gpu.supports(DTYPES[stored].pipe):
            return stored
        return "int4" if stored in _FOUR_BIT else "int8_wo"


def check_tensor_parallel(architecture: Architecture, tp: int) -> None:
    for layer, _ in architecture.layers:
        mixer = layer.mixer
        if mixer.heads % tp:
            raise InputError(f"tp is {tp}; it must divide the model's {mixer.heads} attention heads.")
        if isinstance(mixer, Attention) and mixer.kv_heads % tp and tp % mixer.kv_heads:
            raise InputError(f"tp is {tp}; it must divide the model's {mixer.kv_heads} KV heads, or be a multiple.")
        if isinstance(mixer, GatedDeltaNet) and mixer.key_heads % tp:
            raise InputError(f"tp is {tp}; it must divide the model's {mixer.key_heads} linear-attention key heads.")


def check_pipeline(architecture: Architecture, pp: int) -> None:
    if pp > architecture.layer_count:
        raise InputError(f"pp is {pp}; the model has only {architecture.layer_count} layers.")


def check_layout(architecture: Architecture, layout: Layout) -> None:
    for name in ("tp", "pp", "ep", "attention_dp"):
        check_count(name, getattr(layout, name), MAX_WAYS)
    check_tensor_parallel(architecture, layout.tp)
    check_pipeline(architecture, layout.pp)
    experts = architecture.experts
    if layout.ep > 1 and experts is None:
        raise InputError(f"ep is {layout.ep}, but {architecture.name} has no experts, so it must be 1.")
    if layout.stage_gpus % layout.ep:
        raise InputError(f"ep is {layout.ep}; it must divide tp x attention_dp = {layout.stage_gpus}.")
    if experts and experts.count % layout.ep:
        raise InputError(f"ep is {layout.ep}; it must divide the model's {experts.count} experts.")


def check_length(architecture: Architecture, name: str, tokens: int) -> None:
    if tokens > architecture.max_positions:
        raise InputError(f"{name} is {tokens:,} tokens; the model's limit is {architecture.max_positions:,}.")


def choose_formats(architecture: Architecture, gpu: Gpu, case: DeploymentCase, notes: list[str]) -> Formats:
    checkpoint = architecture.quantization
    weights = checked_dtype("weights", case.weights or checkpoint.weights, WEIGHT_DTYPES)
    attention, dense_mlps = checkpoint.attention, checkpoint.dense_mlps
    if weights != checkpoint.weights:
        attention, dense_mlps = not (architecture.experts and weights in _FOUR_BIT), True
        if not attention:
            notes.append(f"attention weights stay in bf16, as in most {weights} checkpoints of MoE models.")
    if not gpu.supports(DTYPES[weights].pipe):
        notes.append(f"{gpu.name} has no {DTYPES[weights].pipe} unit: {weights} runs weight-only, in bf16 arithmetic.")
    kv_cache = case.kv_cache or checkpoint.kv_cache
    if kv_cache is None and weights in _FP8_CACHE_WEIGHTS and gpu.supports("fp8"):
        kv_cache = "fp8"
        notes.append(f"assumed an fp8 KV cache, as is usual with {weights} weights. Choose with --kv-cache.")
    return Formats(
        weights=weights,
        attention=weights if attention else "bf16",
        dense_mlps=weights if dense_mlps else "bf16",
        kv_cache=checked_dtype("kv_cache", kv_cache or "bf16", CACHE_DTYPES),
    )


def deploy(architecture: Architecture, gpu: Gpu, case: DeploymentCase) -> Deployment:
    layout, notes = Layout(case.tp, case.pp, case.ep, case.attention_dp), list(architecture.assumptions)
    check_layout(architecture, layout)
    source = Source(gpu, engine_name(case.engine), (case.engine_version or "").strip().lower().removeprefix("v"))
    formats = choose_formats(architecture, gpu, case, notes)
    if layout.pp > 1 or layout.attention_dp > 1:
        notes.append("no body of measured runs validates pipeline or attention-data parallelism.")
    return Deployment(architecture, source, layout, formats, tuple(notes))
