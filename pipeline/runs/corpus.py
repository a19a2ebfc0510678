"""The corpus: every measured serving run and engine step, with its source and the settings that are only assumed."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.cases.cells import build_cases, read_columns
from opcost.errors import InputError
from opcost.files.sheet import Sheet
from opcost.pipeline.runs.estimators import Case, for_its_estimator
from opcost.pipeline.runs.measured_runs import model_family
from opcost.spec.cases import EngineStepCase, SimulationCase
from opcost.spec.deployment import PlacementSpec

RUNS_FOLDER = Path(str(files("opcost.runs")))
# Each committed file, with the set that its runs are scored in.
_COMMITTED = {
    "steps.csv": "steps",
    "closed_loops.csv": "closed_loops",
    "serving_other_labs.csv": "closed_loops",
    "traffic.csv": "traffic",
    "traffic_other_gpus.csv": "traffic",
    "sessions.csv": "sessions",
    "routers.csv": "routers",
    "disaggregated.csv": "disaggregated",
    "amd.csv": "amd",
}
METRICS = ("tpot_ms", "ttft_ms", "tpot_p99_ms", "ttft_p99_ms")
# Nothing is fitted to these, and no range is set by them.
ONLY_SCORED = ("output_tokens_per_s", "ttft_p90_ms", "prefix_hit_rate")
_NOTES = ["set", "source", "family", "assumed", "deployment"]


def committed_runs() -> list[pd.DataFrame]:
    return [pd.read_csv(RUNS_FOLDER / name, dtype=str).assign(set=its_set) for name, its_set in _COMMITTED.items()]


def join_corpus(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Each part has flags as columns, measurements, `set`, `source` and `assumed`. A step's time joins the TPOTs."""
    runs = pd.concat([part.astype("str") for part in parts], ignore_index=True)
    measured = [f"measured_{metric}" for metric in (*METRICS, *ONLY_SCORED)]
    runs = runs.reindex(columns=runs.columns.union([*measured, "measured_step_ms", "prompts"], sort=False))
    runs["measured_tpot_ms"] = runs.measured_tpot_ms.fillna(runs.measured_step_ms)
    is_step = runs.set == "steps"
    runs.loc[is_step, "set"] = np.where(runs.prompts[is_step].astype(float) > 0, "prompt_steps", "decode_steps")
    runs["family"] = runs.model.map(model_family)
    runs["assumed"] = runs.assumed.fillna("")
    runs["deployment"] = runs.groupby(
        ["source", *runs.columns.intersection(list(PlacementSpec.FLAGS))], dropna=False
    ).ngroup()
    flags = runs.columns.intersection([*SimulationCase.FLAGS, *EngineStepCase.FLAGS], sort=False)
    return runs[[*_NOTES, *flags]].join(runs[measured].astype(float))


def read_corpus(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype={"engine_version": str, "assumed": str}, low_memory=False).fillna({"assumed": ""})


def cases_of(runs: pd.DataFrame) -> list[Case]:
    """Paths start at the folder of the committed runs."""
    cases = {}
    for is_step, rows in runs.groupby(runs.set.str.endswith("steps")):
        kind = EngineStepCase if is_step else SimulationCase
        headers = {name: name for name in rows.columns if name in kind.FLAGS}
        columns = read_columns(Sheet("the corpus", rows), headers, kind.FLAGS, RUNS_FOLDER)
        for row, case in zip(rows.index, build_cases(kind, columns, {}, len(rows)), strict=True):
            if isinstance(case, InputError):
                raise InputError(f"a run of {rows.source[row]}: {case}")
            cases[row] = case if is_step else for_its_estimator(case)
    return [cases[row] for row in runs.index]
