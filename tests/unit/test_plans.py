"""Serving plans for clients in a closed loop, which the closed form answers alone."""

import itertools
import tracemalloc

import pandas as pd
import pytest

SMALL = {"model": "Qwen3-8B", "gpu": "h100", "input_len": 6000, "output_len": 500}
LIMITS = {"max_ttft_ms": 900, "max_tpot_ms": 18, "search": "closed-form"}


def test_the_winner_equals_exhaustive_search(shipped):
    space = itertools.product(["vllm", "sglang", "trtllm"], [1, 2], range(1, 100))
    cases = pd.DataFrame(space, columns=["engine", "tp", "concurrency"])
    rows = shipped.runs("serving", cases, **SMALL).query("ttft_ms <= 900 and tpot_ms <= 18")
    expected = rows.loc[rows.tokens_per_s_per_gpu.idxmax()]
    winner = shipped.plan_serving(**SMALL, **LIMITS, max_gpus=2, mode="aggregated", pp=1).best[0]
    for name in ("engine", "tp", "concurrency"):
        assert winner[name] == expected[name]
    assert winner["output_tokens_per_s"] == pytest.approx(2 * expected.tokens_per_s_per_gpu)


def test_the_frontier_is_undominated_and_marks_the_rows_that_fail(shipped):
    frontier = pd.DataFrame(shipped.plan_serving(**SMALL, **LIMITS, max_gpus=4).frontier)
    assert frontier.tokens_per_s_per_user.is_monotonic_decreasing
    assert frontier.tokens_per_s_per_gpu.is_monotonic_increasing
    assert set(frontier.meets_limits) == {True, False}
    assert list(frontier.meets_limits) == list(frontier.tpot_ms <= 18)


def test_pessimism_is_stricter(shipped):
    plan, careful = (shipped.plan_serving(**SMALL, **LIMITS, max_gpus=2, pessimistic=flag) for flag in (False, True))
    assert careful.best[0]["tpot_ms_high"] <= 18
    assert careful.best[0]["tokens_per_s_per_gpu"] < plan.best[0]["tokens_per_s_per_gpu"]


def test_a_doubtful_layout_leads_only_by_more_than_its_margin(shipped):
    plan = shipped.plan_serving("Qwen3-32B", gpu="h100", engine="sglang", max_gpus=4, top=50)
    standings = [row["tokens_per_s_per_gpu"] / (1 + row["margin"]) for row in plan.best]
    assert standings == sorted(standings, reverse=True)
    for row in plan.best:
        assert (row["margin"] > 0.05) == (row["pp"] > 1 or row["mode"] == "disaggregated")
    on_paper = max(plan.best, key=lambda row: row["tokens_per_s_per_gpu"])
    assert on_paper["margin"] > 0, "this case no longer shows a curse; find one that does"
    assert plan.best[0]["margin"] == 0
    assert plan.worth_a_trial == (on_paper,)


def test_a_layout_that_the_user_pins_carries_no_margin(shipped):
    assert shipped.plan_serving("Qwen3-8B", gpu="h100", pp=2, max_gpus=2).best[0]["margin"] == 0


def test_lists_of_engines_and_concurrencies_are_searched(cli):
    plan = cli("plan serving Qwen3-8B --gpu h100 --max-gpus 1 --engine vllm,sglang --concurrency 1,8,64 --json").json
    assert plan["searched"] == 6
    assert {(row["engine"], row["concurrency"]) for row in plan["best"]} == {("vllm", 64), ("sglang", 64)}


def test_idle_gpus_are_paid_for_at_a_pinned_concurrency_too(shipped):
    plan = shipped.plan_serving(
        "Qwen3-8B", gpu="h100", concurrency=64, request_rate=2, gpu_price=3.6, search="closed-form"
    )
    assert plan.best[0]["cost_per_million_tokens"] == pytest.approx(1000 / (2 * 256))
    assert plan.headroom == pytest.approx(plan.best[0]["requests_per_s"] / 2 - 1)


def test_disaggregated_match_rates_and_count_the_transfer(shipped):
    winner = shipped.plan_serving(**SMALL, mode="disaggregated", engine="sglang", pp=1).best[0]
    prefill = shipped.step("Qwen3-8B", gpu="h100", engine="sglang", tp=winner["prefill_tp"], input_len=6000)
    assert winner["requests_per_s"] / winner["replicas"] < winner["prefill_workers"] * 1000 / prefill.prefill_ms
    transfer_ms = 6000 * 147456 / winner["tp"] / 50e6
    assert winner["ttft_ms"] > prefill.prefill_ms + transfer_ms


def test_a_search_never_holds_all_its_candidates_at_once(shipped):
    flags = {"gpu": "h100", "engine": "sglang", "max_gpus": 64}
    shipped.plan_serving("Qwen3-8B", **flags, mode="aggregated")  # loads the tables
    tracemalloc.start()
    plan = shipped.plan_serving("Qwen3-8B", **flags)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < plan.searched * 21 * 8  # what the result columns alone would take


@pytest.mark.parametrize(
    ("flags", "fragment", "code"),
    [
        (
            "Qwen3-8B --max-gpus 1 --search closed-form --max-tpot-ms 0.5 --max-ttft-ms 900",
            "qualifies: --slo tpot_ms=0.5 binds",
            1,
        ),
        ("DeepSeek-R1 --max-gpus 2", "does not fit in memory", 1),
        ("Qwen3-8B --max-gpus 1000000", "at most 4,096", 2),
        ("Qwen3-8B --tp 3", "must divide", 2),
        ("Qwen3-8B --gpu-price 3,4", "as many prices", 2),
        ("Qwen3-8B --max-gpus 1 --mode disaggregated", "needs more than --max-gpus 1", 1),
        ("Qwen3-8B --max-gpus 2 --replicas 3", "3 replicas need more", 1),
        ("Qwen3-8B --mode aggregated --prefill-workers 2", "contradicts", 2),
        ("Qwen3-8B --request-rate inf", "Leave it out", 2),
        ("Qwen3-8B --max-ttft-ms 5 --slo ttft_ms=6", "keep one", 2),
        ("Qwen3-8B --slo ttft_p98_ms=6", "unknown slo metric", 2),
        ("Qwen3-8B --kv-cache-tokens 9000", "one engine's log", 2),
        ("Qwen3-8B --engine vllm,sglang --engine-version 0.24", "belongs to one engine", 2),
    ],
)
def test_no_plan_names_the_cause(cli, flags, fragment, code):
    cli("plan serving --gpu h100", flags).assert_refused(fragment, code=code)
