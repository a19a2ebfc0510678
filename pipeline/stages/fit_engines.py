"""Stage `fit_engines`: fit each engine's costs, and score them with each model family or source left out."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.models.export import Export, read_export
from opcost.pipeline.config import Config
from opcost.pipeline.runs.committed_runs import closed_loop_runs, steady_traffic_runs
from opcost.pipeline.runs.engine_folds import METRICS, engine_ranges, prepare_fit, with_ranges
from opcost.pipeline.runs.measured_runs import model_family
from opcost.pipeline.runs.score_disaggregated import added_width, score_disaggregated
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.workspace import Workspace, write_json

# The public runs repeat a few benchmark set-ups hundreds of times. Another source's run counts for this many.
_OTHER_SOURCE_WEIGHT = 6.0
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Fitted:
    profiles: dict[str, Any] = field(default_factory=dict)
    # Runs with their predictions: the public ones with their family left out, the others with their source.
    public: pd.DataFrame = field(default_factory=pd.DataFrame)
    others: pd.DataFrame = field(default_factory=pd.DataFrame)
    # For each source, each engine's profile with the costs fitted without it.
    profiles_without: dict[str, Any] = field(default_factory=dict)


def fit_and_score(context: Context, public: pd.DataFrame, closed: pd.DataFrame, traffic: pd.DataFrame) -> Fitted:
    """Fit to the public runs and to other sources' `closed` loops and `traffic`. The first two are scored."""
    others = [rows.assign(weight=_OTHER_SOURCE_WEIGHT) for rows in (closed, traffic)]
    runs = pd.concat([public.assign(weight=1.0, source="public"), *others], ignore_index=True)
    runs["family"] = runs.model.map(model_family)
    fit, unanswered = prepare_fit(context, runs)
    if fit is None:
        return Fitted()
    is_public = fit.runs.source == "public"
    if fit.runs.family[is_public].nunique() < 2:
        return Fitted()

    vectors = fit.vectors(fit.runs.weight > 0)
    seen = fit.runs.join(fit.predict(vectors, "in_sample_")).join(fit.predict(None, "unfitted_"))
    without_family = fit.left_out("family", sorted(set(fit.runs.family[is_public])))
    scored = seen[is_public].join(fit.predict_unseen("family", without_family))

    def profiles(vectors: Floats) -> dict[str, Any]:
        return {name: {"costs": costs, **engine_ranges(scored, name)} for name, costs in fit.costs(vectors).items()}

    without_source = fit.left_out("source", sorted(set(fit.runs.source[~is_public])))
    is_closed = ~is_public & (fit.runs.index < len(public) + len(closed))
    closed_loops = pd.DataFrame()
    if is_closed.any():
        closed_loops = with_ranges(seen[is_closed].join(fit.predict_unseen("source", without_source)), scored)
    return Fitted(
        profiles=profiles(vectors),
        public=pd.concat([with_ranges(scored, scored), unanswered[unanswered.source == "public"]]).sort_index(),
        others=closed_loops,
        profiles_without={source: profiles(each) for source, each in without_source.items()},
    )


def _overall(scored: pd.DataFrame) -> dict[str, Any]:
    return {"runs": len(scored), "answered_pct": round(100 * scored.tpot_ms.notna().mean(), 2)}


def _errors(scored: pd.DataFrame) -> dict[str, Any]:
    prefixes = {"out_of_fold": "", "in_sample": "in_sample_", "nothing_fitted": "unfitted_"}
    return _overall(scored) | {name: run_errors(scored, METRICS, prefix) for name, prefix in prefixes.items()}


def _metrics(fitted: Fitted) -> dict[str, Any]:
    scored = fitted.public
    metrics = _errors(scored)
    for column in ("family", "model", "gpu", "engine"):
        groups = scored.groupby(scored[column].str.split("/").str[-1])
        metrics[f"tpot_median_pct_by_{column}"] = {
            str(key): run_errors(rows, METRICS)["tpot_median_pct"] for key, rows in groups
        }
    if len(fitted.others):
        by_source = {str(source): _errors(rows) for source, rows in fitted.others.groupby("source")}
        metrics["other_sources"] = _errors(fitted.others) | by_source
    return metrics


def _with_tables(runs: pd.DataFrame, export: Export) -> pd.DataFrame:
    """Those on a GPU and engine with tables. Elsewhere, a fit would absorb the error of transferring them."""
    lanes = {(entry.gpu, entry.engine) for entry in export.entries if entry.op == "gemm"}
    return runs.loc[[lane in lanes for lane in zip(runs.gpu, runs.engine, strict=True)]]


def _cleaned_runs(workspace: Workspace, name: str, export: Export) -> pd.DataFrame:
    file = workspace.folder("runs") / f"{name}.csv"
    if not file.exists():
        return pd.DataFrame()
    return _with_tables(pd.read_csv(file, dtype={"engine_version": str}), export)


def run(config: Config, workspace: Workspace) -> None:
    export = read_export(workspace.folder("model") / "ops")
    folder = workspace.fresh_folder("engines")
    public = _cleaned_runs(workspace, "aggregated", export)
    fitted = Fitted()
    if len(public):
        closed = _with_tables(closed_loop_runs(), export)
        traffic = _with_tables(steady_traffic_runs(), export)
        with threadpool_limits(1):
            fitted = fit_and_score(Context(export), public, closed, traffic)

    metrics: dict[str, Any] = {"runs": 0}
    profiles = fitted.profiles
    if profiles:
        metrics = _metrics(fitted)
        fitted.public.to_csv(folder / "scored_runs.csv", index=False, float_format="%.6g")
        _logger.info("Serving, each family left out of the fit: %s", metrics["out_of_fold"])
    if len(fitted.others):
        fitted.others.to_csv(folder / "source_left_out.csv", index=False, float_format="%.6g")

    separate = _cleaned_runs(workspace, "disaggregated", export)
    if len(separate):
        context = Context(export.with_sections(engines=profiles))
        scored = score_disaggregated(context, separate.assign(family=separate.model.map(model_family)))
        scored.to_csv(folder / "scored_disaggregated_runs.csv", index=False, float_format="%.6g")
        width = added_width(scored)
        metrics["disaggregated"] = _overall(scored) | run_errors(scored, METRICS) | {"added_log_width": width}
        profiles = {engine: profile | {"disaggregated_width": width} for engine, profile in profiles.items()}
    write_json(folder / "profiles.json", profiles)
    write_json(folder / "profiles_without_source.json", fitted.profiles_without)
    workspace.write_metrics("serving", metrics)
