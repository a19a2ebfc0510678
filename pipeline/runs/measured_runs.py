"""The public serving measurements, cleaned by stated rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opcost.architectures.loading import load_architecture
from opcost.engines.deployment import Deployment
from opcost.engines.obstacles import obstacle
from opcost.engines.placing import place_model
from opcost.files.gpu_specs import find_gpu
from opcost.spec.deployment import PlacementSpec

# Runs that share an architecture or a lineage are left out together.
_FAMILIES = {
    "llama": "Llama",
    "qwen3.5": "Qwen3.5",
    "qwen3.6": "Qwen3.5",
    "qwen3": "Qwen3",
    "deepseek": "DeepSeek and Kimi",
    "kimi": "DeepSeek and Kimi",
    "glm": "GLM",
    "minimax": "MiniMax",
    "gpt-oss": "gpt-oss",
}
_MODEL_NAMES = {
    "Qwen/Qwen3-235B-A22B-FP8": "Qwen/Qwen3-235B-A22B",
    "deepseek-ai/DeepSeek-V3": "deepseek-ai/DeepSeek-R1",
    "meta-llama/Llama-3.1-8B-Instruct": "meta-llama/Llama-3.1-8B",
    "nvidia/Llama-3.1-8B-Instruct-FP8": "meta-llama/Llama-3.1-8B",
    "nvidia/Qwen3-32B-NVFP4": "Qwen/Qwen3-32B",
    "zhipuai/GLM-5": "zai-org/GLM-5",
}
_BLOCK_SCALED = r"DeepSeek|MiniMax|Qwen3\.5|Qwen3-235B|GLM"
# The runs do not record their cache's dtype. These benchmarks often set fp8 with such weights, so it is assumed.
_WEIGHTS_WITH_FP8_CACHE = ("fp8", "fp8_block", "nvfp4")
_ASSUMED = "kv_cache token_budget max_seqs requests input_len output_len"
_MAX_GPUS = 8
_WORKER_COLUMNS = {
    "num_workers": "workers",
    "tp_size": "tp",
    "pp_size": "pp",
    "attention_dp_size": "attention_dp",
    "moe_ep_size": "ep",
    "batch_size": "batch",
}


def model_family(model: str) -> str:
    return next((family for key, family in _FAMILIES.items() if key in model.lower()), model)


def _weights(raw: pd.DataFrame) -> pd.Series:
    weights = raw.precision.fillna("bf16").replace({"fp4": "nvfp4"})
    block_scaled = raw.model_path.str.contains(_BLOCK_SCALED) | (raw.gemm_quant_mode == "fp8_block")
    weights = weights.mask((weights == "fp8") & block_scaled, "fp8_block")
    return weights.mask(raw.model_path.str.contains("gpt-oss"), "mxfp4")


def _common_columns(raw: pd.DataFrame) -> pd.DataFrame:
    stated = raw.silicon_data_source.str.extract(r"silicon_concurrency=(\d+)")[0].astype(float)
    weights = _weights(raw)
    return pd.DataFrame(
        {
            "model": raw.model_path.replace(_MODEL_NAMES),
            "gpu": raw.system,
            "engine": raw.backend,
            "engine_version": raw.backend_version.fillna(""),
            "weights": weights,
            "kv_cache": np.where(weights.isin(_WEIGHTS_WITH_FP8_CACHE), "fp8", "bf16"),
            "concurrency": stated,
            "input_len": raw.isl,
            "output_len": raw.osl,
            "measured_ttft_ms": raw.silicon_ttft_ms,
            "measured_tpot_ms": raw.silicon_tpot_ms,
            "source_row": raw.index,
            "source": np.where(raw.silicon_data_source.str.contains("gap"), "nvidia", "inferencex"),
            "assumed": _ASSUMED,
        }
    )


def _ep_that_starts(run: Mapping[Any, Any]) -> int:
    """A run did happen. Where its engine refuses the stated slices of the experts, it must have kept them whole."""
    stated = PlacementSpec.of(run)
    spread = replace(stated, ep=stated.tp * stated.attention_dp)
    architecture = load_architecture(stated.model)
    for case in (stated, spread) if architecture.experts else ():
        if not obstacle(Deployment(place_model(architecture, find_gpu(case.gpu), case))):
            return case.ep
    return stated.ep


def clean_aggregated_runs(path: Path) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the runs with prefill and decode together, and the rows left after each rule."""
    raw = pd.read_csv(path)
    runs = _common_columns(raw)
    source = raw.silicon_data_source
    tp = raw.tp_size
    dp = raw.attention_dp_size.fillna(1).replace(0, 1)
    moe_tp = raw.moe_tp_size.fillna(0)
    moe_ep = raw.moe_ep_size.fillna(0)
    concurrency = runs.concurrency.fillna(raw.batch_size * dp)
    dense = raw.model_path.str.contains("Llama-3|Qwen3-32B")
    doubled = ((moe_tp == moe_ep) & (moe_ep > 1)) | ((tp == dp) & (dp > 1))
    speculative = raw.model_path.str.contains("DeepSeek") & source.str.contains(r"2026-03-25\.csv|2026-04-06\.csv")
    rules = {
        "prefill and decode together": raw["mode"] == "agg",
        "GPU count and concurrency agree": (tp * dp <= _MAX_GPUS) & (concurrency == raw.batch_size * dp),
        "the expert layout is possible": dense | (moe_tp * moe_ep == tp * dp),
        "tp x ep not recorded as the GPU count": ~(source.str.contains(r"db-dump|2026-04-06\.csv") & doubled),
        "no unmarked speculative decoding": ~speculative,
    }
    kept = pd.Series(True, index=raw.index)
    left = {"all rows": len(raw)}
    for name, rule in rules.items():
        kept &= rule
        left[name] = int(kept.sum())
    runs = runs.assign(concurrency=concurrency, tp=tp, attention_dp=dp, ep=np.where(dense, 1, moe_ep))[kept]
    runs = runs[~runs[["measured_ttft_ms", "measured_tpot_ms"]].round(2).duplicated()]
    left["first of equal measurements"] = len(runs)
    counts = ["concurrency", "input_len", "output_len", "tp", "attention_dp", "ep"]
    runs = runs.astype(dict.fromkeys(counts, int)).reset_index(drop=True)
    return runs.assign(ep=[_ep_that_starts(run) for run in runs.to_dict("records")]), left


def clean_disaggregated_runs(path: Path) -> pd.DataFrame:
    """The disaggregated runs that say how many workers there were. None is dropped."""
    raw = pd.read_csv(path)
    raw = raw[(raw["mode"] == "disagg") & raw.prefill_num_workers.notna() & raw.decode_num_workers.notna()]
    runs = _common_columns(raw)
    # Beside TensorRT-LLM, InferenceX records the version of Dynamo.
    runs.loc[(runs.source == "inferencex") & (runs.engine == "trtllm"), "engine_version"] = ""
    for pool in ("prefill", "decode"):
        for column, name in _WORKER_COLUMNS.items():
            runs[f"{pool}_{name}"] = raw[f"{pool}_{column}"].fillna(1).replace(0, 1).astype(int)
        layouts = runs.assign(**{name: runs[f"{pool}_{name}"] for name in ("tp", "pp", "ep", "attention_dp")})
        runs[f"{pool}_ep"] = [_ep_that_starts(run) for run in layouts.to_dict("records")]
    slots = runs.decode_batch * runs.decode_attention_dp * runs.decode_workers
    runs["concurrency"] = runs.concurrency.fillna(slots)
    return runs.astype(dict.fromkeys(["concurrency", "input_len", "output_len"], int)).reset_index(drop=True)
