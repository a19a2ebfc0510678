"""The training estimator against measured runs, and the fit of its constants."""

import numpy as np
import pytest

from opcost.context import open_context
from opcost.pipeline.runs.corpus import RUNS_FOLDER
from opcost.pipeline.runs.scoring import run_errors
from opcost.pipeline.stages.score_training import fit_and_score, read_training_runs


@pytest.fixture(scope="module")
def estimated(shipped):
    """The shipped constants were fitted to these runs. Every second pre-training run is enough to notice a fault."""
    runs = read_training_runs()
    runs = runs[runs["stack"].notna() | (runs.index % 2 == 0)]
    models = [str(RUNS_FOLDER / model) if model.endswith(".json") else model for model in runs.model]
    return shipped.runs("training", runs.assign(model=models))


def test_every_run_that_ran_is_answered(estimated):
    assert estimated.error.dropna().tolist() == []


@pytest.mark.parametrize(
    ("source", "limit_pct"),
    [("llm-foundry", 7), ("ultrascale", 13), ("sprocket", 3), ("fms-acceleration", 7), ("dgxc", 7), ("torchtune", 5)],
)
def test_speed(estimated, source, limit_pct):
    errors = run_errors(estimated[estimated.source == source], ["tokens_per_s"])
    assert errors["tokens_per_s_mean_pct"] < limit_pct
    assert errors["tokens_per_s_in_range_pct"] >= 80


@pytest.mark.parametrize(("source", "limit_pct"), [("fms-acceleration", 5), ("simumax", 2), ("torchtune", 10)])
def test_memory(estimated, source, limit_pct):
    assert run_errors(estimated[estimated.source == source], ["peak_memory_gb"])["peak_memory_gb_mean_pct"] < limit_pct


def test_a_left_out_group_does_not_reach_its_own_estimates():
    context = open_context()
    runs = read_training_runs()
    runs = runs[runs.source.isin(["torchtune", "sprocket"]) | runs.model.str.contains("Mixtral")].iloc[::2]
    chosen = (runs.source == "torchtune").to_numpy()
    corrupted = runs.assign(measured_tokens_per_s=runs.measured_tokens_per_s * np.where(chosen, 0.7, 1))
    honest, misled = (fit_and_score(context, each)[1] for each in (runs, corrupted))
    for split in ("model_left_out", "source_left_out"):
        assert honest[split].tokens_per_s[chosen].tolist() == misled[split].tokens_per_s[chosen].tolist()
    assert (misled["in_sample"].tokens_per_s < 0.98 * honest["in_sample"].tokens_per_s)[chosen].all()
