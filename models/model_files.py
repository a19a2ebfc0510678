"""A table's model as the bytes of an `.npz` file: plain arrays, and JSON for the rest. Nothing is pickled."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Op
from opcost.hardware.gpus import Gpu
from opcost.models.base import term_names
from opcost.models.coverage import Coverage, Regime
from opcost.models.local_curves import LocalCurves
from opcost.models.ranges import Ranges
from opcost.models.table_model import TableModel
from opcost.models.trees import trees_from_arrays

Arrays = Mapping[str, NDArray[Any]]
_FITTED_FIGURES = (
    "mem_bw_gb_s",
    "bf16_tflops",
    "fp8_tflops",
    "fp4_tflops",
    "int8_tops",
    "sm_count",
    "l2_mb",
    "intra_node_gb_s",
    "inter_node_gb_s",
    "gpus_per_node",
)


def fitted_figures(gpu: Gpu) -> dict[str, float]:
    """The figures that ops' formulas read. A model keeps its own copy, since its weights go with them."""
    return {name: float(getattr(gpu, name)) for name in _FITTED_FIGURES}


def formulas(op: Op, gpu: Gpu) -> dict[str, object]:
    """What a stored model must say so that a later release evaluates the same terms."""
    return {"revision": op.revision, "terms": term_names(op, gpu)}


def pack(description: Mapping[str, object], arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    text = json.dumps(description, separators=(",", ":")).encode()
    members: dict[str, Any] = {"description": np.frombuffer(text, dtype=np.uint8), **arrays}
    np.savez_compressed(buffer, **members)
    return buffer.getvalue()


def table_model_to_bytes(model: TableModel) -> bytes:
    coverage = model.coverage
    description = {
        **formulas(model.op, model.gpu),
        "features": model.feature_names,
        "gpu": fitted_figures(model.gpu),
        "base_kind": model.base_kind,
        "regimes": [asdict(regime) for regime in coverage.regimes],
        "base_parameters": model.base_parameters.tolist(),
        "knots": {name: knots.astype(int).tolist() for name, knots in model.knots.items()},
        "filling_knots": model.filling_knots.astype(int).tolist(),
        "limit_share": (np.floor(model.limit_share * 1e4) / 1e4).tolist(),
        "monotone": model.monotone,
        "lowest": coverage.lowest.tolist(),
        "highest": coverage.highest.tolist(),
        "ranges": asdict(model.ranges),
    }
    # Columns compress far better than rows.
    geometries = np.vstack([coverage.geometry_regime, coverage.geometries.T]).astype(np.int64, order="C")
    fitted = {name: array for part in (model.trees, model.curves) if part for name, array in vars(part).items()}
    return pack(description, {"geometries": geometries, **fitted})


def table_model_from(description: Mapping[str, Any], arrays: Arrays, op: Op, gpu: Gpu) -> TableModel:
    """`op` is the revision that the model was fitted with. `gpu` supplies the figures that the file lacks."""
    coverage = Coverage(
        op,
        [Regime(regime["labels"], tuple(regime["kernels"]), regime["rows"]) for regime in description["regimes"]],
        arrays["geometries"][1:].T.astype(float),
        arrays["geometries"][0],
        np.array(description["lowest"], dtype=float),
        np.array(description["highest"], dtype=float),
    )
    return TableModel(
        gpu=replace(gpu, **description["gpu"]),
        coverage=coverage,
        base_kind=description["base_kind"],
        base_parameters=np.array(description["base_parameters"], dtype=float),
        feature_names=tuple(description["features"]),
        trees=trees_from_arrays(arrays),
        curves=LocalCurves(arrays["curve_sizes"], arrays["curve_levels"]) if "curve_sizes" in arrays else None,
        knots={name: np.array(knots, dtype=float) for name, knots in description["knots"].items()},
        filling_knots=np.array(description["filling_knots"], dtype=float),
        limit_share=np.array(description["limit_share"]),
        monotone=description["monotone"],
        ranges=Ranges(**description["ranges"]),
    )
