"""Fits kept on disk under a hash of all that they depend on, so that a run refits only what changed."""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

from opcost.features.ops.declaration import Op
from opcost.files.op_tables.rows import label_groups
from opcost.files.op_tables.tables import OpTable
from opcost.models.base import term_matrix, term_names
from opcost.models.model_files import fitted_figures
from opcost.models.training import Recipe, stream_parallel

# What a fit leaves behind, as named files.
Files = dict[str, bytes]
# The modules of `opcost.models` that a fit runs. A test checks the list against a real fit.
FITTING_MODULES = (
    "base",
    "base_fitting",
    "coverage",
    "estimators",
    "grid",
    "local_curves",
    "model_files",
    "range_fitting",
    "ranges",
    "regimes",
    "splits",
    "table_model",
    "training",
    "tree_fitting",
    "trees",
)
_LIBRARIES = ("lightgbm", "numpy", "scikit-learn")
_OP_SETTINGS = (
    "name",
    "revision",
    "sizes",
    "geometry",
    "smooth_geometry",
    "repeats_work_across_sizes",
    "tuned_per_geometry",
    "fallback_kernels",
)
_logger = logging.getLogger(__name__)


@cache
def code_fingerprint(module_name: str) -> str:
    """Of what a module does: comments, docstrings, imports and layout do not count."""
    tree = ast.parse(inspect.getsource(import_module(module_name)))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            statements = node.body if ast.get_docstring(node) is None else node.body[1:]
            node.body = [each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


@cache
def _fitting_code() -> tuple[str, ...]:
    modules = (code_fingerprint(f"opcost.models.{name}") for name in FITTING_MODULES)
    return (*modules, *(metadata.version(name) for name in _LIBRARIES))


def _formula_values(op: Op, table: OpTable) -> Iterable[bytes]:
    """An op's code counts by what it computes for these rows, so an edit to one op refits no other."""
    for _, shape in label_groups(op, table.rows):
        work = op.work(shape)
        terms = term_matrix(op, shape, table.gpu, "terms").values
        limit_ms = op.hardware_limit_ms(shape, table.gpu)
        for values in (terms, work.flops, work.bytes_moved, limit_ms, *op.variant(shape)):
            yield np.asarray(values, dtype=np.float32).tobytes()


def fit_key(table: OpTable, recipe: Recipe, *also: object) -> str:
    """A hash of the rows with their features, the op, the GPU's figures, the settings, the code and `also`."""
    op = table.op
    settings = {
        "op": [getattr(op, name) for name in _OP_SETTINGS],
        "terms": term_names(op, table.gpu),
        "columns": list(table.rows.columns),
        "gpu": fitted_figures(table.gpu),
        "recipe": asdict(recipe)
        | {"settings": recipe.all_settings(), "features": recipe.features.names(op, table.gpu)},
        "code": _fitting_code(),
        "also": also,
    }
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    digest.update(pd.util.hash_pandas_object(table.rows, index=False).to_numpy().tobytes())
    for values in _formula_values(op, table):
        digest.update(values)
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Task:
    key: str
    # Called only if the result is not cached, as its turn comes, so that few tables are in memory at once.
    arguments: Callable[[], tuple[object, ...]]


def _kept(key: str, files: Files | None = None) -> Files | None:
    return files


def cached_fits(
    folder: Path | None, function: Callable[..., Files], tasks: Sequence[Task], title: str, jobs: int
) -> list[Files]:
    """Each task's result. A new one is stored as soon as it is ready, so a killed run resumes."""
    kept = Memory(folder, verbose=0).cache(_kept, ignore=["files"])
    results = {task.key: files for task in tasks if (files := kept(task.key)) is not None}
    to_do = [task for task in tasks if task.key not in results]
    if tasks:
        _logger.info("%s: %d to fit, %d from the cache.", title, len(to_do), len(tasks) - len(to_do))
    if to_do:
        fresh = stream_parallel(function, (task.arguments() for task in to_do), len(to_do), title, jobs)
        for task, files in zip(to_do, fresh, strict=True):
            kept.call(task.key, files)
            results[task.key] = files
    return [results[task.key] for task in tasks]
