"""Causal attention over a paged cache, without its projections."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.engine_names import is_before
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

# Full attention is stored as a window that no sequence reaches.
FULL_WINDOW = float(2**26)
_QUERY_TILE = 128


def causal_pairs(
    new_tokens: Floats, cached_tokens: Floats | float = 0.0, window: Floats | float = FULL_WINDOW
) -> Floats:
    """Query-key pairs of one sequence, each query seeing at most `window` keys."""

    def from_start(tokens: Floats | float) -> Floats:
        reach = np.minimum(tokens, window)
        return np.asarray(reach * tokens - reach * (reach - 1) / 2)

    return np.asarray(from_start(new_tokens + cached_tokens) - from_start(cached_tokens))


def cache_element_bytes(shape: Shape) -> float:
    return DTYPES[shape["kv_cache_dtype"]].weight_bytes


def on_fastest_pipe(work: Work, shape: Shape) -> Work:
    """With an fp8 cache, kernels often use fp8 arithmetic whatever their label says."""
    return replace(work, pipe="fp8") if cache_element_bytes(shape) < 2 else work


def prefill_terms(
    shape: Shape, gpu: Gpu, work: Work, flops_per_pair: Floats | float, window: Floats | float = FULL_WINDOW
) -> Terms:
    """Costs that all tiled prefill kernels share."""
    tokens = shape["isl"]
    head_rows = shape["batch_size"] * shape["num_heads"]
    span = np.minimum(tokens + shape["prefix"], window)
    tile_flops = flops_per_pair * _QUERY_TILE
    padded_tokens = (tokens**6 + _QUERY_TILE**6) ** (1 / 6)
    return Terms(
        serial={
            "launch": 3 * LAUNCH_MS,
            "longest_tile": 0.5 * compute_ms(tile_flops * span * gpu.sm_count, gpu),
            "per_head": 0.1 * compute_ms(tile_flops * _QUERY_TILE * head_rows, gpu),
            "per_tile": 0.3 * compute_ms(tile_flops * head_rows * padded_tokens, gpu),
            "per_sequence": RARELY * 1e-3 * shape["batch_size"],
            "per_token": RARELY * 1e-5 * shape["batch_size"] * tokens,
            "prepare": 0.5 * memory_ms(work.bytes_moved, gpu),
        },
        compute={
            "flops": 1.1 * compute_ms(work.flops, gpu, work.pipe),
            "diagonal_tiles": compute_ms(tile_flops * head_rows * padded_tokens, gpu),
        },
        memory=streamed("operands", 0.5 * work.bytes_moved, gpu),
    )


def prefill_features(shape: Shape, gpu: Gpu) -> dict[str, Floats]:
    head_rows = shape["batch_size"] * shape["num_heads"]
    tiles = head_rows * np.ceil(shape["isl"] / _QUERY_TILE)
    tokens = shape["batch_size"] * shape["isl"]
    return {"tokens": tokens, "head_rows": head_rows, "tiles": tiles, "wave_fill": wave_fill(tiles, gpu)}


def decode_terms(shape: Shape, gpu: Gpu, work: Work, cache_bytes: Floats, kv_heads: Floats | float) -> Terms:
    """Costs that all split-KV decode kernels share."""
    batch = shape["batch_size"]
    heads = shape["num_heads"]
    streams = batch * kv_heads
    stream_bytes = cache_bytes / streams
    return Terms(
        serial={
            "launch": 2.5 * LAUNCH_MS,
            "per_kv_head": 1e-3 * streams / gpu.sm_count,
            "per_head": 1e-4 * batch * heads / gpu.sm_count,
            "split_setup": LAUNCH_MS * stream_bytes / (stream_bytes + 2**16),
            "ramp_up": LAUNCH_MS * cache_bytes / (cache_bytes + 2**24),
        },
        compute={
            "flops": compute_ms(work.flops, gpu),
            "one_stream": RARELY * memory_ms(stream_bytes * gpu.sm_count, gpu) / 4,
            "short_stream": RARELY * memory_ms(np.minimum(stream_bytes, 2**20) * gpu.sm_count, gpu),
            "tile_steps": RARELY * 1e-5 * streams * shape["kv_len"] / gpu.sm_count,
        },
        memory={**streamed("cache", cache_bytes, gpu), "queries": memory_ms(work.bytes_moved - cache_bytes, gpu)},
    )


class _Attention(Op):
    dtype_label = "kv_cache_dtype"
    fallback_kernels = ("triton",)
    repeats_work_across_sizes = True

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {"window": np.where(rows.window_size > 0, rows.window_size, FULL_WINDOW)}

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        return rows.num_key_value_heads > rows.num_heads, "num_key_value_heads exceeds num_heads"

    def variant(self, shape: Shape) -> tuple[Floats, ...]:
        ungrouped = shape["num_heads"] == shape["num_key_value_heads"]
        return shape["head_dim"], shape["window"], np.asarray(ungrouped, dtype=float)

    def least_work(self, shape: Shape) -> Work:
        return on_fastest_pipe(self.work(shape), shape)


_HEAD_COLUMNS = {"num_heads": None, "num_key_value_heads": None, "head_dim": None, "window_size": 0.0}
_HEAD_GEOMETRY = ("num_heads", "num_key_value_heads", "head_dim", "window")


class ContextAttention(_Attention):
    name = "context_attention"
    aliases = ("prefill_attention",)
    columns = {"batch_size": None, "isl": None, **_HEAD_COLUMNS, "step": 0}
    labels = {"kv_cache_dtype": None, "attn_dtype": "bf16"}
    sizes = ("batch_size", "isl")
    geometry = (*_HEAD_GEOMETRY, "prefix")

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {**super().derive(rows), "prefix": rows.step}

    def work(self, shape: Shape) -> Work:
        batch = shape["batch_size"]
        tokens = shape["isl"]
        heads = shape["num_heads"]
        width = shape["head_dim"]
        kv_heads = shape["num_key_value_heads"]
        cached = cache_element_bytes(shape)
        flops = 4 * batch * heads * width * causal_pairs(tokens, shape["prefix"], shape["window"])
        per_token = 4 * heads + 4 * kv_heads + 2 * kv_heads * cached
        prefix_read = 2 * kv_heads * cached * np.minimum(shape["prefix"], shape["window"])
        return Work(flops, batch * width * (tokens * per_token + prefix_read), DTYPES[shape["attn_dtype"]].pipe)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        terms = prefill_terms(shape, gpu, self.work(shape), 4 * shape["head_dim"], shape["window"])
        kv_rows = shape["batch_size"] * shape["num_key_value_heads"] * shape["head_dim"]
        terms.serial["cache_write"] = memory_ms(2 * kv_rows * shape["isl"], gpu)
        terms.serial["per_kv_head"] = 0.3 * memory_ms(kv_rows * _QUERY_TILE, gpu)
        return terms

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        return {
            **prefill_features(shape, gpu),
            "group_size": shape["num_heads"] / shape["num_key_value_heads"],
            "kv_rows": shape["batch_size"] * shape["num_key_value_heads"],
        }


class GenerationAttention(_Attention):
    name = "generation_attention"
    aliases = ("decode_attention",)
    columns = {"batch_size": None, "step": None, **_HEAD_COLUMNS}
    labels = {"kv_cache_dtype": None}
    sizes = ("batch_size", "kv_len")
    geometry = _HEAD_GEOMETRY

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        # vLLM's benchmark left the new token out of the cache before 0.24.
        omits_new_token = (rows.engine == "vllm") & rows.version.map(lambda version: is_before(version, "0.24"))
        kv_len = np.where(omits_new_token, rows.step, rows.step + 1)
        return {**super().derive(rows), "kv_len": np.maximum(kv_len, 1)}

    def variant(self, shape: Shape) -> tuple[Floats, ...]:
        # Tensor-core decode kernels take at most 32 query heads per KV head.
        too_many = shape["num_heads"] > 32 * shape["num_key_value_heads"]
        return *super().variant(shape), np.asarray(too_many, dtype=float)

    def _cache_bytes(self, shape: Shape) -> Floats:
        per_token = 2 * shape["num_key_value_heads"] * shape["head_dim"] * cache_element_bytes(shape)
        return np.asarray(shape["batch_size"] * np.minimum(shape["kv_len"], shape["window"]) * per_token)

    def work(self, shape: Shape) -> Work:
        query_bytes = 4 * shape["batch_size"] * shape["num_heads"] * shape["head_dim"]
        return Work(query_bytes * np.minimum(shape["kv_len"], shape["window"]), self._cache_bytes(shape) + query_bytes)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        read = {**shape, "kv_len": np.minimum(shape["kv_len"], shape["window"])}
        cache_bytes = self._cache_bytes(shape)
        terms = decode_terms(read, gpu, self.work(shape), cache_bytes, shape["num_key_value_heads"])
        # A kernel holds only so many query heads per block, and reads the cache again for the rest.
        group = shape["num_heads"] / shape["num_key_value_heads"]
        terms.memory["reread"] = 0.2 * memory_ms(cache_bytes * (np.ceil(group / 16) - 1), gpu)
        terms.compute["per_query_head"] = 0.01 * memory_ms(cache_bytes * group, gpu)
        # Splitting a long stream across SMs stops at some count, and then its length shows again.
        terms.serial["unsplit_stream"] = 1e-6 * np.minimum(read["kv_len"], 4096)
        # Some windowed kernels still walk the pages outside the window.
        terms.serial["skipped_pages"] = 1e-3 * memory_ms(cache_bytes * (shape["kv_len"] / read["kv_len"] - 1), gpu)
        return terms

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        streams = shape["batch_size"] * shape["num_key_value_heads"]
        return {
            "streams": streams,
            "head_rows": shape["batch_size"] * shape["num_heads"],
            "group_size": shape["num_heads"] / shape["num_key_value_heads"],
            "wave_fill": wave_fill(streams, gpu),
            "cached_rows": streams * shape["kv_len"],
        }
