"""Stage `score_training`: the training estimator against the sample sweep, whose runs informed its constants."""

from __future__ import annotations

from opcost.estimate.context import Context
from opcost.estimate.runs import estimate_cases, join_answers, parse_cases, read_runs
from opcost.models.export import read_export
from opcost.pipeline.config import Config
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.stages.ingest import SAMPLE_FOLDER
from opcost.pipeline.workspace import Workspace

SWEEP_FILE = SAMPLE_FOLDER / "h100_training_sweep.json"
SWEEP_FLAGS = {"model": str(SAMPLE_FOLDER / "sweep_model.json"), "precision": "amp"}


def run(config: Config, workspace: Workspace) -> None:
    context, sheet = Context(read_export(workspace.folder("model") / "ops")), read_runs(SWEEP_FILE, SWEEP_FLAGS)
    runs = join_answers(sheet.cells, estimate_cases(context, "training", parse_cases("training", sheet, SWEEP_FLAGS)))
    workspace.write_metrics("training", {"sweep_in_sample": run_errors(runs, ("tokens_per_s", "peak_memory_gb"))})
    shown = [
        "micro_batch",
        "seq_len",
        "measured_tokens_per_s",
        "tokens_per_s",
        "measured_peak_memory_gb",
        "peak_memory_gb",
    ]
    workspace.write_plot_data("training_sweep", runs[shown])
