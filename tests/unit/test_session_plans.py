"""Serving plans for sessions: the router, the offload, and their check."""

import shlex

import pytest
import yaml

from opcost import DoesNotFitError

CHAT = {"turns": 8, "input_len": 6000, "turn_input_len": 200, "output_len": 60, "think_time_s": 20}
FLEET = {"gpu": "h100", "tp": 1, "pp": 1, "mode": "aggregated", "token_budget": 8192, "max_seqs": 256, "top": 1}
ASKED = {"model": "Llama-3.1-8B", "request_rate": 30, "slo": {"ttft_p90_ms": 700}, "max_gpus": 16} | CHAT | FLEET


def value(command, flag):
    words = shlex.split(command)
    return words[words.index(flag) + 1]


@pytest.fixture(scope="module")
def plan(shipped):
    return shipped.plan_serving(**ASKED, engine="vllm", gpu_price=2.5)


def test_a_plan_takes_the_router_and_the_offload_that_save_gpus(shipped, plan):
    winner = plan.best[0]
    assert (winner["router"], winner["offload_gb"] > 0) == ("cache-aware", True)
    others = [row for row in plan.reuse_options if not row["is_winner"]]
    assert len(others) == 3
    assert all(row["total_gpus"] > winner["total_gpus"] for row in others)
    again = shipped.simulate(**plan.config)
    assert again.meets_limits
    assert (again.ttft_p90_ms, again.cost_per_session) == pytest.approx(
        (winner["ttft_p90_ms"], winner["cost_per_session"])
    )
    assert not shipped.simulate(**plan.config | {"router": "least-loaded", "offload_gb": 0}).meets_limits


def test_the_commands_start_both(plan):
    assert value(plan.router, "--policy") == "cache_aware"
    assert float(value(plan.commands[0], "--kv-offloading-size")) == pytest.approx(
        plan.best[0]["offload_gb"] / 1.0737, rel=1e-3
    )


def test_the_check_sends_the_planned_sessions_through_the_router(plan):
    (check,) = plan.checks
    asked = {"--conversation-turn-mean": 8, "--conversation-turn-delay-mean": 20_000, "--output-tokens-mean": 60}
    asked |= {"--synthetic-input-tokens-mean": 200, "--user-context-prompt-length": 5800}
    assert {flag: int(value(check, flag)) for flag in asked} == pytest.approx(asked, abs=2)
    assert value(check, "--url") == "http://localhost:8000"
    assert int(value(check, "--concurrency")) == pytest.approx(30 / 8 * 7 * 20, rel=0.1)
    assert plan.check_expects["tpot_ms"] == pytest.approx(plan.best[0]["tpot_ms"], rel=0.3)


def test_offload_that_saves_nothing_is_left_out(shipped):
    winner = shipped.plan_serving(**ASKED | {"request_rate": 1, "think_time_s": 1}, engine="vllm").best[0]
    assert (winner["total_gpus"], winner["offload_gb"]) == (1, 0)


def test_pins_are_kept_in_each_engines_words(shipped):
    pins = ASKED | {
        "request_rate": 2,
        "requests": 80,
        "tp": 2,
        "replicas": 2,
        "offload_gb": 100,
        "router": "round-robin",
    }
    sglang = shipped.plan_serving(**pins, engine="sglang")
    assert (value(sglang.commands[0], "--hicache-size"), value(sglang.router, "--policy")) == ("50", "round_robin")
    trtllm = shipped.plan_serving(**pins | {"router": "cache-aware"}, engine="trtllm", chunked_prefill=True)
    assert yaml.safe_load(trtllm.config_files["replica.yaml"])["kv_cache_config"]["host_cache_size"] == 50e9
    assert any("Dynamo" in note for note in trtllm.notes)
    split = shipped.plan_serving(**pins | {"mode": "disaggregated", "router": "cache-aware"}, engine="vllm")
    assert ["OffloadingConnector" in command for command in split.commands] == [True, False]
    assert value(split.router, "--prefill-policy") == "cache_aware"


def test_sessions_that_mostly_outgrow_the_model_are_refused(shipped):
    with pytest.raises(DoesNotFitError, match="outgrow the context: session 1 at turn 15"):
        shipped.plan_serving(**ASKED | {"turns": 20, "turn_input_len": 9000})


def test_of_several_numbers_of_sessions_the_one_whose_contexts_fit_wins(shipped):
    flags = CHAT | FLEET | {"think_time_s": 1, "concurrency": [32, 160], "max_gpus": 2, "offload_gb": 0}
    plan = shipped.plan_serving("Llama-3.1-8B", **flags, engine="vllm")
    assert (plan.best[0]["concurrency"], plan.best[0]["live_sessions"]) == (32, 64)
    assert shipped.simulate(**plan.config).requests_per_s == pytest.approx(plan.best[0]["requests_per_s"], rel=0.03)


def test_a_system_prompt_does_not_pile_sessions_on_one_replica(shipped):
    agents = {"turns": 12, "input_len": 14_000, "prefix_len": 12_000, "turn_input_len": 1000, "think_time_s": 8}
    plan = shipped.plan_serving(**ASKED | agents | {"request_rate": 12, "offload_gb": 0}, engine="sglang")
    assert (plan.best[0]["router"], value(plan.router, "--cache-threshold")) == ("cache-aware", "0.87")
    tuned, untuned = (shipped.simulate(**plan.config | {"cache_threshold": each}) for each in (0.87, None))
    assert (tuned.meets_limits, untuned.meets_limits) == (True, False)
    assert "Try --cache-threshold 0.87." in " ".join(untuned.notes)
