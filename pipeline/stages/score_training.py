"""Stage `score_training`: fit the training constants and ranges, and score them with models and sources left out."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from opcost.cases.kinds import KINDS
from opcost.cases.tables import estimate_cases, join_answers, parse_cases, read_runs
from opcost.context import Context
from opcost.errors import DoesNotFitError
from opcost.files.sheet import Sheet
from opcost.models.export import read_export
from opcost.pipeline.config import Config
from opcost.pipeline.runs.corpus import RUNS_FOLDER
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.runs.training_fitting import MEMORY_SPREADS, TIME_SPREADS, TrainingRuns, fit_constants
from opcost.pipeline.runs.training_ranges import WIDTHS, Split, unseen_errors, with_ranges
from opcost.pipeline.stages.ingest import SAMPLE_FOLDER
from opcost.pipeline.workspace import Workspace, write_json
from opcost.progress import progress
from opcost.results import flat_result
from opcost.spec.cases import TrainingCase
from opcost.training.costs import FITTED_SECTION, TrainingCosts
from opcost.training.estimate import estimate_with, resolve_training

RUN_FILES = ("training.csv", "training_recipes.csv")
SWEEP_FILE = SAMPLE_FOLDER / "h100_training_sweep.json"
SWEEP_FLAGS = {"model": str(SAMPLE_FOLDER / "sweep_model.json"), "precision": "amp"}
_MAIN_GPU = "h100_sxm"
_NEEDED_OPS = {"gemm", "context_attention", "nccl"}
_METRICS = ("tokens_per_s", "peak_memory_gb")
_MEASURED = [f"measured_{metric}" for metric in _METRICS]


def read_training_runs(*own_files: Path) -> pd.DataFrame:
    paths = [*(RUNS_FOLDER / name for name in RUN_FILES), *own_files]
    runs = pd.concat([pd.read_csv(path, dtype=str) for path in paths], ignore_index=True)
    return runs.astype(dict.fromkeys(_MEASURED, float))


def _model_group(context: Context, case: TrainingCase) -> str:
    """Releases of one model, and copies cut to fewer layers, are left out together."""
    architecture = context.architecture(case.model)
    experts = architecture.experts.count if architecture.experts else 0
    return f"{architecture.hidden}/{architecture.vocabulary}/{experts}"


def _answers(context: Context, cases: Sequence[TrainingCase], costs: Sequence[TrainingCosts]) -> pd.DataFrame:
    rows = []
    for case, its_costs in zip(cases, costs, strict=True):
        try:
            rows.append(flat_result(estimate_with(context, case, resolve_training(context, case)[0], its_costs)))
        except DoesNotFitError:
            rows.append({})
    return pd.DataFrame(rows, columns=[metric + end for metric in _METRICS for end in ("", "_low", "_high")])


def fit_and_score(context: Context, runs: pd.DataFrame) -> tuple[TrainingCosts, dict[str, pd.DataFrame]]:
    """Return the fit to all runs, and by split each run with its estimate."""
    cases = parse_cases(KINDS["training"], Sheet("runs", runs), {}, RUNS_FOLDER)
    measured = TrainingRuns(context, cases, *(runs[name].to_numpy() for name in _MEASURED))
    sources = runs.source.to_numpy(dtype=str)
    models = np.array([_model_group(context, case) for case in cases])

    def leaving_out(groups: NDArray[np.str_], label: str) -> Split:
        names = np.unique(groups).tolist()
        fits = {name: fit_constants(measured, sources, groups != name) for name in progress(names, len(names), label)}
        return Split(groups, fits)

    splits = {
        "model_left_out": leaving_out(models, "Leaving models out"),
        "source_left_out": leaving_out(sources, "Leaving sources out"),
    }
    errors = unseen_errors(measured, sources, models, splits.values())
    every_run = np.ones(len(runs), dtype=bool)
    fitted = with_ranges(fit_constants(measured, sources, every_run), errors, every_run)
    costs_by_split = {"in_sample": [fitted] * len(runs)}
    for name, split in splits.items():
        ranged = {group: with_ranges(costs, errors, split.groups != group) for group, costs in split.without.items()}
        costs_by_split[name] = [ranged[group] for group in split.groups]
    known = runs[["model", "source", *_MEASURED]].reset_index(drop=True)
    return fitted, {split: known.join(_answers(context, cases, costs)) for split, costs in costs_by_split.items()}


def _errors(rows: pd.DataFrame) -> dict[str, float]:
    metrics = [metric for metric in _METRICS if rows[f"measured_{metric}"].notna().any()]
    answered_pct = round(100 * float(rows.tokens_per_s.notna().mean()), 2)
    return {"runs": len(rows), "answered_pct": answered_pct, **run_errors(rows, metrics)}


def _stored(costs: TrainingCosts) -> dict[str, float]:
    return {name: round(getattr(costs, name), 4) for name in (*TIME_SPREADS, *MEMORY_SPREADS, *WIDTHS)}


def run(config: Config, workspace: Workspace) -> None:
    export = read_export(workspace.folder("model") / "ops")
    folder = workspace.fresh_folder("score_training")
    sections: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    # Without these tables, a fit would only absorb the errors of what stands in for them.
    if {entry.op for entry in export.entries if entry.gpu == _MAIN_GPU} >= _NEEDED_OPS:
        runs = read_training_runs(*workspace.folder("runs").glob("own_training.csv"))
        with threadpool_limits(1):
            fitted, splits = fit_and_score(Context(export), runs)
        sections[FITTED_SECTION] = _stored(fitted)
        for split, rows in splits.items():
            by_source = {str(source): _errors(each) for source, each in rows.groupby("source")}
            metrics[split] = {"all": _errors(rows), **by_source}
            rows.to_csv(folder / f"{split}.csv", index=False, float_format="%.6g")
    write_json(folder / "sections.json", sections)

    kind = KINDS["training"]
    sheet = read_runs(SWEEP_FILE, SWEEP_FLAGS, kind)
    cases = parse_cases(kind, sheet, SWEEP_FLAGS)
    sweep = join_answers(sheet.cells, estimate_cases(Context(export.with_sections(**sections)), kind, cases))
    workspace.write_metrics("training", {"sweep_in_sample": run_errors(sweep, _METRICS), **metrics})
    workspace.write_plot_data("training_sweep", sweep[["micro_batch", "seq_len", *_MEASURED, *_METRICS]])
