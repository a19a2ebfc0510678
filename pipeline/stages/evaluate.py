"""Stage `evaluate`: errors on hidden rows for each split and model, and with each GPU left out."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opcost.features.engines import version_position
from opcost.features.op_rows import label_groups
from opcost.features.tables import Table
from opcost.models.adaptation_fitting import adapt_table
from opcost.models.bank import OpBank
from opcost.models.catalog import Source
from opcost.models.export import Export, read_export
from opcost.models.ranges import Latency
from opcost.models.splits import hidden_rows
from opcost.models.training import Recipe, error_summary, fit_with_ranges, run_parallel, scored_sample
from opcost.pipeline.backends import joblib_backend
from opcost.pipeline.config import Config, Evaluation
from opcost.pipeline.stages.train import recipe_from
from opcost.pipeline.workspace import TableFile, Workspace, read_index, read_json

_MIN_ROWS = 20
_TRANSFER_OPS = ("gemm", "context_attention", "generation_attention")
_TRANSFER_ROWS = 1500
OWN_ROWS = 64
SPLIT_COLUMNS = ["op", "table", "split", "model", "mean_error_pct", "median_error_pct", "in_range_pct"]
TRANSFER_COLUMNS = ["op", "gpu", "engine", "own_rows", "mean_error_pct", "median_error_pct", "in_range_pct"]
_logger = logging.getLogger(__name__)


def _score(table: Table, rows: pd.DataFrame, predict: Any) -> dict[str, float]:
    predicted_ms, log_width = np.empty((2, len(rows)))
    for positions, shape in label_groups(table.op, rows):
        answer: Latency = predict(shape)
        predicted_ms[positions], log_width[positions] = answer.ms, answer.log_width
    inside = np.abs(np.log(predicted_ms / rows.latency_ms.to_numpy())) <= log_width
    return error_summary(predicted_ms, rows.latency_ms) | {"in_range_pct": round(100 * inside.mean(), 2)}


def score_split(table: Table, split: str, recipe: Recipe, settings: Evaluation) -> list[dict[str, Any]]:
    hidden = hidden_rows(table.op, table.rows, split, recipe.seed)
    if not hidden.any() or (~hidden).sum() < _MIN_ROWS:
        return []
    seen = replace(table, rows=scored_sample(table.rows[~hidden], recipe.seed, settings.max_rows))
    scored, results = scored_sample(table.rows[hidden], recipe.seed), []
    baselines = [Recipe(name=name, seed=recipe.seed) for name in settings.baselines if name != recipe.name]
    for each in (recipe, *baselines):
        if each is recipe and split in settings.range_splits:
            scores = _score(table, scored, fit_with_ranges(seen, each)[0].predict)
        else:
            scores = _score(table, scored, each.fit(seen, seen.rows).model_.predict) | {"in_range_pct": np.nan}
        results.append({"op": table.op.name, "table": table.name, "split": split, "model": each.name} | scores)
    return results


def score_transfer(table: Table, others: Export, seed: int) -> list[dict[str, Any]]:
    """Predict a table from other GPUs alone, then again with a few of its own rows, on the same hidden rows."""
    shuffled, source = table.rows.sample(frac=1, random_state=seed), Source(table.gpu, table.engine)
    own, scored = shuffled.iloc[:OWN_ROWS], shuffled.iloc[OWN_ROWS : OWN_ROWS + _TRANSFER_ROWS]
    adapted = others.with_tables([adapt_table(replace(table, rows=own), OpBank(others), seed).stored])
    return [
        {"op": table.op.name, "gpu": table.gpu.name, "engine": table.engine, "own_rows": own_rows}
        | _score(table, scored, lambda shape, bank=OpBank(export): bank.predict(table.op, source, shape))  # noqa: B008
        for own_rows, export in ((0, others), (OWN_ROWS, adapted))
    ]


def _spread(files: list[TableFile], per_op: int) -> list[TableFile]:
    """Each op's tables at even steps through their order by size, starting from the largest."""
    by_op = defaultdict(list)
    for file in sorted(files, key=lambda file: -file.rows):
        by_op[file.op].append(file)
    return [
        tables[step * len(tables) // per_op] for tables in by_op.values() for step in range(min(per_op, len(tables)))
    ]


def _transfer_files(files: list[TableFile]) -> list[TableFile]:
    ordered = sorted(files, key=lambda file: version_position(file.version))
    newest = {(f.op, f.gpu.name, f.engine): f for f in ordered if f.op in _TRANSFER_OPS and f.rows > 2 * OWN_ROWS}
    return [
        file for (op, gpu, _), file in sorted(newest.items()) if any(f.op == op and f.gpu.name != gpu for f in files)
    ]


def _without_gpu(export: Export, file: TableFile) -> Export:
    entries = tuple(entry for entry in export.entries if entry.op == file.op and entry.gpu != file.gpu.name)
    return Export(entries=entries, gpus=export.gpus, contents={entry.sha256: export.read(entry) for entry in entries})


def _nested_means(rows: pd.DataFrame, keys: list[str], column: str) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in rows.groupby(keys)[column].mean().dropna().items():
        *path, last = map(str, key if isinstance(key, tuple) else (key,))
        branch = tree
        for name in path:
            branch = branch.setdefault(name, {})
        branch[last] = round(float(value), 2)
    return tree


def run(config: Config, workspace: Workspace) -> None:
    files, settings = read_index(workspace.folder("features")), config.evaluation
    export = read_export(workspace.folder("model") / "ops")
    tuned = read_json(workspace.folder("model") / "tuning.json")["settings"]
    recipe, jobs = replace(recipe_from(config), settings=tuned), config.parallel.jobs
    pairs = [(file, split) for file in _spread(files, settings.tables_per_op) for split in settings.splits]
    left_out = _transfer_files(files) if settings.transfer else []
    with joblib_backend(config.parallel):
        tasks = ((file.load(), split, recipe, settings) for file, split in pairs)
        by_split = run_parallel(score_split, tasks, len(pairs), "Scoring splits", jobs)
        transfers = ((file.load(), _without_gpu(export, file), config.seed) for file in left_out)
        by_gpu = run_parallel(score_transfer, transfers, len(left_out), "Leaving GPUs out", jobs)
    splits = pd.DataFrame([row for rows in by_split for row in rows], columns=SPLIT_COLUMNS)
    transfer = pd.DataFrame([row for rows in by_gpu for row in rows], columns=TRANSFER_COLUMNS)
    holdout = pd.DataFrame(
        [{"op": entry.op, **entry.holdout} for entry in export.entries if entry.holdout],
        columns=["op", "mean_error_pct"],
    )
    folder, ours = workspace.fresh_folder("evaluation"), splits[splits.model == recipe.name]
    splits.to_csv(folder / "splits.csv", index=False)
    transfer.to_csv(folder / "transfer.csv", index=False)
    by_op = _nested_means(holdout, ["op"], "mean_error_pct")
    metrics = {
        "holdout_error_pct": by_op | ({"all": round(float(np.mean(list(by_op.values()))), 2)} if by_op else {}),
        "split_error_pct": _nested_means(ours, ["split"], "mean_error_pct"),
        "vs_baseline_pct": _nested_means(splits[splits.model != recipe.name], ["model", "split"], "mean_error_pct"),
        "in_range_pct": _nested_means(ours, ["split"], "in_range_pct"),
        "left_out_gpu_error_pct": _nested_means(transfer[transfer.own_rows == 0], ["gpu", "op"], "mean_error_pct"),
    }
    workspace.write_metrics("ops", {name: values for name, values in metrics.items() if values})
    held_out = pd.read_parquet(workspace.folder("model") / "held_out.parquet")
    workspace.write_plot_data("held_out", _plot_rows(scored_sample(held_out.reset_index(drop=True), config.seed)))
    workspace.write_plot_data(
        "holdout_by_op", pd.DataFrame({"op": list(by_op), "mean_error_pct": list(by_op.values())})
    )
    _logger.info("Mean error on hidden shapes: %s.", ", ".join(f"{op} {error:.1f}%" for op, error in by_op.items()))


def _plot_rows(held_out: pd.DataFrame) -> pd.DataFrame:
    measured, predicted = held_out.latency_ms.astype(float), held_out.predicted_ms.astype(float)
    logs = {"log10_measured_ms": np.log10(measured), "log10_predicted_ms": np.log10(predicted)}
    return pd.DataFrame({"op": held_out.op, **logs, "error_pct": 100 * (predicted / measured - 1)})
