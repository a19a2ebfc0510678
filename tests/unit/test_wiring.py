"""Each part of the model reaches the answer that a user gets, by the amount that a hand calculation gives."""

import pytest

LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100"}
# Keys and values of 8 heads of 128 in bf16.
LAYER_BYTES_PER_TOKEN = 2 * 8 * 128 * 2
BYTES_PER_TOKEN = 32 * LAYER_BYTES_PER_TOKEN
LOAD = {**LLAMA, "engine": "vllm", "input_len": 2000, "output_len": 30, "token_budget": 8192, "requests": 300}
ONE_DESIGN = {"tp": 1, "pp": 1, "mode": "aggregated", "max_seqs": 256, "max_gpus": 8}


def test_a_cache_takes_time_to_reach_the_decode_worker(shipped):
    alone = {**LLAMA, "input_len": 8000, "output_len": 2, "requests": 1}
    added_ms = shipped.simulate(**alone, prefill_workers=1).ttft_ms - shipped.simulate(**alone).ttft_ms
    # 5 ms to hand over, and then half of a network card's 50 GB/s.
    assert added_ms == pytest.approx(5 + 8000 * BYTES_PER_TOKEN / 25e6, rel=0.2)


def test_an_overloaded_server_fails_although_its_latency_limit_holds(shipped):
    """Each prompt takes 28 TFLOP, so at its peak of 989 TFLOPS the GPU would serve 35 a second."""
    result = shipped.simulate(**LOAD, request_rate=60, slo={"tpot_p95_ms": 5000})
    assert result.tpot_p95_ms < 5000
    assert (result.saturated, result.meets_limits) == (True, False)


def test_a_plan_leaves_room_for_a_tenth_more_load(shipped):
    def tpot_ms(rate, seed):
        return shipped.simulate(**LOAD | {"requests": 3000}, replicas=2, request_rate=rate, seed=seed).tpot_ms

    limit_ms = 1.01 * max(tpot_ms(20, seed) for seed in range(3))
    assert tpot_ms(22, 0) > limit_ms
    plan = shipped.plan_serving(**LOAD | {"requests": 3000}, **ONE_DESIGN, request_rate=20, slo={"tpot_ms": limit_ms})
    assert plan.best[0]["replicas"] == 3


def test_a_plan_does_not_rest_on_one_kind_seed(shipped):
    tails_ms = [shipped.simulate(**LOAD, replicas=2, request_rate=22, seed=seed).ttft_p99_ms for seed in range(12)]
    seed = max(range(10), key=lambda each: max(tails_ms[each + 1 : each + 3]) / tails_ms[each])
    limit_ms = (tails_ms[seed] + max(tails_ms[seed + 1 : seed + 3])) / 2
    assert limit_ms > 1.05 * tails_ms[seed]
    plan = shipped.plan_serving(**LOAD, **ONE_DESIGN, request_rate=20, seed=seed, slo={"ttft_p99_ms": limit_ms})
    assert plan.best[0]["replicas"] == 3


def test_a_drafter_takes_its_weights_and_its_own_layer_of_cache(shipped):
    few = {**LLAMA, "requests": 1, "output_len": 8}
    plain = shipped.simulate(**few).kv_cache_tokens
    drafting = shipped.simulate(**few, draft_method="eagle", draft_tokens=3, accepted_length=2).kv_cache_tokens
    drafter_bytes = 2 * (218_112_000 + 32_000 * 4096)
    expected = (plain * BYTES_PER_TOKEN - drafter_bytes) / (BYTES_PER_TOKEN + LAYER_BYTES_PER_TOKEN)
    assert drafting == pytest.approx(expected, rel=0.001)


def test_tensorrt_llm_gives_the_cache_its_fraction_of_what_is_free(shipped):
    usual, half = (shipped.serving(**LLAMA, engine="trtllm", memory_fraction=share) for share in (0.9, 0.45))
    assert half.cache_pool_gb == pytest.approx(usual.cache_pool_gb / 2, rel=0.001)
    # 85.0 GB, less 16.1 of weights, and 1 to 5 for the context and the activations.
    assert 0.45 * 63.9 < half.cache_pool_gb < 0.45 * 67.9


def test_a_pipelines_first_stage_holds_a_micro_batch_for_each_stage(shipped):
    flags = {"gpus": 8, "pp": 8, "seq_len": 32768, "recompute": "full", "loss": "chunked", "stack": "other"}
    six, eight, many = (shipped.training(**LLAMA, **flags, grad_accum=count).peak_memory_gb for count in (6, 8, 64))
    inputs_of_four_layers_gb = 4 * 32768 * 4096 * 2 / 1e9
    assert eight - six == pytest.approx(2 * inputs_of_four_layers_gb)
    assert many == eight


def test_context_parallelism_sends_keys_and_values_round_three_times(shipped):
    """A collective in a job is slower than its link, and most of it hides behind attention."""
    run = shipped.training("Llama-3.1-8B", gpu="h200", gpus=4, cp=4, seq_len=8192, sharding="full", stack="other")
    forward_ms, backward_ms = (part.ms for part in run.breakdown if part.name == "context_parallel")
    at_line_rate_ms = (3 / 4) * 8192 * BYTES_PER_TOKEN / 450e6
    assert 0.8 < forward_ms / at_line_rate_ms < 1.6
    assert backward_ms == pytest.approx(2 * forward_ms)
