"""Whole DeepSeek-V4 attention blocks, projections included.

A query sees a short window of tokens, and one entry for every `compress_ratio` earlier ones. At a ratio of 4 (CSA) an
indexer picks `index_topk` of those entries; at 128 (HCA) all are read.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.attention import FULL_WINDOW, causal_pairs
from opcost.features.ops.declaration import LAUNCH_MS, RARELY, Floats, Op, Shape, Terms, Work, compute_ms, memory_ms
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd

_HEAD_DIM = 512
_WINDOW = 128
_INDEXED_RATIO = 4
_INDEX_HEADS = 64
_INDEX_DIM = 128
_OUTPUT_RANK = 1024
_HEADS_PER_OUTPUT_GROUP = 8
# The sparse kernels work on at least this many heads.
_PADDED_HEADS = 64
_BLOCK = ("hidden_size", "q_lora_rank", "index_topk")
# Tables leave these widths out. The two models differ in their heads, which the tables do give.
_BLOCK_WIDTHS = {64: (4096, 1024, 512), 128: (7168, 1536, 1024)}
_BLOCK_COLUMNS: dict[str, float | None] = {
    "num_heads": None,
    "compress_ratio": None,
    "tp_size": 1,
    **dict.fromkeys(_BLOCK, 0.0),
}


def _new_tokens(shape: Shape) -> Floats:
    return np.asarray(shape.get("isl", 1.0))


def _cached_tokens(shape: Shape) -> Floats:
    return np.asarray(shape["kv_len"] - 1 if "kv_len" in shape else shape["prefix"])


def _is_indexed(shape: Shape) -> Floats:
    return np.where(shape["compress_ratio"] == _INDEXED_RATIO, 1.0, 0.0)


def _pairs(shape: Shape, reach: Floats | float) -> Floats:
    return np.asarray(shape["batch_size"] * causal_pairs(_new_tokens(shape), _cached_tokens(shape), reach))


def _attended_pairs(shape: Shape) -> Floats:
    ratio = shape["compress_ratio"]
    reach = np.where(_is_indexed(shape), shape["index_topk"] * ratio, FULL_WINDOW)
    return np.asarray(_pairs(shape, _WINDOW) + _pairs(shape, reach) / ratio)


def _scored_pairs(shape: Shape) -> Floats:
    return _is_indexed(shape) * _pairs(shape, FULL_WINDOW) / _INDEXED_RATIO


def _head_weights(shape: Shape) -> Floats:
    output = _OUTPUT_RANK * (_HEAD_DIM + shape["hidden_size"] / _HEADS_PER_OUTPUT_GROUP)
    return np.asarray(shape["num_heads"] * (shape["q_lora_rank"] * _HEAD_DIM + output))


def _weights(shape: Shape) -> Floats:
    hidden = shape["hidden_size"]
    down = hidden * (shape["q_lora_rank"] + 3 * _HEAD_DIM)
    indexer = hidden * (2 * _HEAD_DIM + 4 * _INDEX_DIM) + shape["q_lora_rank"] * _INDEX_HEADS * _INDEX_DIM
    return np.asarray(down + _head_weights(shape) + _is_indexed(shape) * indexer)


def _cache_bytes(shape: Shape) -> Floats:
    length = _new_tokens(shape) + _cached_tokens(shape)
    entries = length / shape["compress_ratio"]
    read = np.minimum(length, _WINDOW) + np.where(_is_indexed(shape), np.minimum(entries, shape["index_topk"]), entries)
    return np.asarray(shape["batch_size"] * (read * _HEAD_DIM + _is_indexed(shape) * entries * _INDEX_DIM))


class _CompressedModule(Op):
    labels = {"kv_cache_dtype": "fp8", "gemm_type": None}
    dtype_label = "gemm_type"

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        model_heads = rows.num_heads * rows.tp_size
        derived = {}
        for position, column in enumerate(_BLOCK):
            known = model_heads.map({heads: widths[position] for heads, widths in _BLOCK_WIDTHS.items()})
            derived[column] = rows[column].where(rows[column] > 0, known)
        return derived

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        reason = f"num_heads x tp_size names no known model; give the columns {', '.join(_BLOCK)}"
        return rows[list(_BLOCK)].isna().any(axis=1), reason

    def variant(self, shape: Shape) -> tuple[Floats, ...]:
        return (shape["compress_ratio"],)

    def work(self, shape: Shape) -> Work:
        tokens = shape["batch_size"] * _new_tokens(shape)
        dtype = DTYPES[shape["gemm_type"]]
        attention = 4 * _HEAD_DIM * shape["num_heads"] * _attended_pairs(shape)
        scoring = 2 * _INDEX_DIM * _INDEX_HEADS * _scored_pairs(shape)
        moved = _weights(shape) * dtype.weight_bytes + _cache_bytes(shape) + 4 * tokens * shape["hidden_size"]
        return Work(2 * tokens * _weights(shape) + attention + scoring, moved, dtype.pipe)

    def least_work(self, shape: Shape) -> Work:
        tokens = shape["batch_size"] * _new_tokens(shape)
        return Work(2 * tokens * _head_weights(shape), 4 * tokens * shape["hidden_size"], "fp8")

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        tokens = shape["batch_size"] * _new_tokens(shape)
        dtype = DTYPES[shape["gemm_type"]]
        head_flops = 4 * _HEAD_DIM * _attended_pairs(shape)
        return Terms(
            serial={"launches": 15 * LAUNCH_MS, "weights": memory_ms(_weights(shape) * dtype.weight_bytes, gpu)},
            compute={
                "projections": compute_ms(2 * tokens * _weights(shape), gpu, dtype.pipe),
                "attention": compute_ms(head_flops * np.maximum(shape["num_heads"], _PADDED_HEADS), gpu),
                "indexer": compute_ms(2 * _INDEX_DIM * _INDEX_HEADS * _scored_pairs(shape), gpu, "fp8"),
                "cache": memory_ms(_cache_bytes(shape), gpu),
                "one_stream": RARELY * 1e-5 * (_new_tokens(shape) + _cached_tokens(shape)),
                "token_rows": memory_ms(16 * tokens * shape["hidden_size"], gpu),
                "head_rows": memory_ms(8 * _HEAD_DIM * tokens * shape["num_heads"], gpu),
            },
            memory={"host": 5 * LAUNCH_MS},
        )

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        tokens = shape["batch_size"] * _new_tokens(shape)
        length = _new_tokens(shape) + _cached_tokens(shape)
        return {"tokens": tokens, "length": length, "head_rows": tokens * shape["num_heads"]}


class CompressedContextModule(_CompressedModule):
    name = "dsv4_context_module"
    aliases = ("dsv4_csa_context_module", "dsv4_hca_context_module")
    columns = {"batch_size": None, "isl": None, "step": 0, **_BLOCK_COLUMNS}
    sizes = ("batch_size", "isl")
    geometry = ("num_heads", "compress_ratio", *_BLOCK, "prefix")
    smooth_geometry = ("prefix",)

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {**super().derive(rows), "prefix": rows.step}


class CompressedGenerationModule(_CompressedModule):
    name = "dsv4_generation_module"
    aliases = ("dsv4_csa_generation_module", "dsv4_hca_generation_module")
    columns = {"batch_size": None, "step": None, **_BLOCK_COLUMNS}
    sizes = ("batch_size", "kv_len")
    geometry = ("num_heads", "compress_ratio", *_BLOCK)

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {**super().derive(rows), "kv_len": rows.step + 1}
