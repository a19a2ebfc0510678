"""Stage `score_simulator`: fit the simulator's front end and ranges, and score them with each source left out."""

from __future__ import annotations

import logging
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import pandas as pd

from opcost.cases.kinds import KINDS
from opcost.cases.tables import parse_cases
from opcost.context import Context
from opcost.files.sheet import Sheet
from opcost.models.export import Export
from opcost.pipeline.config import Config
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.runs.simulator_fitting import METRICS, SimulatedRun, fit_front_end, simulate_run, with_ranges
from opcost.pipeline.workspace import Workspace, read_json, write_json
from opcost.progress import progress
from opcost.serving.simulate.profile import SECTION, SimulatorProfile

RUNS_FOLDER = Path(str(resources.files("opcost.runs")))
_FILES = ("traffic.csv", "traffic_other_gpus.csv")
_logger = logging.getLogger(__name__)


def _measured_runs(export: Export) -> pd.DataFrame:
    """Those on a GPU and engine with tables and fitted costs. Elsewhere, a fit would absorb the error of transfer."""
    runs = pd.concat([pd.read_csv(RUNS_FOLDER / name, dtype={"engine_version": str}) for name in _FILES])
    lanes = {(entry.gpu, entry.engine) for entry in export.entries if entry.op == "gemm"}
    has_tables = pd.MultiIndex.from_frame(runs[["gpu", "engine"]]).isin(lanes)
    return runs[runs.engine.isin(export.sections["engines"]) & has_tables].reset_index(drop=True)


def _simulate_all(export: Export, runs: pd.DataFrame, engines_without: dict[str, Any]) -> list[SimulatedRun]:
    """`engines_without` has, for a source that informed the engines' costs, the costs fitted without it."""
    contexts = {source: Context(export.with_sections(engines=engines)) for source, engines in engines_without.items()}
    usual = Context(export)
    cases = parse_cases(KINDS["simulate"], Sheet("measured runs", runs), {}, RUNS_FOLDER)
    simulated = []
    for case, row in progress(zip(cases, runs.to_dict("records"), strict=True), len(cases), "Simulating measured runs"):
        measured = {metric: row[f"measured_{metric}"] for metric in METRICS}
        simulated.append(simulate_run(contexts.get(row["source"], usual), case, row["source"], measured))
    return simulated


def fit_and_score(runs: list[SimulatedRun]) -> tuple[SimulatorProfile, pd.DataFrame]:
    """Return the profile from all runs, and each run's scores under a profile that never saw its source."""
    without = {}
    for source in dict.fromkeys(run.source for run in runs):
        others = [run for run in runs if run.source != source]
        profile = fit_front_end(others)
        without[source] = with_ranges(profile, [(run, run.predicted(profile)) for run in others])
    out_of_fold = [(run, run.predicted(without[run.source])) for run in runs]
    scored = pd.DataFrame([run.scored(without[run.source]) for run in runs])
    return with_ranges(fit_front_end(runs), out_of_fold), scored


def run(config: Config, workspace: Workspace) -> None:
    export = workspace.fitted_export()
    folder = workspace.fresh_folder("simulator")
    runs = _measured_runs(export)
    metrics: dict[str, Any] = {"runs": len(runs)}
    sections = {}
    if len(runs):
        folds = workspace.folder("engines") / "profiles_without_source.json"
        profile, scored = fit_and_score(_simulate_all(export, runs, read_json(folds) if folds.exists() else {}))
        scored = runs[["model", "gpu", "request_rate", "source"]].join(scored)
        scored.to_csv(folder / "source_left_out.csv", index=False, float_format="%.6g")
        sections[SECTION] = asdict(profile)
        metrics["source_left_out"] = run_errors(scored, METRICS)
        metrics["by_source"] = {str(source): run_errors(rows, METRICS) for source, rows in scored.groupby("source")}
        _logger.info("Simulator, each source left out of the fit: %s", metrics["source_left_out"])
    write_json(folder / "sections.json", sections)
    workspace.write_metrics("simulator", metrics)
