"""Serving plans for real traffic, which the simulator decides."""

import math
from pathlib import Path

import numpy as np
import pytest

from opcost.architectures.loading import load_architecture
from opcost.plan.serving.demand import summarise_demand
from opcost.plan.serving.designer import Designer
from opcost.plan.serving.designs import Ladders, other_settings
from opcost.plan.serving.outcomes import KEEPS_UP
from opcost.plan.serving.request import serving_request
from opcost.plan.serving.sizing import FRESH_SEEDS
from opcost.plan.serving.space import survey_space
from opcost.plan.serving.trials import FULL, SINGLE, Trials

SLO = {"ttft_p99_ms": 700, "tpot_p95_ms": 20}
LENGTHS = {"input_len": 2500, "input_len_std": 800, "output_len": 40, "output_len_std": 20, "prefix_len": 1000}
REPRODUCED_BY = ("gpu", "engine", "tp", "pp", "ep", "attention_dp", "replicas", "token_budget", "max_seqs")


def simulated(shipped, row, **changes):
    flags = {name: row[name] for name in (*REPRODUCED_BY, "request_rate", "requests", "seed")}
    return shipped.simulate("Qwen3-8B", **LENGTHS, slo=SLO, **flags | changes)


@pytest.fixture(scope="module")
def plan(shipped):
    fleet = {"gpu": ["h100", "h200"], "gpu_price": [2.5, 3.5], "max_gpus": 16, "engine": "vllm", "tp": 1, "pp": 1}
    return shipped.plan_serving(
        "Qwen3-8B", **fleet, **LENGTHS, slo=SLO, request_rate=80, requests=500, mode="aggregated"
    )


def test_the_winner_holds_on_other_seeds_and_breaks_with_fewer_replicas(shipped, plan):
    winner = plan.best[0]
    assert all(simulated(shipped, winner, seed=seed).meets_limits for seed in range(101, 106))
    assert not simulated(shipped, winner, replicas=math.floor(0.7 * winner["replicas"])).meets_limits


def test_simulate_reproduces_every_row(shipped, plan):
    assert {row["gpu"] for row in plan.best_per_gpu} == {"h100_sxm", "h200_sxm"}
    for row in plan.best:
        result = simulated(shipped, row)
        assert (result.ttft_p99_ms, result.tpot_p95_ms) == (row["ttft_p99_ms"], row["tpot_p95_ms"])
        assert row["ttft_p99_ms_low"] < row["ttft_p99_ms"] < row["ttft_p99_ms_high"]


def test_the_headroom_ends_where_a_limit_breaks(shipped, plan):
    rate = 80 * (1 + plan.headroom)
    assert plan.headroom >= 0.1
    assert simulated(shipped, plan.best[0], request_rate=0.97 * rate).meets_limits
    assert not simulated(shipped, plan.best[0], request_rate=1.15 * rate).meets_limits
    assert [row["meets_limits"] for row in plan.load_curve] == [row["load"] <= 1.001 * rate for row in plan.load_curve]


def test_tokens_cost_what_the_gpus_do_at_the_users_rate(plan):
    prices = {"h100_sxm": 2.5, "h200_sxm": 3.5}
    assert plan.ranked_by == "cost_per_hour"
    assert [row["cost_per_hour"] for row in plan.best] == sorted(row["cost_per_hour"] for row in plan.best)
    for row in plan.best:
        assert row["cost_per_hour"] == prices[row["gpu"]] * row["total_gpus"]
        assert row["cost_per_million_tokens"] == pytest.approx(row["cost_per_hour"] / (80 * 40 * 3600) * 1e6)


def test_pruning_keeps_the_winner_of_simulating_everything(shipped):
    flags = {
        "max_gpus": 2,
        "engine": "vllm,sglang",
        "pp": 1,
        "mode": "aggregated",
        "request_rate": 14,
        "requests": 100,
        "slo": SLO,
        **LENGTHS,
    }
    context = shipped._context
    request = serving_request({"model": "Qwen3-8B", "gpu": ["h100", "a100"], "gpu_price": [2.5, 1.3], **flags})
    demand = summarise_demand(request, load_architecture(request.base.model))
    trials = Trials(context, request, demand)
    ladders = Ladders(request, demand)
    costs = {}
    for usual in Designer(context, request, demand, survey_space(context, request, demand)).designs():
        for design in (usual, *other_settings(request, usual)):
            for replicas in range(1, 2 // design.choice.gpus + 1):
                rung = ladders.rung(design, replicas, 0, 14)
                if all(trials.outcome(design, rung, 1.1, FULL, seed).holds for seed in (0, *FRESH_SEEDS)):
                    case = design.choice.case
                    costs[design.gpu, case.engine, case.tp, replicas, design.token_budget, design.max_seqs] = rung.score
    winner = shipped.plan_serving("Qwen3-8B", gpu=["h100", "a100"], gpu_price=[2.5, 1.3], top=1, **flags).best[0]
    chosen = tuple(winner[name] for name in ("gpu", "engine", "tp", "replicas", "token_budget", "max_seqs"))
    assert costs[chosen] == min(costs.values()) < max(costs.values())


def test_without_a_rate_the_highest_that_meets_the_limits_is_found(shipped):
    flags = {"gpu": "h100", "engine": "sglang", "max_gpus": 1, "requests": 400}
    winner = shipped.plan_serving("Qwen3-8B", **flags, **LENGTHS, slo=SLO).best[0]
    assert simulated(shipped, winner, seed=7).meets_limits
    assert not simulated(shipped, winner, request_rate=1.4 * winner["request_rate"]).meets_limits


def test_a_limit_on_the_gaps_finds_a_smaller_token_budget(shipped):
    """A whole prompt of 6,000 tokens stalls the others for some 150 ms."""
    traffic = {"input_len": 6000, "output_len": 30, "request_rate": 2, "requests": 200}
    plan = shipped.plan_serving("Qwen3-8B", gpu="h100", engine="vllm", max_gpus=1, **traffic, slo="itl_p99_ms=50")
    assert plan.best[0]["token_budget"] == 512
    assert "--max-num-batched-tokens 512" in plan.commands[0]


def test_pessimism_holds_the_limits_at_the_worse_end(shipped):
    flags = {
        "gpu": "h100",
        "engine": "vllm",
        "tp": 1,
        "pp": 1,
        "mode": "aggregated",
        "requests": 150,
        "token_budget": 2048,
    }
    flags |= LENGTHS
    winner = shipped.plan_serving("Qwen3-8B", **flags, request_rate=20, max_tpot_ms=14, pessimistic=True).best[0]
    assert winner["tpot_ms"] < winner["tpot_ms_high"] <= 14


def test_a_trace_is_planned_for_at_its_pace(cli):
    arrivals = np.cumsum(np.random.default_rng(0).exponential(1 / 15, 400))
    rows = [f"{second:.3f},2000,30" for second in arrivals]
    Path("trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *rows]))
    flags = "plan serving Qwen3-8B --gpu h100 --engine vllm --tp 1 --pp 1 --mode aggregated --trace trace.csv --json"
    plans = [cli(flags, "--slo ttft_p95_ms=400", pace).json for pace in ("", "--speed-up 3")]
    assert plans[0]["best"][0]["replicas"] < plans[1]["best"][0]["replicas"]
    assert (plans[0]["best"][0]["completed"], plans[0]["best"][0]["refused"]) == (400, 0)


def test_disaggregated_are_simulated_and_reproduced(shipped):
    flags = {"gpu": "h100", "engine": "sglang", "tp": 1, "mode": "disaggregated", "request_rate": 30, "requests": 400}
    winner = shipped.plan_serving("Qwen3-8B", **flags, pp=1, **LENGTHS, slo=SLO).best[0]
    result = simulated(shipped, winner, prefill_workers=winner["prefill_workers"], prefill_tp=winner["prefill_tp"])
    assert (result.total_gpus, result.ttft_p99_ms) == (winner["total_gpus"], winner["ttft_p99_ms"])


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ("--request-rate 500", "--request-rate 500 binds"),
        ("--request-rate 1 --slo tpot_p95_ms=1", "--slo tpot_p95_ms=1 binds"),
        ("--slo ttft_p99_ms=1", "--slo ttft_p99_ms=1 binds"),
        ("--request-rate 1 --slo tokens_per_s_per_gpu=900", "--slo tokens_per_s_per_gpu=900 binds (it is 256)"),
    ],
)
def test_no_plan_names_the_limit_that_binds(cli, flags, fragment):
    refusal = cli("plan serving Qwen3-8B --gpu h100 --engine vllm --max-gpus 1 --requests 200", flags)
    refusal.assert_refused(fragment, "Nearest miss", code=1)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("Qwen3-8B", {"engine": "vllm", "tp": 1, "pp": 2, "input_len": 4000, "prefix_len": 3000}),
        ("Qwen3-8B", {"engine": "sglang", "tp": 1, "pp": 1, "input_len": 6000, "output_len_std": 30}),
        ("Qwen3-30B-A3B", {"engine": "trtllm", "tp": 1, "ep": 2, "attention_dp": 2, "input_len": 8000}),
    ],
)
def test_the_closed_form_never_understates_what_a_design_serves(shipped, model, flags):
    context = shipped._context
    request = serving_request({"model": model, "gpu": "h100", "mode": "aggregated", "output_len": 40, **flags})
    demand = summarise_demand(request, load_architecture(request.base.model))
    design = Designer(context, request, demand, survey_space(context, request, demand)).designs()[0]
    rung = Ladders(request, demand).rung(design, 1, 0, design.ceiling.most_per_s)
    use = Trials(context, request, demand).outcome(design, rung, 1.0, SINGLE).strains[KEEPS_UP]
    assert 1 < use < 1.6


def test_prefill_workers_are_simulated_in_the_layout_that_the_plan_prints(shipped):
    layout = {"gpu": "h200", "engine": "sglang", "tp": 1, "attention_dp": 2, "ep": 2, "request_rate": 40}
    row = shipped.plan_serving("Qwen3-30B-A3B", mode="disaggregated", max_gpus=16, **layout).best[0]
    names = ("replicas", "prefill_workers", "token_budget", "max_seqs", "prefill_token_budget", "prefill_max_seqs")
    simulated = shipped.simulate("Qwen3-30B-A3B", **layout, **{name: row[name] for name in names})
    assert (row["prefill_attention_dp"], row["total_gpus"]) == (2, simulated.total_gpus)
    assert row["ttft_ms"] == pytest.approx(simulated.ttft_ms)
