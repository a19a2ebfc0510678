"""Stage `clean_runs`: one corpus of the public runs, the committed ones and the user's."""

from __future__ import annotations

from opcost.pipeline.config import Config
from opcost.pipeline.own_files import added_runs
from opcost.pipeline.runs.corpus import committed_runs, join_corpus
from opcost.pipeline.runs.measured_runs import clean_aggregated_runs, clean_disaggregated_runs
from opcost.pipeline.stages.fetch import RUNS_FILE
from opcost.pipeline.workspace import Workspace, write_json

_SETS_OF_OWN_RUNS = {"serving": "your_runs", "steps": "steps"}


def run(config: Config, workspace: Workspace) -> None:
    source = workspace.folder("public") / RUNS_FILE
    folder = workspace.fresh_folder("runs")
    parts = []
    if source.exists():
        runs, rows_left = clean_aggregated_runs(source)
        parts = [runs.assign(set="serving"), *committed_runs()]
        clean_disaggregated_runs(source).to_csv(folder / "disaggregated.csv", index=False)
        write_json(folder / "rows_left.json", rows_left)
    own = added_runs(config.data)
    parts += [own[purpose].assign(set=its_set) for purpose, its_set in _SETS_OF_OWN_RUNS.items() if purpose in own]
    if parts:
        join_corpus(parts).to_csv(folder / "corpus.csv", index=False)
    if "training" in own:
        own["training"].to_csv(folder / "own_training.csv", index=False)
