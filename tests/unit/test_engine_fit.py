"""The fit of engine costs and ranges, on runs that a known slower engine is made to give. They are not measurements."""

from dataclasses import asdict, replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

import opcost
from opcost.context import Context, open_context
from opcost.doubt import log_range
from opcost.pipeline.runs.conformal import deployment_weights, fit_widths, interval_score
from opcost.pipeline.runs.corpus import join_corpus
from opcost.pipeline.stages.fit_engines import fit_and_score
from opcost.serving.step.costs import EngineCosts

LOOPS = pd.DataFrame(
    product(["meta-llama/Llama-3.1-8B", "Qwen/Qwen3-8B"], ["first", "second"], [1, 4, 16, 64], [200, 3000]),
    columns=["model", "source", "concurrency", "input_len"],
).assign(gpu="h100_sxm", engine="vllm", output_len=200, requests=256)
DEFAULTS = EngineCosts()
SLOW_HOST = replace(DEFAULTS, step_host_ms=0.9)


@pytest.fixture(scope="module")
def context():
    return open_context()


def measured_under(context, costs):
    export = context.export.with_sections(engines={"vllm": {"costs": asdict(costs), "widths": {}}})
    answers = opcost.Predictor(Context(export)).runs("serving", LOOPS.drop(columns="source"))
    return LOOPS.assign(measured_tpot_ms=answers.tpot_ms, measured_ttft_ms=answers.ttft_ms, set="loops", assumed="")


def fit(context, runs, policy="if_better"):
    return fit_and_score(context, join_corpus([runs]), policy)


def test_a_cost_that_all_sources_show_is_learned_and_exported(context):
    profiles, metrics, _ = fit(context, measured_under(context, SLOW_HOST))
    assert metrics["is_fitted"] == {"vllm": True}
    assert profiles["vllm"]["costs"]["step_host_ms"] > 0.5
    unfitted_pct = metrics["not_fitted"]["loops"]["tpot_mean_pct"]
    for split in ("source_left_out", "family_left_out"):
        assert metrics[split]["loops"]["tpot_mean_pct"] < unfitted_pct / 3


@pytest.mark.parametrize(("policy", "is_fitted"), [("if_better", False), ("never", False), ("always", True)])
def test_a_fit_that_loses_on_an_unseen_source_ships_only_by_force(context, policy, is_fitted):
    runs = measured_under(context, DEFAULTS).where(LOOPS.source == "first", measured_under(context, SLOW_HOST))
    profiles, metrics, _ = fit(context, runs, policy)
    assert metrics["is_fitted"] == {"vllm": is_fitted}
    assert (profiles["vllm"]["costs"] == asdict(DEFAULTS)) != is_fitted


@pytest.mark.parametrize(
    ("split", "own"), [("source", LOOPS.source == "first"), ("family", LOOPS.model.str.contains("Llama"))]
)
def test_a_runs_prediction_does_not_depend_on_the_measurements_that_are_left_out_with_it(context, split, own):
    honest = measured_under(context, SLOW_HOST)
    spoilt = honest.assign(measured_tpot_ms=honest.measured_tpot_ms * np.where(own, 1.1, 1))
    before, after = (fit(context, runs, "always")[2][f"{split}_left_out"] for runs in (honest, spoilt))
    assert after.tpot_ms[own].tolist() == before.tpot_ms[own].tolist()
    assert (after.tpot_ms[~own] > 1.01 * before.tpot_ms[~own]).all()


def test_the_interval_score_is_the_width_and_twenty_times_a_miss():
    scores = interval_score(np.array([0, 0.25, -0.2]), np.full(3, 0.1), np.full(3, 0.2))
    assert scores == pytest.approx([0.3, 0.3 + 20 * 0.05, 0.3 + 20 * 0.1])


@pytest.mark.parametrize("seed", range(3))
def test_each_kind_of_run_gets_the_range_that_holds_nine_in_ten_of_it(seed):
    experts = np.arange(4000) % 2
    errors = np.random.default_rng(seed).normal(size=4000) * np.where(experts, 0.2, 0.05)
    start = {"any": (0.15, 0.15), "experts": (0.15, 0.15), "pipeline": (0.3, 0.4)}
    widths = fit_widths(errors, {"any": 1, "experts": experts}, np.ones(4000), start)
    assert log_range(widths, {"any": 1}) == pytest.approx([1.645 * 0.05] * 2, rel=0.15)
    assert log_range(widths, {"any": 1, "experts": 1}) == pytest.approx([1.645 * 0.2] * 2, rel=0.15)
    assert widths["pipeline"] == [0.3, 0.4]


def test_many_runs_of_one_deployment_narrow_a_range_far_less_than_many_deployments():
    def width(deployments):
        weights = deployment_weights(pd.Series(deployments))
        return fit_widths(np.linspace(-0.01, 0.01, 1000), {"any": 1}, weights, {"any": (0.2, 0.2)})["any"][1]

    assert width(np.zeros(1000)) > 0.1
    assert width(np.arange(1000) // 10) < 0.03


def test_the_shipped_ranges_follow_the_evidence(shipped):
    def width(model="Qwen3-32B", gpu="h100", **flags):
        ends = shipped.serving(model, gpu=gpu, concurrency=8, requests=80, **flags).ranges["tpot_ms"]
        return ends.high / ends.low

    dense = width()
    assert 1.15 < dense < 1.4
    assert min(width("Qwen3-30B-A3B"), width(pp=2), width(gpu="h800")) > dense
