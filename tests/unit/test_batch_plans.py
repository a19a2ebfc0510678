"""The cheapest way through a number of documents."""

import math

import pandas as pd
import pytest

import opcost

ONE_DESIGN = {"model": "Qwen3-8B", "gpu": "h100", "engine": "vllm", "tp": 1, "pp": 1, "token_budget": 8192}
# One request at a time, so that the job takes the sum of its steps.
IN_TURN = {**ONE_DESIGN, "input_len": 1000, "output_len": 11, "max_seqs": 1, "gpu_price": 2.0}
COMMAND = "plan batch Qwen3-8B --gpu h100 --engine vllm --tp 1 --pp 1 --token-budget 8192 --max-seqs 64"


@pytest.fixture(scope="module")
def request_h(shipped):
    timer = shipped.step_timer("Qwen3-8B", gpu="h100")
    return (timer(prompts=[(1000, 0)]) + sum(timer(decoding=[1000 + step]) for step in range(1, 11))) / 3.6e6


def test_hours_are_the_sum_of_the_steps_and_the_cost_is_their_rent(shipped, request_h):
    winner = shipped.plan_batch(**IN_TURN, requests=1e8).best[0]
    assert winner["total_gpus"] == 1
    assert winner["hours"] == pytest.approx(1e8 * request_h, rel=0.01)
    assert winner["cost"] == pytest.approx(2 * winner["hours"])
    assert winner["cost_per_million_tokens"] == pytest.approx(winner["cost"] / (100 * 11))
    assert winner["hours_low"] < winner["hours"] < winner["hours_high"]
    assert winner["cost_high"] == pytest.approx(2 * winner["hours_high"])


def test_a_deadline_takes_the_fewest_replicas_that_meet_it(shipped, request_h):
    deadline_h = 1e6 * request_h / 4.5
    plan = shipped.plan_batch(**IN_TURN, requests=1e6, deadline_h=deadline_h, max_gpus=16)
    winner = plan.best[0]
    assert (winner["replicas"], winner["total_gpus"]) == (5, 5)
    assert winner["hours"] == pytest.approx(0.9 * deadline_h, rel=0.01)
    assert winner["cost"] == pytest.approx(5 * 2 * winner["hours"])
    assert [(row["replicas"], row["meets_limits"]) for row in plan.frontier] == [
        *((1, False), (2, False), (4, False)),
        *((5, True), (8, True), (16, True)),
    ]
    careful = shipped.plan_batch(**IN_TURN, requests=1e6, deadline_h=deadline_h, max_gpus=16, pessimistic=True).best[0]
    assert careful["replicas"] == math.ceil(4.5 * winner["hours_high"] / winner["hours"])
    assert careful["hours_high"] <= deadline_h


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [({}, "give --max-gpus 21"), ({"max_gpus": 64, "slo": {"cost_per_hour": 10}}, "give --slo cost_per_hour=42")],
)
def test_a_deadline_out_of_reach_is_refused_with_what_would_meet_it(shipped, request_h, flags, remedy):
    with pytest.raises(opcost.DoesNotFitError, match=f"It would with 21 GPUs: {remedy}."):
        shipped.plan_batch(**IN_TURN, requests=1e6, deadline_h=1e6 * request_h / 20.5, **flags)


def test_it_is_within_5_percent_of_simulating_200_000_requests_whole(shipped):
    lengths = {"input_len": 600, "input_len_std": 500, "output_len": 60, "output_len_std": 60}
    plan = shipped.plan_batch(**ONE_DESIGN, **lengths, max_seqs=256, requests=200_000, replicas=40, max_gpus=40)
    whole = shipped.simulate(**plan.config)
    assert (whole.completed, whole.total_gpus) == (200_000, 40)
    assert plan.best[0]["hours"] == pytest.approx(whole.duration_s / 3600, rel=0.05)


def test_a_fleet_ends_with_the_replica_that_got_the_most_work(shipped):
    """A request's time follows its prompt. The highest of 400 normal draws lies 2.97 deviations above their mean."""
    flags = {**IN_TURN, "input_len": 4000, "input_len_std": 1000, "output_len": 1, "max_gpus": 400}
    alone, fleet = (shipped.plan_batch(**flags, replicas=n, requests=n * 10_000).best[0]["hours"] for n in (1, 400))
    assert fleet / alone - 1 == pytest.approx(2.97 * 0.25 / math.sqrt(10_000), rel=0.1)


def test_a_short_job_on_a_large_fleet_ends_with_its_longest_answer(shipped):
    """How long that is, is chance, so several seeds are averaged."""
    lengths = {"input_len": 1000, "output_len": 200, "output_len_std": 200}
    fleet = {**ONE_DESIGN, **lengths, "max_seqs": 64, "requests": 40_000, "replicas": 500, "max_gpus": 500}
    plans = [shipped.plan_batch(**fleet, seed=seed) for seed in range(4)]
    whole_h = sum(shipped.simulate(**plan.config).duration_s for plan in plans) / 3600
    assert sum(plan.best[0]["hours"] for plan in plans) == pytest.approx(whole_h, rel=0.05)


def test_a_small_batch_is_simulated_whole(shipped):
    plan = shipped.plan_batch(**ONE_DESIGN, max_seqs=64, output_len_std=200, requests=30, replicas=2)
    assert plan.best[0]["hours"] == pytest.approx(shipped.simulate(**plan.config).duration_s / 3600)


def test_prices_decide_between_gpus_and_an_api_is_held_against_the_whole_batch(shipped):
    flags = ONE_DESIGN | {"gpu": ["h100", "l40s"], "max_seqs": 64, "requests": 1e6, "api_price": [1, 0.25, 4]}
    flags |= {"input_len": 1000, "prefix_len": 400, "output_len": 100}
    assert shipped.plan_batch(**flags, gpu_price=[1, 1]).best[0]["gpu"] == "h100_sxm"
    plan = shipped.plan_batch(**flags, gpu_price=[10, 1])
    assert [row["gpu"] for row in plan.best_per_gpu] == ["l40s", "h100_sxm"]
    assert plan.api_cost == pytest.approx(600 * 1 + 400 * 0.25 + 100 * 4, rel=1e-5)
    # Of a million draws from a million prefixes, a share of 1 / e repeat an earlier one.
    scattered = shipped.plan_batch(**flags | {"gpu": "h100"}, prefix_count=10**6)
    assert scattered.api_cost == pytest.approx(1000 - 0.75 * 400 / math.e + 100 * 4)


def test_the_command_writes_rows_and_a_config_that_gives_the_same_plan(cli):
    done = cli(COMMAND, "--gpu-price 2 --requests 1,000,000 --deadline-h 8 --out rows.csv --save batch.yaml")
    row = pd.read_csv("rows.csv").iloc[0]
    assert f"Rent {row.total_gpus} h100_sxm GPUs" in done.out
    assert f"takes {row.hours:.3g} hours (90% range" in done.out
    assert "vllm serve Qwen/Qwen3-8B" in done.out
    assert cli("plan batch --config batch.yaml --json").json["best"][0]["cost"] == pytest.approx(row.cost)


@pytest.mark.parametrize(
    ("flags", "cause", "code"),
    [
        ("", "requests is missing", 2),
        ("--requests 2.5", "whole number", 2),
        ("--requests 1e13", "at most 1,000,000,000,000", 2),
        ("--requests 9 --slo ttft_ms=100", "only a limit on cost_per_hour", 2),
        ("--requests 9 --gpu-price 3 --slo cost_per_hour=2", "the smallest fleet costs 3 an hour", 1),
    ],
)
def test_what_is_no_batch_is_refused(cli, flags, cause, code):
    cli(COMMAND, flags).assert_refused(cause, code=code)
