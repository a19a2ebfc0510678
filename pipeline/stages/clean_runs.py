"""Stage `clean_runs`: the public serving measurements that the fit and its scores use.

The runs do not record their cache dtype. The column `kv_cache` states an assumption: fp8 with fp8 or nvfp4 weights.
"""

from __future__ import annotations

from opcost.pipeline.config import Config
from opcost.pipeline.runs.measured_runs import clean_aggregated_runs, clean_disaggregated_runs
from opcost.pipeline.stages.fetch import RUNS_FILE
from opcost.pipeline.workspace import Workspace, write_json


def run(config: Config, workspace: Workspace) -> None:
    source = workspace.folder("public") / RUNS_FILE
    folder = workspace.fresh_folder("runs")
    if source.exists():
        runs, rows_left = clean_aggregated_runs(source)
        runs.to_csv(folder / "aggregated.csv", index=False)
        clean_disaggregated_runs(source).to_csv(folder / "disaggregated.csv", index=False)
        write_json(folder / "rows_left.json", rows_left)
