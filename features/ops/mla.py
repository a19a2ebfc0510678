"""The core kernels of multi-head latent attention, in DeepSeek's geometry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.attention import (
    cache_element_bytes,
    causal_pairs,
    decode_terms,
    on_fastest_pipe,
    prefill_features,
    prefill_terms,
)
from opcost.features.ops.declaration import (
    LAUNCH_MS,
    RARELY,
    Floats,
    Op,
    Shape,
    Terms,
    Work,
    compute_ms,
    memory_ms,
    streamed,
    wave_fill,
)
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd

LATENT_DIM = 512
ROPE_DIM = 64
NOPE_DIM = 128
VALUE_DIM = 128
CACHED_DIM = LATENT_DIM + ROPE_DIM
EXPANDED_FLOPS_PER_PAIR = 2 * (NOPE_DIM + ROPE_DIM + VALUE_DIM)
ABSORBED_FLOPS_PER_PAIR = 2 * (CACHED_DIM + LATENT_DIM)
_HEADS_PER_TILE = 64


class MlaContext(Op):
    name = "mla_context"
    aliases = ("context_mla",)
    columns = {"batch_size": None, "isl": None, "num_heads": None, "step": 0}
    labels = {"kv_cache_dtype": None, "form": "expanded"}
    dtype_label = "kv_cache_dtype"
    sizes = ("batch_size", "isl")
    geometry = ("num_heads", "prefix")
    repeats_work_across_sizes = True

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        absorbed = (rows.engine == "sglang") & rows.kernel.isin(["flash_attention", "triton"])
        return {"prefix": rows.step, "form": np.where(absorbed, "absorbed", rows.form)}

    def _flops_per_pair(self, shape: Shape) -> int:
        return ABSORBED_FLOPS_PER_PAIR if shape["form"] == "absorbed" else EXPANDED_FLOPS_PER_PAIR

    def work(self, shape: Shape) -> Work:
        batch = shape["batch_size"]
        tokens = shape["isl"]
        heads = shape["num_heads"]
        flops = self._flops_per_pair(shape) * batch * heads * causal_pairs(tokens, shape["prefix"])
        return Work(flops, batch * tokens * (1280 * heads + CACHED_DIM * cache_element_bytes(shape)))

    def least_work(self, shape: Shape) -> Work:
        return on_fastest_pipe(self.work(shape), shape)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        return prefill_terms(shape, gpu, self.work(shape), self._flops_per_pair(shape))

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        return prefill_features(shape, gpu)


class MlaGeneration(Op):
    name = "mla_generation"
    aliases = ("generation_mla",)
    columns = {"batch_size": None, "step": None, "num_heads": None}
    labels = {"kv_cache_dtype": None}
    dtype_label = "kv_cache_dtype"
    sizes = ("batch_size", "kv_len")
    geometry = ("num_heads",)
    fallback_kernels = ("triton",)
    repeats_work_across_sizes = True

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {"kv_len": rows.step + 1}

    def _cache_bytes(self, shape: Shape) -> Floats:
        return np.asarray(CACHED_DIM * shape["batch_size"] * shape["kv_len"] * cache_element_bytes(shape))

    def work(self, shape: Shape) -> Work:
        query_bytes = ABSORBED_FLOPS_PER_PAIR * shape["batch_size"] * shape["num_heads"]
        return Work(query_bytes * shape["kv_len"], self._cache_bytes(shape) + query_bytes)

    def least_work(self, shape: Shape) -> Work:
        return on_fastest_pipe(self.work(shape), shape)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        return decode_terms(shape, gpu, self.work(shape), self._cache_bytes(shape), kv_heads=1)

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        tiles = shape["batch_size"] * np.ceil(shape["num_heads"] / _HEADS_PER_TILE)
        head_rows = shape["batch_size"] * shape["num_heads"]
        return {"head_rows": head_rows, "wave_fill": wave_fill(tiles, gpu)}


class MlaBmm(Op):
    """The per-head multiplication before (`pre`) or after (`post`) absorbed decode."""

    name = "mla_bmm"
    aliases = ("mla_gen_pre", "mla_gen_post")
    columns = {"num_tokens": None, "num_heads": None}
    labels = {"bmm_dtype": None, "part": ""}
    dtype_label = "bmm_dtype"
    sizes = ("num_tokens",)
    geometry = ("num_heads",)
    parts = ("pre", "post")
    fallback_kernels = ("dequant",)

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        named = [rows.op_name.str.endswith(part) for part in self.parts]
        return {"part": np.select(named, self.parts, rows.part)}

    def work(self, shape: Shape) -> Work:
        dtype = DTYPES[shape["bmm_dtype"]]
        weights = NOPE_DIM * LATENT_DIM * shape["num_heads"]
        activations = 2 * (NOPE_DIM + LATENT_DIM) * shape["num_tokens"] * shape["num_heads"]
        return Work(2 * shape["num_tokens"] * weights, weights * dtype.weight_bytes + activations, dtype.pipe)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        work = self.work(shape)
        return Terms(
            serial={
                "launch": LAUNCH_MS,
                "per_head": RARELY * memory_ms(2 * NOPE_DIM * LATENT_DIM * shape["num_heads"], gpu),
            },
            compute={"flops": compute_ms(work.flops, gpu, work.pipe)},
            memory=streamed("operands", work.bytes_moved, gpu),
        )
