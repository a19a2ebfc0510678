"""The training estimator against measured runs."""

import pandas as pd
import pytest

from opcost.pipeline.runs.scoring import run_errors


def estimated(predictor, root, name, every=1):
    folder = root / "data" / "runs"
    runs = pd.read_csv(folder / name).iloc[::every]
    models = [str(folder / model) if model.endswith(".json") else model for model in runs.model]
    return predictor.runs("training", runs.assign(model=models))


@pytest.fixture(scope="module")
def pretraining(shipped, root):
    return estimated(shipped, root, "training.csv", every=2)


@pytest.mark.parametrize(("origin", "limit_pct"), [("llm-foundry", 7.5), ("ultrascale", 14), ("sprocket", 3)])
def test_pretraining_speed(pretraining, origin, limit_pct):
    errors = run_errors(pretraining[pretraining.origin == origin], ["tokens_per_s"])
    assert errors["tokens_per_s_mean_pct"] < limit_pct
    assert errors["tokens_per_s_in_range_pct"] >= 80
