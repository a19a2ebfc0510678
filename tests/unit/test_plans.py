import itertools
import shlex

import pandas as pd
import pytest

SMALL = {"model": "Qwen3-8B", "gpu": "h100", "input_len": 6000, "output_len": 500}
LIMITS = {"max_ttft_ms": 900, "max_tpot_ms": 18}


def test_the_winner_equals_exhaustive_search(shipped):
    space = itertools.product(["vllm", "sglang", "trtllm"], [(1, 1), (2, 1), (1, 2)], range(1, 200))
    cases = pd.DataFrame(
        [(engine, *layout, n) for engine, layout, n in space], columns=["engine", "tp", "pp", "concurrency"]
    )
    rows = shipped.runs("serving", cases, **SMALL).query("ttft_ms <= 900 and tpot_ms <= 18")
    expected = rows.loc[rows.tokens_per_s_per_gpu.idxmax()]
    winner = shipped.plan_serving(**SMALL, **LIMITS, max_gpus=2, mode="aggregated").best[0]
    for name in ("engine", "tp", "pp", "concurrency"):
        assert winner[name] == expected[name]
    assert winner["output_tokens_per_s"] == pytest.approx(2 * expected.tokens_per_s_per_gpu)


def test_the_frontier_is_undominated_and_pessimism_is_stricter(shipped):
    plan, careful = (shipped.plan_serving(**SMALL, **LIMITS, max_gpus=4, pessimistic=flag) for flag in (False, True))
    frontier = pd.DataFrame(plan.frontier)
    assert frontier.tokens_per_s_per_user.is_monotonic_decreasing
    assert frontier.tokens_per_s_per_gpu.is_monotonic_increasing
    assert careful.best[0]["tpot_ms_high"] <= 18
    assert careful.best[0]["tokens_per_s_per_gpu"] < plan.best[0]["tokens_per_s_per_gpu"]


def test_a_request_rate_gets_the_fewest_gpus_and_a_price_its_cost(cli):
    flags = (
        "plan serving Qwen3-8B --gpu h100 --input-len 6000 --output-len 500 --request-rate 12 --gpu-price 3.6 --json"
    )
    winner = cli(flags, "--max-gpus 16").json["best"][0]
    assert winner["requests_per_s"] >= 12
    assert winner["cost_per_million_tokens"] == pytest.approx(1000 / winner["tokens_per_s_per_gpu"])
    cli(flags, f"--max-gpus {winner['total_gpus'] - 1}").assert_refused(
        "--request-rate 12 binds", "Nearest miss", code=1
    )


def test_separate_workers_match_rates_and_count_the_transfer(shipped):
    plan = shipped.plan_serving(**SMALL, mode="disaggregated", engine="sglang", pp=1)
    winner = plan.best[0]
    prefill = shipped.step("Qwen3-8B", gpu="h100", engine="sglang", tp=winner["prefill_tp"], input_len=6000)
    assert winner["requests_per_s"] / winner["replicas"] < winner["prefill_workers"] * 1000 / prefill.prefill_ms
    transfer_ms = 6000 * 147456 / winner["tp"] / 50e6
    assert winner["ttft_ms"] > prefill.prefill_ms + transfer_ms
    assert [command.split()[-1] for command in plan.commands] == ["prefill", "decode"]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (
            "vllm",
            "vllm serve Qwen/Qwen3-30B-A3B --tensor-parallel-size 1 --data-parallel-size 2 --enable-expert-parallel",
        ),
        ("sglang", "--model-path Qwen/Qwen3-30B-A3B --tp-size 2 --ep-size 2 --dp-size 2 --enable-dp-attention"),
        ("trtllm", "trtllm-serve Qwen/Qwen3-30B-A3B --tp_size 2 --ep_size 2 --enable_attention_dp --max_batch_size 8"),
    ],
)
def test_flags_pin_choices_and_reach_the_launch_command(shipped, engine, expected):
    pins = {"engine": engine, "tp": 1, "ep": 2, "attention_dp": 2, "concurrency": 16}
    plan = shipped.plan_serving("Qwen3-30B-A3B", gpu="h200", **pins)
    assert plan.searched == 1
    assert expected in shlex.join(shlex.split(plan.commands[0]))


@pytest.mark.parametrize(
    ("flags", "fragment", "code"),
    [
        (
            "Qwen3-8B --gpu h100 --max-gpus 1 --max-tpot-ms 0.5 --max-ttft-ms 900",
            "qualifies: --max-tpot-ms 0.5 binds",
            1,
        ),
        ("DeepSeek-R1 --gpu h100 --max-gpus 2", "does not fit in memory", 1),
        ("Qwen3-8B --gpu h100 --max-gpus 1000000", "at most 4,096", 2),
        ("Qwen3-8B --gpu h100 --tp 3", "must divide", 2),
        ("Qwen3-8B --gpu h100,h200 --gpu-price 3", "give one each", 2),
    ],
)
def test_no_plan_names_the_cause(cli, flags, fragment, code):
    cli("plan serving", flags).assert_refused(fragment, code=code)


@pytest.mark.parametrize(("global_batch", "micro_batch"), [(None, 48), (192, 48), (256, 32)])
def test_training_picks_the_largest_micro_batch_that_fits(shipped, sample, global_batch, micro_batch):
    settings = {"seq_len": 1024, "precision": "amp", "compile": True, "global_batch": global_batch}
    winner = shipped.plan_training(sample / "sweep_model.json", gpu="h100", **settings).best[0]
    assert (winner["micro_batch"], winner["recompute"]) == (micro_batch, "none")


def test_training_plans_keep_the_global_batch(shipped, cli):
    plan = shipped.plan_training("Llama-3.1-8B", gpu="h100", gpus=8, global_batch=16, seq_len=8192)
    assert {option["tokens_per_step"] for option in plan.best} == {16 * 8192}
    assert set(plan.to_frame()["list"]) == {"best", "frontier"}
    cli("plan training Llama-3.1-70B --gpu h100").assert_refused("memory binds", "Nearest miss", code=1)
