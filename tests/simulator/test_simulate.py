"""The simulator as users meet it, with the shipped predictor."""

import pickle

import numpy as np
import pandas as pd
import pytest

from opcost.context import open_context
from opcost.engines.deployment import Deployment
from opcost.serving.forward.curves import CurveStack
from opcost.serving.step.costs import engine_profile
from opcost.serving.step.time import StepLoad, step_parts, total_ms
from opcost.spec.deployment import PlacementSpec

LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "h100"}
COMMAND = "simulate Llama-3.1-8B --gpu h100"


@pytest.fixture(scope="module")
def context():
    return open_context()


def test_the_command_gives_ordered_percentiles_in_their_ranges_and_a_row_per_request(cli):
    flags = "--request-rate 10 --requests 300 --input-len-std 300 --slo ttft_p99_ms=60 --gpu-price 3.6"
    result = cli(COMMAND, flags, "--json --requests-out each.csv").json
    each = pd.read_csv("each.csv")
    assert list(each) == [
        "arrival_s",
        "input_len",
        "output_len",
        "ttft_ms",
        "tpot_ms",
        "request_latency_ms",
        "cached_len",
    ]
    assert result["completed"] == len(each) == 300
    assert result["ttft_p99_ms"] == pytest.approx(each.ttft_ms.quantile(0.99))
    assert result["goodput_per_s"] == pytest.approx((each.ttft_ms <= 60).sum() / result["duration_s"])
    assert result["cost_per_million_tokens"] == pytest.approx(1000 / result["output_tokens_per_s"])
    assert not result["saturated"] and not result["meets_limits"]
    for latency in ("ttft", "tpot", "itl", "request_latency"):
        assert np.all(np.diff([result[f"{latency}_p{each}_ms"] for each in (50, 90, 95, 99)]) >= 0)
    for metric, bounds in result["ranges"].items():
        assert bounds["low"] <= result[metric] <= bounds["high"]
    assert cli(COMMAND, flags, "--json").json == result != cli(COMMAND, flags, "--json --seed 1").json


def test_a_load_curve_saturates_and_ranges_widen_on_the_way(cli):
    light, near, over = cli(COMMAND, "--request-rate 2,20,40 --json").json["rows"]
    assert [row["saturated"] for row in (light, near, over)] == [False, False, True]
    assert "more than this deployment can serve" in over["verdict"]
    light_width, near_width = (np.log(row["ranges"]["ttft_ms"]["high"] / row["ttft_ms"]) for row in (light, near))
    assert near_width > 1.5 * light_width


def test_a_run_too_short_to_settle_says_so(shipped):
    short, long = (shipped.simulate(**LLAMA, request_rate=10, requests=count) for count in (200, 600))
    assert any("--requests" in note for note in short.notes)
    assert not any("--requests" in note for note in long.notes)


def test_requests_that_cannot_be_held_are_counted_and_named(shipped, tmp_path):
    (tmp_path / "t.csv").write_text("arrival_s,input_len,output_len\n0,100,5\n1,200000,5\n2,30000,5\n3,9000,5\n")
    result = shipped.simulate(**LLAMA, engine="trtllm", trace=tmp_path / "t.csv", kv_cache_tokens=20_000)
    assert (result.completed, result.refused, result.meets_limits) == (1, 3, False)
    for cause in ("model's limit of 131,072", "cache, which holds 20,000", "raise --token-budget"):
        assert any(cause in note for note in result.notes)


@pytest.mark.parametrize(
    ("flags", "cause", "code"),
    [
        ("--requests 3000000", "at most 2,000,000", 2),
        ("--request-rate 0", "request_rate is 0", 2),
        ("--request-rate nan", "request_rate is nan", 2),
        ("--input-len 200000", "limit is 131,072", 2),
        ("--prefix-len 2000", "includes it", 2),
        ("--slo ttft_p98_ms=5", "ttft_p9", 2),
        ("--slo fast", "METRIC=VALUE", 2),
        ("--draft-method eagle", "accepted_length", 2),
        ("--draft-method eagle --draft-tokens 2 --accepted-length 4", "from 1 to 3", 2),
        ("--trace t.csv --turns 3", "its own sessions", 2),
        ("--think-time-s 5", "give turns too", 2),
        ("--router sticky", "cache-aware", 2),
        ("--offload-gb 100 --no-prefix-cache", "that cache is off", 2),
        ("--requests 50 --warmup-requests 50", "leaves none", 2),
        ("--turns 50 --think-time-s 100000 --request-rate 900", "the limit is 1,000,000", 2),
        ("--request-rate 1,2 --requests-out r.csv", "one simulation", 2),
        ("--kv-cache-tokens 100", "shortest request needs 1,280", 1),
        ("--kv-cache-tokens 9000000", "another layout", 1),
        ("--memory-fraction 0.1", "does not fit", 1),
    ],
)
def test_bad_flags_get_one_message(cli, flags, cause, code):
    cli(COMMAND, flags).assert_refused(cause, code=code)


def test_a_shared_prompt_cuts_the_time_to_first_token(shipped):
    flags = LLAMA | {"request_rate": 2, "requests": 200, "input_len": 4096, "prefix_len": 3840}
    cached, computed = shipped.simulate(**flags), shipped.simulate(**flags, prefix_cache=False)
    assert cached.prefix_hit_rate == pytest.approx(3840 / 4096 * 199 / 200)
    assert cached.ttft_ms < computed.ttft_ms / 2.5


def test_speculation_pays_at_light_load_and_not_at_heavy_load(shipped):
    def gain(clients):
        flags = LLAMA | {"concurrency": clients, "requests": 3 * clients, "input_len": 200}
        drafted = shipped.simulate(**flags, draft_method="eagle", draft_tokens=5, accepted_length=2.2)
        return shipped.simulate(**flags).tpot_ms / drafted.tpot_ms

    assert 1.3 < gain(1) < 2.2
    assert gain(256) < 1


@pytest.mark.parametrize(
    "flags",
    [
        {"model": "openai/gpt-oss-120b", "engine": "sglang", "tp": 2, "draft_method": "eagle"},
        {"model": "deepseek-ai/DeepSeek-R1", "attention_dp": 8, "ep": 8, "draft_method": "mtp"},
        {"model": "Qwen/Qwen3.5-27B", "engine": "sglang", "draft_method": "ngram"},
        {"model": "Qwen/Qwen3-32B", "engine": "trtllm", "pp": 2, "replicas": 2, "prefill_workers": 1, "prefill_tp": 2},
    ],
    ids=lambda flags: flags["model"],
)
def test_other_architectures_and_layouts_serve_every_request(shipped, flags):
    drafts = {"draft_tokens": 2, "accepted_length": 2} if "draft_method" in flags else {}
    result = shipped.simulate(**flags, **drafts, gpu="b200", request_rate=3, requests=50, input_len_std=500)
    assert result.completed == 50
    assert 0.5 < result.tpot_ms < result.ttft_ms < 2000


def test_measured_traffic(shipped, root):
    """A thinned set, against loose limits. The pipeline has the exact figures."""
    runs = pd.read_csv(root / "data/runs/traffic.csv", dtype={"engine_version": str})
    runs = runs[runs.source == "llm-inferno"][::4].assign(requests=600)
    answers = shipped.runs("simulate", runs.drop(columns="source"))
    for metric, limit in (("tpot_ms", 0.12), ("ttft_ms", 0.15), ("ttft_p99_ms", 0.3)):
        assert (answers[metric] / answers[f"measured_{metric}"] - 1).abs().median() < limit


@pytest.mark.parametrize("model", ["meta-llama/Llama-3.1-8B", "openai/gpt-oss-20b", "Qwen/Qwen3.5-27B"])
def test_the_step_timer_equals_the_parts_of_a_step(shipped, context, model):
    placement = context.placement(PlacementSpec(model=model, gpu="h100"))
    stack = CurveStack([context.curve_cache.curves(placement)], np.zeros(1, dtype=int))
    costs, rules = engine_profile(context.export, placement.runtime).costs, Deployment(placement).rules
    timer = pickle.loads(pickle.dumps(shipped.step_timer(model, gpu="h100")))
    for prompts, decoding in ((0, 1), (0, 40), (2, 40), (5, 0)):
        sizes = {"prompt_tokens": np.array([prompts * 700.0]), "prompt_len": np.array([700.0])} if prompts else {}
        load = StepLoad(decoding=np.array([float(decoding)]), context_len=np.array([3000.0]), **sizes)
        parts_ms = total_ms(step_parts(stack, load, costs, rules))[0]
        assert timer([(700, 0)] * prompts, [3000] * decoding) == pytest.approx(parts_ms, rel=0.01)


def test_a_chunks_attention_grows_with_what_is_cached_and_adds_up_to_the_prompts(shipped):
    timer = shipped.step_timer(**LLAMA)
    first_ms = timer([(2048, 0)])
    # 32 layers x 32 heads x 4 x 128 FLOPs for each of 2,048 x 30,720 pairs: 33 ms at the H100's peak.
    assert 33 < timer([(2048, 30720)]) - first_ms < 90
    chunks_ms = sum(timer([(2048, cached)]) for cached in range(0, 32768, 2048))
    assert chunks_ms == pytest.approx(timer([(32768, 0)]), rel=0.15)


def test_windowed_layers_read_each_sequence_only_up_to_the_window(shipped):
    timer = shipped.step_timer("mistralai/Mistral-7B-v0.1", gpu="h100")
    assert timer(decoding=[100, 8092] * 16) == pytest.approx(timer(decoding=[2098] * 32), rel=0.01)


def test_a_predictor_pickles(shipped):
    assert pickle.loads(pickle.dumps(shipped)).serving(**LLAMA) == shipped.serving(**LLAMA)


def test_a_model_that_does_not_fit_gets_the_closed_forms_explanation(cli):
    flags = "Llama-3.1-70B --gpu h100"
    refusal = cli("simulate", flags)
    refusal.assert_refused("The smallest layout that fits", code=1)
    assert refusal.err == cli("estimate serving", flags).err


def test_the_opening_wave_of_long_prompts_makes_most_of_a_closed_loops_ttft(shipped):
    loop = {"gpu": "h200", "concurrency": 100, "requests": 300, "input_len": 5000, "output_len": 500}
    whole, later = (shipped.simulate("meta-llama/Llama-3.1-8B", **loop, warmup_requests=n) for n in (0, 100))
    assert whole.ttft_ms > 2 * later.ttft_ms
