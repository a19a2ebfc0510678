"""One model as the bytes of an `.npz` file: plain arrays, and JSON for the rest. Nothing is pickled."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from opcost.errors import InputError
from opcost.features.ops import OPS
from opcost.models.adaptation import Adaptation
from opcost.models.catalog import Entry
from opcost.models.coverage import Coverage, Regime
from opcost.models.export import MAX_MODEL_BYTES, Export
from opcost.models.local_curves import LocalCurves
from opcost.models.ranges import Ranges
from opcost.models.table_model import TableModel
from opcost.models.trees import trees_from_arrays


def _pack(description: dict[str, Any], arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    text = json.dumps(description, separators=(",", ":")).encode()
    np.savez_compressed(buffer, description=np.frombuffer(text, dtype=np.uint8), **arrays)
    return buffer.getvalue()


def table_model_to_bytes(model: TableModel) -> bytes:
    coverage = model.coverage
    description = {
        "base_kind": model.base_kind,
        "regimes": [asdict(regime) for regime in coverage.regimes],
        "base_parameters": model.base_parameters.tolist(),
        "knots": {name: knots.astype(int).tolist() for name, knots in model.knots.items()},
        "limit_share": (np.floor(model.limit_share * 1e4) / 1e4).tolist(),
        "monotone": model.monotone,
        "lowest": coverage.lowest.tolist(),
        "highest": coverage.highest.tolist(),
        "ranges": asdict(model.ranges),
    }
    # Columns compress far better than rows.
    geometries = np.vstack([coverage.geometry_regime, coverage.geometries.T]).astype(np.int64, order="C")
    fitted = {name: array for part in (model.trees, model.curves) if part for name, array in vars(part).items()}
    return _pack(description, {"geometries": geometries, **fitted})


def adaptation_to_bytes(model: Adaptation) -> bytes:
    values = {field.name: getattr(model, field.name) for field in fields(model) if field.name != "op"}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return _pack({name: value for name, value in values.items() if name not in arrays}, arrays)


def model_from_bytes(content: bytes, entry: Entry, export: Export) -> TableModel | Adaptation:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            if sum(member.file_size for member in file.zip.infolist()) > MAX_MODEL_BYTES:
                raise ValueError("it unpacks to more than the limit")
            arrays = dict(file)
        description = json.loads(arrays.pop("description").tobytes())
        if entry.kind == "adaptation":
            return Adaptation(op=OPS[entry.op], **description, **arrays)
        return _table_model(description, arrays, entry, export)
    except (ValueError, KeyError, TypeError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{export.origin}: the {entry.op} model of {entry.gpu} is damaged ({error}).") from error


def _table_model(description: dict[str, Any], arrays: dict[str, Any], entry: Entry, export: Export) -> TableModel:
    coverage = Coverage(
        OPS[entry.op],
        [Regime(regime["labels"], tuple(regime["kernels"]), regime["rows"]) for regime in description["regimes"]],
        arrays["geometries"][1:].T.astype(float),
        arrays["geometries"][0],
        np.array(description["lowest"], dtype=float),
        np.array(description["highest"], dtype=float),
    )
    return TableModel(
        gpu=export.gpus[entry.gpu],
        coverage=coverage,
        base_kind=description["base_kind"],
        base_parameters=np.array(description["base_parameters"], dtype=float),
        trees=trees_from_arrays(arrays),
        curves=LocalCurves(arrays["curve_sizes"], arrays["curve_levels"]) if "curve_sizes" in arrays else None,
        knots={name: np.array(knots, dtype=float) for name, knots in description["knots"].items()},
        limit_share=np.array(description["limit_share"]),
        monotone=description["monotone"],
        ranges=Ranges(**description["ranges"]),
    )
