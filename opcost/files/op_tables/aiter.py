"""The times of AMD's tuned kernels, as AITER keeps them under `aiter/configs` and as its tuners write them."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pandas as pd

from opcost.features.dtypes import dtype_name
from opcost.files.sheet import Sheet, header_key
from opcost.hardware.gpus import Gpu

_FILE_NAME = re.compile(r"tuned_(batched_)?(gemm|fmoe)|asm_a8w8_gemm")
_GPUS_BY_COMPUTE_UNITS = {256: "mi355x", 304: "mi300x"}
# The first that is part of a file's name.
_DTYPES_BY_NAME = {"a4w4": "w4a4_mxfp4", "a8w8_blockscale": "fp8_block", "a8w8": "int8", "bf16": "bf16"}
_SIZES = {
    "gemm": {"m": "m", "n": "n", "k": "k"},
    "moe": {
        "token": "num_tokens",
        "model_dim": "hidden_size",
        "inter_dim": "inter_size",
        "expert": "num_experts",
        "topk": "topk",
    },
}
_OTHER_COLUMNS = ("cu_num", "us", "b", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1")
_COLUMNS = {name: name for name in (*_SIZES["gemm"], *_SIZES["moe"], *_OTHER_COLUMNS)}
_BY_ACTIVATIONS = {"bf16": "mxfp4", "fp8": "w4a8_mxfp4"}


def is_aiter_table(sheet: Sheet) -> bool:
    keys = set(map(header_key, sheet.cells.columns))
    is_named = _FILE_NAME.search(PurePath(sheet.origin).name.lower()) and "op_name" not in keys
    return any(keys >= sizes.keys() for sizes in _SIZES.values()) and bool("cu_num" in keys or is_named)


def _dtypes(sheet: Sheet, headers: dict[str, str]) -> pd.Series:
    """Blank where neither the columns nor the file's name tell."""
    name = PurePath(sheet.origin).name.lower()
    named = next((dtype for part, dtype in _DTYPES_BY_NAME.items() if part in name), "")
    if named in ("w4a4_mxfp4", "fp8_block"):
        return sheet.labels(None, str, named)
    weights = sheet.labels(headers.get("q_dtype_w") or (None if named else headers.get("dtype")), dtype_name, named)
    is_blocked = sheet.labels(headers.get("q_type"), str.lower).str.endswith("x128")
    widened = sheet.labels(headers.get("q_dtype_a"), dtype_name).map(_BY_ACTIVATIONS)
    weights = weights.mask(is_blocked & (weights == "fp8"), "fp8_block")
    return weights.mask((weights == "w4a4_mxfp4") & widened.notna(), widened)


def _devices(sheet: Sheet, header: str | None, given: Gpu | None) -> pd.Series:
    """Rows name their GPU only by its compute units, which an MI325X shares with an MI300X."""
    if header is None:
        return sheet.labels(None, str, given.name if given else "")
    known = _GPUS_BY_COMPUTE_UNITS | ({int(given.sm_count): given.name} if given else {})
    return pd.Series(sheet.numbers(header, whole=True), index=sheet.cells.index).map(known).fillna("")


def in_our_columns(sheet: Sheet, given_gpu: Gpu | None) -> Sheet:
    """Row for row. Those that cannot be used get an `op_name` that says why, and so count as not modelled."""
    headers = sheet.headers(_COLUMNS)
    op_name = next(name for name, sizes in _SIZES.items() if headers.keys() >= sizes.keys())
    devices = _devices(sheet, headers.get("cu_num"), given_gpu)
    names = pd.Series("batched_gemm" if "b" in headers else op_name, index=sheet.cells.index)
    names = names.mask(sheet.labels(headers.get("use_g1u1"), str).isin(("0", "False")), "ungated_moe")
    cells = pd.DataFrame(
        {
            "op_name": names.mask(devices == "", f"{op_name}_on_an_unknown_gpu"),
            "device": devices,
            "dtype": _dtypes(sheet, headers),
            **{ours: sheet.cells[headers[theirs]] for theirs, ours in _SIZES[op_name].items()},
        }
    )
    times = sheet.cells[headers["us"]] if "us" in headers else pd.Series(np.nan, index=cells.index)
    # A tuner that found no kernel writes -1 or inf.
    cells["latency_us"] = times.mask(times.astype("str").str.strip().str.fullmatch(r"-1(\.0*)?|inf"))
    return replace(sheet, cells=cells)
