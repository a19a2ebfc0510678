"""With default settings, "it keeps up" and "every limit is met" hold for as long as the load lasts."""

import json
import math
import re
import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100"}
PLAIN = {"engine": "vllm", "tp": 1, "pp": 1, "mode": "aggregated"}


def write_trace(path, *stretches):
    """Each stretch is (requests, requests a second, input_len, output_len), with even gaps."""
    gaps, inputs, outputs = (
        np.concatenate([np.full(count, values[column]) for count, *values in stretches]) for column in range(3)
    )
    arrivals = np.cumsum(1 / gaps) - 1 / gaps[0]
    pd.DataFrame({"arrival_s": arrivals, "input_len": inputs, "output_len": outputs}).to_csv(path, index=False)
    return path


def test_a_large_fleet_is_judged_once_its_load_has_built_up(shipped):
    """Its first 1,000 requests are 16 a replica, and decode at 9 ms a token."""
    fleet = {**LLAMA, "replicas": 64, "request_rate": 1100, "slo": {"tpot_p95_ms": 15}}
    result = shipped.simulate(**fleet, gpu_price=2)
    long_run = shipped.simulate(**fleet | {"replicas": 8, "request_rate": 1100 / 8}, requests=40_000)
    assert result.tpot_p95_ms == pytest.approx(long_run.tpot_p95_ms, rel=0.06)
    assert not result.meets_limits
    assert result.requests_per_s == pytest.approx(1100)
    assert result.cost_per_million_tokens == pytest.approx(128 / (1100 * 256 * 3600) * 1e6)
    assert "ends before that load has built up" in shipped.simulate(**fleet, requests=1000).verdict


def test_a_part_speaks_for_a_fleet_too_large_to_play_out(shipped):
    flags = {**LLAMA, "input_len": 500, "output_len": 20}
    large = shipped.simulate(**flags, replicas=4096, request_rate=40_960)
    assert (large.total_gpus, large.requests_per_s) == (4096, pytest.approx(40_960))
    assert large.tpot_ms == pytest.approx(shipped.simulate(**flags, replicas=32, request_rate=320).tpot_ms, rel=0.03)
    flooded, one = (shipped.simulate(**flags, replicas=count, request_rate=200 * count) for count in (4096, 1))
    assert flooded.saturated and flooded.capacity_per_s == pytest.approx(4096 * one.capacity_per_s)


@pytest.mark.parametrize("seed", range(4))
def test_the_default_verdict_is_that_of_a_run_ten_times_as_long(shipped, seed):
    generator = np.random.default_rng(seed)
    replicas = int(generator.choice([1, 2, 4, 8]))
    flags = {**LLAMA, "input_len": 2000, "input_len_std": 1000, "output_len": 30, "replicas": replicas}
    flags["request_rate"] = replicas * generator.uniform(8, 14)
    metric = ["ttft_p99_ms", "tpot_p95_ms", "ttft_ms"][seed % 3]
    slo = {metric: getattr(shipped.simulate(**flags, requests=5000, seed=9), metric) * (0.7, 1.4)[seed % 2]}
    default = shipped.simulate(**flags, slo=slo)
    assert default.meets_limits == shipped.simulate(**flags, slo=slo, requests=10 * default.completed).meets_limits


def test_a_growing_queue_shows_the_capacity_and_no_steady_wait(cli):
    command = "simulate Llama-3.1-8B --gpu h100 --input-len 2000 --output-len 50"
    light, over = cli(command, "--request-rate 5,40 --json").json["rows"]
    capacity = f"{over['capacity_per_s']:.3g}"
    assert (light["queue_grows"], over["queue_grows"]) == (False, True)
    assert over["requests_per_s"] == pytest.approx(over["capacity_per_s"])
    page = cli(command, "--request-rate 5,40 --report curve.html").out
    assert f"It can serve about {capacity} requests/s" in page.splitlines()[0]
    assert re.search(r"FAILS: saturated +40 +grows +grows", page)
    assert Path("curve.html").read_text().count(f"capacity: {capacity}") == 3
    assert "It can serve about" in cli(command, "--request-rate 1,2").out.splitlines()[0]
    lead = cli(command, "--request-rate 40 --slo ttft_p99_ms=1e9").out.splitlines()[0]
    assert lead.endswith("It breaks the limit on p99 TTFT.")


def test_a_trace_that_is_overloaded_for_a_while_names_the_stretch(shipped, tmp_path):
    trace = write_trace(tmp_path / "t.csv", (200, 1, 2000, 50), (1200, 40, 2000, 50), (200, 1, 2000, 50))
    result = shipped.simulate(**LLAMA, trace=trace)
    first_s, last_s = map(int, re.match(r"Saturated from (\d+) s to (\d+) s", result.verdict).groups())
    assert (first_s, last_s) == pytest.approx((199, 229), abs=2)
    assert result.saturated and not result.meets_limits
    assert shipped.simulate(**LLAMA, trace=trace, slo={"ttft_p99_ms": 100_000}).meets_limits
    assert not shipped.simulate(**LLAMA, trace=trace, replicas=3).saturated


def test_a_fleet_that_scatters_conversations_has_less_than_its_replicas_capacities(shipped, tmp_path):
    """Each conversation is sent four times. One replica computes a quarter of the prompts, and four nearly all."""
    rows = []
    for number in range(1600):
        conversation = 5 * (number // 20) + number % 5
        hashes = list(range(8 * conversation, 8 * conversation + 8))
        rows.append({"timestamp": 10 * number, "input_length": 4096, "output_length": 4, "hash_ids": hashes})
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    one, four = (shipped.simulate(**LLAMA, trace=tmp_path / "t.jsonl", replicas=count) for count in (1, 4))
    assert four.saturated
    assert four.capacity_per_s == pytest.approx(four.requests_per_s, rel=0.2)
    assert four.capacity_per_s < 2 * one.capacity_per_s


def test_a_plan_is_sized_for_a_late_peak(shipped, tmp_path):
    trace = write_trace(tmp_path / "t.csv", (31_000, 5, 2000, 20), (4000, 50, 2000, 20))
    slo = {"ttft_p99_ms": 1000}
    winner = shipped.plan_serving(**LLAMA, **PLAIN, trace=trace, slo=slo, top=1).best[0]
    assert (winner["replicas"], winner["completed"]) == (3, 35_000)
    assert winner["peak_request_rate"] == pytest.approx(50, rel=0.01)
    flags = {name: winner[name] for name in ("replicas", "token_budget", "max_seqs")}
    whole = shipped.simulate(**LLAMA, **flags, trace=trace, slo=slo)
    assert whole.meets_limits and whole.ttft_p99_ms == winner["ttft_p99_ms"]


def test_a_plan_holds_in_a_burst_that_is_not_the_busiest_stretch_on_average(shipped, tmp_path):
    """The 3,000 requests around the burst take far longer to arrive than those of the plateau."""
    stretches = [(4000, 12, 2000, 20), (3000, 1, 2000, 20), (600, 100, 2000, 20), (3000, 1, 2000, 20)]
    trace = write_trace(tmp_path / "t.csv", *stretches)
    winner = shipped.plan_serving(**LLAMA, **PLAIN, trace=trace, top=1).best[0]
    assert winner["replicas"] > 1
    assert shipped.simulate(**LLAMA, trace=trace, replicas=winner["replicas"]).meets_limits


@pytest.mark.parametrize("flag", ["--trace", "--request-rate 1 --lengths"])
def test_requests_that_the_model_refuses_fail_a_plan(cli, flag):
    write_trace("t.csv", (30_000, 1, 100, 20), (2, 1, 9000, 20))
    refusal = cli("plan serving Llama-3-8B --gpu h100 --slo ttft_p99_ms=2000", flag, "t.csv")
    refusal.assert_refused("2 of 30,002 requests are longer than the model's limit of 8,192", code=1)


def test_a_request_that_the_cache_refuses_rules_a_design_out_wherever_it_stands(cli):
    write_trace("t.csv", (4000, 5, 100, 20), (4000, 0.1, 100, 20), (1, 0.1, 100_000, 20))
    command = "plan serving Llama-3.1-8B --gpu 4090 --engine vllm --pp 1 --mode aggregated --trace t.csv --max-gpus"
    cli(command, "1").assert_refused("the KV cache of one 100,020-token sequence", code=1)
    assert cli(command, "2 --json").json["best"][0]["tp"] == 2


def test_the_printed_check_sends_the_planned_traffic_and_says_what_to_expect(cli, shipped):
    command = "plan serving Qwen3-8B --gpu h100 --max-gpus 1 --max-ttft-ms 300 --max-tpot-ms 30 --search closed-form"
    plan = cli(command, "--json").json
    winner = plan["best"][0]
    words = shlex.split(plan["checks"][0])
    sent = dict(pairwise(words))
    checked = shipped.simulate(
        "Qwen3-8B",
        **{name: winner[name] for name in ("gpu", "engine", "token_budget", "max_seqs")},
        concurrency=int(sent["--max-concurrency"]),
        requests=int(sent["--num-prompts"]),
        output_len_std=256 * json.loads(sent["--random-range-ratio"])["output"] / math.sqrt(3),
    )
    assert plan["check_expects"]["ttft_ms"] == pytest.approx(checked.ttft_ms)
    assert winner["ttft_ms_low"] < checked.ttft_ms <= winner["ttft_ms"]
    assert f"It should show a mean TTFT of {checked.ttft_ms:.0f} ms" in cli(command).out


@pytest.mark.parametrize("load", [{}, {"request_rate": 30}], ids=["closed form", "simulated"])
def test_an_unmeasured_gpu_must_win_by_more_than_its_doubt(shipped, load):
    flags = {"gpu": ["h200", "mi355x"], "input_len": 3000, "output_len": 40, "max_gpus": 6, **PLAIN, **load}
    plan = shipped.plan_serving("Qwen3-8B", gpu_price=[3.5, 4.5], **flags)
    (cheaper,) = plan.worth_a_trial
    assert (plan.best[0]["gpu"], plan.best[0]["margin"], cheaper["gpu"]) == ("h200_sxm", 0, "mi355x")
    assert 0.7 < cheaper["margin"] < 1
    assert shipped.plan_serving("Qwen3-8B", gpu_price=[3.5, 1], **flags).best[0]["gpu"] == "mi355x"


def test_prefill_workers_have_their_own_budget(shipped):
    """SGLang divides its 8,192 tokens among the decode workers' DP attention ranks."""
    layout = {"gpu": "h200", "engine": "sglang", "tp": 1, "attention_dp": 16, "ep": 16, "prefill_tp": 8}
    plan = shipped.plan_serving("DeepSeek-R1", **layout, max_gpus=24, output_len=20, requests=400)
    winner = plan.best[0]
    assert (winner["token_budget"], winner["prefill_token_budget"]) == (512, 8192)
    assert "--chunked-prefill-size 8192" in plan.commands[0]
    assert 17 < winner["request_rate"] < 24
    again = shipped.simulate("DeepSeek-R1", **layout, prefill_workers=1, token_budget=512, requests=10)
    assert again.inputs["prefill_token_budget"] == 8192


CROWDED = {"gpu": "4090", "concurrency": 32, "input_len": 200, "output_len": 4000}


def test_the_simulator_answers_where_the_engine_preempts(shipped):
    simulated = shipped.simulate("Qwen3-8B", **CROWDED)
    alone = shipped.serving("Qwen3-8B", **CROWDED)
    table = shipped.runs("serving", pd.DataFrame([CROWDED | {"concurrency": 2}, CROWDED]), model="Qwen3-8B")
    planned = shipped.plan_serving("Qwen3-8B", **CROWDED, engine="vllm", max_gpus=1).best[0]
    assert (simulated.tpot_ms, simulated.ttft_ms) == pytest.approx((48, 18_000), rel=0.1)
    for answer in (vars(alone), table.iloc[1], planned):
        for name in ("tpot_ms", "ttft_ms", "requests_per_s"):
            assert answer[name] == pytest.approx(getattr(simulated, name))


def test_clients_far_beyond_those_that_run_only_lengthen_the_wait(shipped):
    crowd = CROWDED | {"concurrency": 600, "input_len": 2000, "output_len": 500}
    assert shipped.serving("Qwen3-8B", **crowd).ttft_ms == pytest.approx(
        shipped.simulate("Qwen3-8B", **crowd).ttft_ms, rel=0.05
    )


@pytest.mark.parametrize(("budget", "given"), [(8192, None), (4096, 4096)])
def test_a_prompt_that_fills_the_budget_takes_no_longer_than_a_shorter_one(shipped, budget, given):
    flags = {**LLAMA, "engine": "trtllm", "token_budget": given, "concurrency": 8}
    full, shorter = (shipped.simulate(**flags, input_len=length) for length in (budget, budget - 192))
    assert full.ttft_ms == pytest.approx(shorter.ttft_ms, rel=0.1)
    for result in (full, shipped.serving(**flags, input_len=budget)):
        assert result.inputs["token_budget"] >= budget + 7
        assert any(f"with a token budget of {result.inputs['token_budget']:,}" in note for note in result.notes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("command", ["serving --concurrency 4 --input-len 7373", "step --batch 3 --input-len 100001"])
def test_long_prompts_are_explained_in_numbers(cli, command):
    kernels = cli("estimate", command, "Llama-3.1-8B --gpu h100 --explain --json").json["explanation"]["kernels"]
    assert sum(each["share_of_time"] for each in kernels) == pytest.approx(2)


def test_a_latency_that_keeps_rising_breaks_a_limit_that_it_has_not_reached(shipped):
    """Equal requests herd on SGLang's replicas. Over 2,000,000 of them, this tail reaches 250 ms."""
    fleet = {**LLAMA, "engine": "sglang", "replicas": 60, "request_rate": 1049, "input_len": 500, "output_len": 500}
    result = shipped.simulate(**fleet, slo={"ttft_p95_ms": 130})
    assert result.ttft_p95_ms < 130
    assert (result.still_rising, result.meets_limits) == (("ttft_p95_ms",), False)
