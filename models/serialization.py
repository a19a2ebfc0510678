"""Open either kind of stored model, with the formulas that it was fitted with."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import fields

import numpy as np

from opcost.errors import InputError
from opcost.features.ops.revisions import op_at
from opcost.files.gpu_specs import find_gpu
from opcost.models.adaptation import Adaptation
from opcost.models.catalog import Entry
from opcost.models.export import MAX_MODEL_BYTES, Export, newer_release
from opcost.models.model_files import formulas, pack, table_model_from
from opcost.models.table_model import TableModel
from opcost.models.upgrade import upgraded_model


def adaptation_to_bytes(model: Adaptation) -> bytes:
    values = {field.name: getattr(model, field.name) for field in fields(model) if field.name != "op"}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in values.items() if name not in arrays}
    # Terms have the same names on every GPU.
    return pack(formulas(model.op, find_gpu("h100")) | plain, arrays)


def model_from_bytes(content: bytes, entry: Entry, export: Export) -> TableModel | Adaptation:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            if sum(member.file_size for member in file.zip.infolist()) > MAX_MODEL_BYTES:
                raise ValueError("it unpacks to more than the limit")
            arrays = dict(file)
        description = upgraded_model(json.loads(arrays.pop("description").tobytes()), entry.op)
        revision = description.pop("revision")
        op = op_at(entry.op, revision)
        if op is None:
            raise newer_release(export.origin, f"its {entry.op} model has revision {revision} of that op's formulas")
        op = op.with_terms(description.pop("terms"))
        if entry.kind == "adaptation":
            return Adaptation(op=op, **description, **arrays)
        gpu = export.first_gpus.get(entry.gpu, export.gpus[entry.gpu])
        return table_model_from(description, arrays, op, gpu)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{export.origin}: the {entry.op} model of {entry.gpu} is damaged ({error}).") from error
