"""Optional Optuna search over a model's settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from opcost.files.op_tables.tables import OpTable
from opcost.models.splits import hidden_rows
from opcost.models.training import Recipe, error_summary, run_parallel, scored_sample
from opcost.pipeline.config import Config
from opcost.pipeline.workspace import TableFile
from opcost.progress import progress

# Log-uniform bounds. Whole numbers give whole suggestions.
_SEARCH_SPACE: dict[str, tuple[float, float]] = {
    "n_estimators": (30, 600),
    "num_leaves": (16, 64),
    "learning_rate": (0.05, 0.5),
    "feature_fraction": (0.3, 1.0),
    "robust_scale": (0.02, 0.3),
    "max_leaf_nodes": (256, 16384),
}
_MIN_ROWS = 50


def _validation_error(table: OpTable, recipe: Recipe) -> float:
    hidden = hidden_rows(table.op, table.rows, "random", recipe.seed + 1)
    predicted_ms = recipe.fit(table, table.rows[~hidden]).predict(table.rows[hidden])
    return error_summary(predicted_ms, table.rows.latency_ms[hidden])["mean_error_pct"]


def _tuning_rows(file: TableFile, config: Config) -> OpTable:
    """The rows that training holds out stay out of the search, so that their error remains honest."""
    table = file.load()
    seen = table.rows[~hidden_rows(table.op, table.rows, "random", config.seed)]
    return replace(table, rows=scored_sample(seen, config.seed, config.tuning.max_rows))


def tune(recipe: Recipe, files: list[TableFile], config: Config) -> tuple[Recipe, list[dict[str, Any]]]:
    """Return the best recipe on each op's largest table, and every trial. The given settings are the first trial."""
    largest = {file.op: file for file in sorted(files, key=lambda file: file.rows) if file.rows >= _MIN_ROWS}
    searched = {name: value for name, value in recipe.settings.items() if name in _SEARCH_SPACE}
    if config.tuning.trials <= 0 or not searched or not largest:
        return recipe, []
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    tables = [_tuning_rows(file, config) for file in largest.values()]
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=config.seed))
    study.enqueue_trial(searched)
    for _ in progress(range(config.tuning.trials), config.tuning.trials, "Tuning"):
        trial = study.ask()
        settings = dict(recipe.settings)
        for name, given in searched.items():
            low, high = _SEARCH_SPACE[name]
            suggest = trial.suggest_int if isinstance(low, int) else trial.suggest_float
            settings[name] = suggest(name, min(low, given), max(high, given), log=True)
        tasks = [(table, replace(recipe, settings=settings)) for table in tables]
        errors = run_parallel(_validation_error, tasks, len(tasks), "Scoring a trial", config.parallel.jobs)
        study.tell(trial, float(np.mean(errors)))
    trials = [{"settings": trial.params, "mean_error_pct": trial.value} for trial in study.trials]
    return replace(recipe, settings={**recipe.settings, **study.best_params}), trials
