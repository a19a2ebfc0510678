"""Stage `score_memory`: compare estimated memory with engines' start-up logs.

Nothing is fitted here, but the engines' rules were written with these logs in view, so the scores are in-sample.
`python -m opcost.pipeline.stages.score_memory [FILE]` prints them, for the project's logs or a file like them.
"""

from __future__ import annotations

import sys
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from opcost.architectures.loading import load_architecture
from opcost.engines.deployment import Deployment
from opcost.engines.memory import GB, cache_room
from opcost.engines.placing import place_model
from opcost.files.gpu_specs import find_gpu
from opcost.files.reads import locate
from opcost.pipeline.config import Config
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.workspace import Workspace
from opcost.spec.deployment import DeploymentSpec, EngineSpec

LOGS_FILE = Path(str(files("opcost.runs"))) / "memory.csv"
METRICS = ("cache_pool_gb", "weights_gb", "kv_cache_tokens")


def _estimate(case: DeploymentSpec) -> tuple[float, float, float]:
    """In the order of METRICS."""
    placement = place_model(load_architecture(case.model), find_gpu(case.gpu), case)
    room = cache_room(Deployment(placement, EngineSpec.of(case)), lengths=np.ones(1))
    return room.footprint.cache_pool[0] / GB, room.footprint.weights / GB, room.tokens[0]


def estimated_logs(file: Path = LOGS_FILE) -> pd.DataFrame:
    """The file's rows, each with an estimate beside every measured column."""
    logs = pd.read_csv(file, dtype={"engine_version": str}).fillna({"engine_version": ""})
    estimates = []
    for log in logs.to_dict("records"):
        estimates.append(
            _estimate(DeploymentSpec.of(cast(dict[str, Any], log), model=locate(log["model"], file.parent)))
        )
    return logs.join(pd.DataFrame(estimates, columns=list(METRICS)))


def memory_errors(logs: pd.DataFrame) -> dict[str, float]:
    """Mean and median errors, and the most by which any row promises more cache than its log shows."""
    ratios = [logs[metric] / logs[f"measured_{metric}"] for metric in ("cache_pool_gb", "kv_cache_tokens")]
    worst_excess_pct = 100 * (pd.concat(ratios).max() - 1)
    return {"logs": len(logs), **run_errors(logs, METRICS), "worst_excess_pct": round(float(worst_excess_pct), 2)}


def run(config: Config, workspace: Workspace) -> None:
    logs = estimated_logs()
    logs.to_csv(workspace.fresh_folder("score_memory") / "in_sample.csv", index=False)
    workspace.write_metrics("memory", {"in_sample": memory_errors(logs)})


if __name__ == "__main__":
    for name, value in memory_errors(estimated_logs(*map(Path, sys.argv[1:2]))).items():
        print(f"{name}: {value:g}")
