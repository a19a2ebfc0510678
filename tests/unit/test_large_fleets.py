"""Wide expert parallelism, and prefill workers of their own."""

import pytest

import opcost

DEEPSEEK = {"model": "DeepSeek-V3", "gpu": "h100", "engine": "sglang"}
SMALL = {"model": "Qwen3-30B-A3B", "engine": "sglang", "input_len": 1000, "output_len": 100}


def wide_step(shipped, gpus, batch_a_gpu, input_len=2000, **flags):
    flags = DEEPSEEK | {"expert_exchange": "deepep", "redundant_experts": 32} | flags
    return shipped.step(**flags, attention_dp=gpus, ep=gpus, batch=gpus * batch_a_gpu, input_len=input_len)


def test_the_throughputs_that_lmsys_published_are_met_within_a_quarter(shipped):
    prefill_ms = wide_step(shipped, 32, 8, 2048, batch_overlap=True).prefill_ms
    decode_ms = wide_step(shipped, 72, 256, batch_overlap=True).decode_ms
    assert 8 * 16_384 / prefill_ms * 1000 == pytest.approx(54_543, rel=0.25)
    assert 8 * 256 / decode_ms * 1000 == pytest.approx(22_282, rel=0.25)


@pytest.mark.parametrize(("batch", "gains"), [(32, False), (256, True)])
def test_overlap_loses_with_few_tokens_and_gains_with_many(shipped, batch, gains):
    overlapped, plain = (wide_step(shipped, 72, batch, batch_overlap=each).decode_ms for each in (True, False))
    assert (overlapped < plain) == gains


def test_across_nodes_an_exchange_beats_gathering_every_token(shipped):
    exchanged, gathered = (wide_step(shipped, 32, 128, 8, expert_exchange=each) for each in ("deepep", "allgather"))
    assert exchanged.decode_ms < 0.8 * gathered.decode_ms


def test_a_redundant_expert_costs_its_weights_and_evens_out_the_load(shipped):
    balanced, skewed = (wide_step(shipped, 32, 8, 2048, redundant_experts=each) for each in (32, 0))
    one_expert_in_58_layers_gb = 58 * 3 * 7168 * 2048 / 1e9
    assert balanced.memory_gb["weights"] - skewed.memory_gb["weights"] == pytest.approx(
        one_expert_in_58_layers_gb, rel=0.001
    )
    assert balanced.prefill_ms < skewed.prefill_ms


@pytest.mark.parametrize("gpus", [48, 72])
def test_copies_fill_the_gpus_where_ep_does_not_divide_the_experts(shipped, gpus):
    assert wide_step(shipped, gpus, 8, redundant_experts=0).inputs["redundant_experts"] == 288 - 256


@pytest.mark.parametrize(
    ("flags", "exchange"),
    [
        ({"engine": "sglang", "gpu": "gb200"}, "allgather"),
        ({"engine": "trtllm", "gpu": "gb200"}, "nvlink"),
        ({"engine": "trtllm", "gpu": "h200"}, "deepep"),
        ({"engine": "vllm", "gpu": "gb200"}, "allgather"),
        ({"engine": "vllm", "gpu": "gb200", "engine_version": "0.36"}, "nvlink"),
        ({"engine": "vllm", "gpu": "b200", "engine_version": "0.36"}, "allgather"),
    ],
)
def test_each_engine_has_its_own_default_exchange(shipped, flags, exchange):
    assert shipped.serving("DeepSeek-V3", attention_dp=16, ep=16, **flags).inputs["expert_exchange"] == exchange


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu h200 --tp 8 --expert-exchange deepep", "only for experts under DP attention"),
        ("--gpu a100 --attention-dp 16 --ep 16 --expert-exchange deepep", "needs Hopper or Blackwell"),
        ("--gpu h200 --attention-dp 16 --ep 16 --expert-exchange nvlink", "NVLink joins only 8"),
        ("--gpu h200 --attention-dp 12 --ep 12 --expert-exchange deepep", "whole nodes of 8"),
        ("--gpu h200 --attention-dp 16 --ep 16 --batch-overlap", "only beside --expert-exchange deepep"),
        ("--gpu h200 --attention-dp 16 --ep 16 --batch-overlap --engine trtllm", "does not overlap"),
        ("--gpu h200 --attention-dp 16 --ep 16 --expert-exchange deepep --token-budget 2048", "which take 1,024"),
        ("--gpu h200 --attention-dp 16 --ep 16 --redundant-experts 8", "and the 8 redundant ones together"),
    ],
)
def test_what_cannot_run_gets_one_message_with_its_cause(cli, flags, cause):
    cli("estimate serving DeepSeek-V3", flags).assert_refused(cause)


def test_mtp_shortens_tpot_in_estimate_serving(shipped):
    case = {"model": "DeepSeek-V3", "gpu": "h200", "tp": 8, "concurrency": 4, "requests": 12}
    plain = shipped.serving(**case)
    drafting = shipped.serving(**case, draft_method="mtp", draft_tokens=1, accepted_length=1.8)
    assert plain.tpot_ms / 1.8 < drafting.tpot_ms < plain.tpot_ms
    assert drafting.kv_cache_tokens < plain.kv_cache_tokens


def test_prefill_workers_have_their_own_layout_gpu_and_price(shipped):
    fleet = SMALL | {"gpu": "h100", "tp": 2, "replicas": 3, "prefill_workers": 2, "prefill_attention_dp": 4}
    fleet |= {"request_rate": 2, "requests": 50, "gpu_price": 2}
    alike = shipped.simulate(**fleet)
    mixed = shipped.simulate(**fleet, prefill_gpu="l40s", prefill_gpu_price=1, kv_cache="bf16")
    assert (alike.total_gpus, alike.cost_per_hour) == (6 + 8, 28)
    assert (mixed.total_gpus, mixed.cost_per_hour) == (6 + 8, pytest.approx(6 * 2 + 8 * 1))
    assert mixed.ttft_ms > alike.ttft_ms
    with pytest.raises(opcost.InputError, match="give prefill_gpu_price"):
        shipped.simulate(**fleet, prefill_gpu="l40s")
    with pytest.raises(opcost.InputError, match="two vendors"):
        shipped.simulate(**fleet, prefill_gpu="mi300x", prefill_gpu_price=1)


@pytest.mark.parametrize("search", ["simulate", "closed-form"])
def test_a_plan_rents_prefill_gpus_of_another_kind_on_nodes_of_their_own(shipped, search):
    pins = {"tp": 1, "pp": 1, "attention_dp": 1, "prefill_gpu": "h200", "prefill_gpu_price": 3, "search": search}
    plan = shipped.plan_serving(**SMALL, gpu="h100", gpu_price=2, request_rate=4, max_gpus=4, **pins)
    winner, (prefill, decode) = plan.best[0], plan.workers
    assert (winner["prefill_gpu"], winner["gpu"]) == ("h200_sxm", "h100_sxm")
    assert winner["cost_per_hour"] == pytest.approx(3 * prefill.count + 2 * decode.count)
    assert [worker.addresses[0] for worker in plan.workers] == ["node1:8100", "node2:8100"]
    assert shipped.simulate(**dict(plan.config) | {"requests": 20}).cost_per_hour == pytest.approx(
        winner["cost_per_hour"]
    )


def test_a_plan_finds_a_wide_layout_and_its_exchange(shipped):
    plan = shipped.plan_serving(**DEEPSEEK, max_gpus=64, mode="disaggregated", pp=1, input_len=1000, output_len=2000)
    winner = plan.best[0]
    assert (winner["expert_exchange"], winner["ep"] >= 16, winner["redundant_experts"] >= 32) == ("deepep", True, True)
    assert shipped.simulate(**dict(plan.config) | {"requests": 50}).total_gpus == winner["total_gpus"]


@pytest.mark.parametrize(
    ("engine", "prefill_words", "decode_words"),
    [
        ("vllm", ["deepep_high_throughput", "--enable-dbo"], ["deepep_low_latency", "--enable-dbo", "--enable-eplb"]),
        (
            "sglang",
            ["--moe-a2a-backend deepep --deepep-mode normal", "--enable-two-batch-overlap"],
            ["--deepep-mode low_latency", "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=64 ", "-experts 32"],
        ),
    ],
)
def test_each_role_is_started_with_its_own_kernels(shipped, engine, prefill_words, decode_words):
    wide = {"tp": 1, "attention_dp": 32, "ep": 32, "expert_exchange": "deepep", "batch_overlap": True, "max_seqs": 64}
    wide["redundant_experts"] = 32
    plan = shipped.plan_serving(
        "DeepSeek-V3", gpu="h200", engine=engine, max_gpus=64, prefill_attention_dp=8, search="closed-form", **wide
    )
    for worker, words in zip(plan.workers, (prefill_words, decode_words), strict=True):
        assert [word for word in words if word not in worker.command] == []
