"""Stage `fit_engines`: fit each engine's costs, and score them with each model family left out of the fit."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from opcost.estimate.context import Context
from opcost.estimate.engine.costs import EngineCosts
from opcost.estimate.engine.sureness import range_factors, sureness
from opcost.estimate.runs import parse_cases
from opcost.estimate.steady.batch import ServingBatch, prepare
from opcost.estimate.steady.cycle import schedule
from opcost.features.files.sheet import Sheet
from opcost.features.progress import progress
from opcost.models.export import Export, read_export
from opcost.pipeline.config import Config
from opcost.pipeline.runs.engine_fitting import Measurements, excess_range, fit_costs, to_costs, to_vector
from opcost.pipeline.runs.measured_runs import model_family
from opcost.pipeline.runs.score_disaggregated import score_disaggregated
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.workspace import Workspace, write_json

METRICS = ("tpot_ms", "ttft_ms")
_PULL = 1.0
_MIN_RUNS_FOR_RANGE = 40
_logger = logging.getLogger(__name__)


def _predict(batch: ServingBatch, vectors: Any, prefix: str) -> dict[str, Any]:
    result = schedule(batch.stack, batch.work, to_costs(vectors))
    return {f"{prefix}tpot_ms": result.tpot_ms, f"{prefix}ttft_ms": result.ttft_ms}


def _ranges(runs: pd.DataFrame) -> dict[str, tuple[float, float]]:
    return {
        f"{metric[:4]}_range": excess_range(
            *(runs[name].to_numpy() for name in (f"measured_{metric}", metric, "op_width"))
        )
        for metric in METRICS
    }


def _engine_runs(runs: pd.DataFrame, engine: str) -> pd.DataFrame:
    own = runs[runs.engine == engine]
    return own if len(own) >= _MIN_RUNS_FOR_RANGE else runs


def _with_ranges(runs: pd.DataFrame) -> pd.DataFrame:
    """A family's ranges come from the other families' errors, so that their coverage is out of fold as well."""
    parts = []
    for (family, engine), rows in runs.groupby(["family", "engine"]):
        ranges = _ranges(_engine_runs(runs[runs.family != family], str(engine)))
        for metric in METRICS:
            low, high = range_factors(ranges[f"{metric[:4]}_range"], rows.op_width)
            rows = rows.assign(**{f"{metric}_low": rows[metric] * low, f"{metric}_high": rows[metric] * high})
        parts.append(rows)
    return pd.concat(parts).sort_index()


def fit_and_score(context: Context, runs: pd.DataFrame) -> tuple[dict[str, Any], pd.DataFrame]:
    """Return each engine's profile, and the runs with out-of-fold, in-sample and unfitted predictions."""
    batch, failures = prepare(context, parse_cases("serving", Sheet("measured runs", runs), {}))
    if batch is None:
        return {}, runs.iloc[:0]
    answered = runs.iloc[batch.positions]
    measured = Measurements(answered.measured_ttft_ms.to_numpy(), answered.measured_tpot_ms.to_numpy())
    group, engines = pd.factorize(answered.engine, sort=True)
    prior, families = to_vector(EngineCosts()), sorted(set(answered.family))
    fitted = fit_costs(batch, measured, np.ones(len(answered), dtype=bool), group, prior, _PULL)
    out_of_fold = np.empty((len(answered), len(prior)))
    for family in progress(families, len(families), "Leaving families out"):
        left_out = (answered.family == family).to_numpy()
        out_of_fold[left_out] = fit_costs(batch, measured, ~left_out, group, prior, _PULL)[group[left_out]]
    cycle = schedule(batch.stack, batch.work, to_costs(out_of_fold)).cycle
    op_width = sureness(batch.stack, [cycle.mixed, cycle.decode]).log_width
    answered = answered.assign(
        **_predict(batch, out_of_fold, ""),
        **_predict(batch, fitted[group], "in_sample_"),
        **_predict(batch, prior, "unfitted_"),
        op_width=op_width,
    )
    profiles = {
        str(engine): {"costs": asdict(to_costs(vector)), **_ranges(_engine_runs(answered, str(engine)))}
        for engine, vector in zip(engines, fitted, strict=True)
    }
    unanswered = runs.iloc[list(failures)].assign(error=[str(failure) for failure in failures.values()])
    return profiles, pd.concat([_with_ranges(answered), unanswered]).sort_index()


def _metrics(scored: pd.DataFrame) -> dict[str, Any]:
    metrics = _overall(scored)
    for name, prefix in (("out_of_fold", ""), ("in_sample", "in_sample_"), ("nothing_fitted", "unfitted_")):
        metrics[name] = run_errors(scored, METRICS, prefix)
    for column in ("family", "model", "gpu", "engine"):
        groups = scored.groupby(scored[column].str.split("/").str[-1])
        metrics[f"tpot_median_pct_by_{column}"] = {
            str(key): run_errors(rows, METRICS)["tpot_median_pct"] for key, rows in groups
        }
    return metrics


def _measured_runs(workspace: Workspace, name: str, export: Export) -> pd.DataFrame:
    """Those on a GPU and engine with tables. Elsewhere, a fit would absorb the error of transferring them."""
    file = workspace.folder("runs") / f"{name}.csv"
    if not file.exists():
        return pd.DataFrame({"family": []})
    runs, lanes = (
        pd.read_csv(file, dtype={"engine_version": str}),
        {(e.gpu, e.engine) for e in export.entries if e.op == "gemm"},
    )
    runs = runs.loc[[lane in lanes for lane in zip(runs.gpu, runs.engine, strict=True)]]
    return runs.assign(family=runs.model.map(model_family))


def _overall(scored: pd.DataFrame) -> dict[str, Any]:
    return {"runs": len(scored), "answered_pct": round(100 * scored.tpot_ms.notna().mean(), 2)}


def run(config: Config, workspace: Workspace) -> None:
    export, folder = read_export(workspace.folder("model") / "ops"), workspace.fresh_folder("engines")
    runs, separate = (_measured_runs(workspace, name, export) for name in ("aggregated", "disaggregated"))
    profiles: dict[str, Any] = {}
    metrics: dict[str, Any] = {"runs": 0}
    if runs.family.nunique() > 1:
        with threadpool_limits(1):
            profiles, scored = fit_and_score(Context(export), runs)
        scored.to_csv(folder / "scored_runs.csv", index=False, float_format="%.6g")
        metrics = _metrics(scored)
        _logger.info("Serving, each family left out of the fit: %s", metrics["out_of_fold"])
    if len(separate):
        scored = score_disaggregated(Context(export.with_sections(engines=profiles)), separate)
        scored.to_csv(folder / "scored_disaggregated_runs.csv", index=False, float_format="%.6g")
        metrics["disaggregated"] = _overall(scored) | run_errors(scored, METRICS)
    write_json(folder / "profiles.json", profiles)
    workspace.write_metrics("serving", metrics)
