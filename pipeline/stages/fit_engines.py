"""Stage `fit_engines`: fit the engines' costs and the serving ranges, and score them on runs that are left out."""

from __future__ import annotations

import logging
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from opcost.context import Context
from opcost.models.export import read_export
from opcost.models.transfer import SECTION as TRANSFER
from opcost.pipeline.backends import joblib_backend
from opcost.pipeline.config import Config
from opcost.pipeline.runs.corpus import METRICS, ONLY_SCORED, read_corpus
from opcost.pipeline.runs.estimators import group_of
from opcost.pipeline.runs.priors import BY_ENGINE, ON_ROCM, Priors
from opcost.pipeline.runs.score_disaggregated import score_disaggregated
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.runs.serving_folds import fit_folds
from opcost.pipeline.runs.serving_ranges import fit_ranges
from opcost.pipeline.workspace import Workspace, write_json
from opcost.serving.step.costs import ROCM_GROUPS

_logger = logging.getLogger(__name__)
_SETS_WITH_REUSE = ("sessions", "routers")


def _with_tables(context: Context, runs: pd.DataFrame) -> pd.DataFrame:
    """Those on a GPU and engine with tables, and where the export has learned how GPUs differ, on any GPU."""
    if runs.empty:
        return runs
    lanes = {(entry.gpu, entry.engine) for entry in context.export.entries if entry.op == "gemm"}
    gpus = runs.gpu.map(lambda label: context.gpu(label).name)
    is_measured = pd.MultiIndex.from_arrays([gpus, runs.engine]).isin(lanes)
    is_transferred = runs.engine.isin({engine for _, engine in lanes}) & bool(context.export.sections.get(TRANSFER))
    return runs.assign(is_measured_gpu=is_measured)[is_measured | is_transferred].reset_index(drop=True)


def _errors(rows: pd.DataFrame) -> dict[str, Any]:
    has_reuse = "set" in rows and rows.set.isin(_SETS_WITH_REUSE).all()
    metrics = [each for each in (*METRICS, *ONLY_SCORED * int(has_reuse)) if {each, f"measured_{each}"} <= set(rows)]
    return {"runs": len(rows), **run_errors(rows, metrics)}


def _by(rows: pd.DataFrame, column: str) -> dict[str, Any]:
    return {str(name): _errors(own) for name, own in rows.groupby(column)}


def _by_kind(rows: pd.DataFrame) -> dict[str, Any]:
    """Whole runs, by what their ranges depend on."""
    rows = rows[~rows.set.str.endswith("steps") & rows.set.ne("disaggregated") & rows.measured_tpot_ms.notna()]
    is_dense = rows.has_experts.eq(0) & rows.is_measured_gpu
    kinds = {
        "all": rows,
        "dense": rows[is_dense],
        "dense_at_a_rate": rows[
            is_dense & rows.set.ne("sessions") & rows.is_simulated.eq(True) & rows.is_saturated.eq(False)
        ],
        "experts": rows[rows.has_experts.eq(1) & rows.is_measured_gpu],
        "unmeasured_gpus": rows[~rows.is_measured_gpu],
    }
    return {name: _errors(own) for name, own in kinds.items() if len(own)}


def fit_and_score(
    context: Context, runs: pd.DataFrame, policy: str, priors: Priors = BY_ENGINE, jobs: int = 1
) -> tuple[dict[str, Any], dict[str, Any], dict[str, pd.DataFrame]]:
    """Return each group's profile, the metrics, and by split the runs as the export would answer them."""
    runs = _with_tables(context, runs)
    if runs.empty:
        return {}, {"runs": 0}, {}
    folds = fit_folds(context, runs, priors, policy, jobs)
    widths, scored = fit_ranges(context, runs, folds)
    scored = {f"{split}_left_out": runs.join(rows) for split, rows in scored.items()}
    metrics: dict[str, Any] = {
        "runs": len(runs),
        "is_fitted": {group: bool(names) for group, names in folds.fitted_names.items()},
    }
    metrics["fitted_costs"] = {group: len(names) for group, names in folds.fitted_names.items()}
    for name, rows in scored.items():
        metrics[name] = _by(rows, "set") | {"kinds": _by_kind(rows)}
    metrics["by_source"] = _by(scored[f"{priors.splits[0]}_left_out"], "source")
    fitted = {f"fitted_{split}_left_out": answers for split, answers in folds.fitted.items()}
    for name, answers in {"not_fitted": folds.unfitted, **fitted}.items():
        metrics[name] = _by(runs.join(answers.results.reindex(columns=METRICS)), "set")
    profiles = {engine: {"costs": asdict(costs), "widths": widths} for engine, costs in folds.costs.items()}
    return profiles, metrics, scored


def run(config: Config, workspace: Workspace) -> None:
    export = read_export(workspace.folder("model") / "ops")
    context = Context(export)
    folder = workspace.fresh_folder("engines")
    corpus, disaggregated = (workspace.folder("runs") / f"{name}.csv" for name in ("corpus", "disaggregated"))
    profiles: dict[str, Any] = {}
    on_rocm: dict[str, Any] = {}
    metrics: dict[str, Any] = {"runs": 0}
    scored: dict[str, pd.DataFrame] = {}
    with threadpool_limits(1), joblib_backend(config.parallel):
        if corpus.exists():
            runs = read_corpus(corpus)
            is_rocm = np.isin(
                [group_of(context, *each) for each in zip(runs.gpu, runs.engine, strict=True)], ROCM_GROUPS
            )
            fit = partial(fit_and_score, context, policy=config.engine_fit.policy, jobs=config.parallel.jobs)
            profiles, metrics, scored = fit(runs[~is_rocm])
            on_rocm, metrics["rocm"], its_scored = fit(runs[is_rocm], priors=ON_ROCM)
            scored |= {f"rocm_{name}": rows for name, rows in its_scored.items()}
        if profiles and disaggregated.exists() and len(runs := _with_tables(context, read_corpus(disaggregated))):
            widths, scored["disaggregated_fleet_left_out"] = score_disaggregated(
                Context(export.with_sections(engines=profiles)),
                runs,
                next(iter(profiles.values()))["widths"],
            )
            metrics["disaggregated"] = _errors(scored["disaggregated_fleet_left_out"])
            profiles = {engine: profile | {"widths": widths} for engine, profile in profiles.items()}
    for name, rows in scored.items():
        rows.dropna(axis="columns", how="all").to_csv(folder / f"{name}.csv", index=False, float_format="%.6g")
    profiles |= on_rocm
    if profiles:
        is_fitted = metrics.get("is_fitted", {}) | metrics["rocm"].get("is_fitted", {})
        fitted = ", ".join(filter(is_fitted.get, profiles)) or "none"
        _logger.info("Of %s, the export has fitted costs for: %s.", ", ".join(profiles), fitted)
    write_json(folder / "sections.json", {"engines": profiles})
    workspace.write_metrics("serving", metrics)
