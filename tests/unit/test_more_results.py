"""Results with other shapes than a load test's, and files that must not be answered with defaults. All are made up."""

import json
from pathlib import Path

import pytest

QWEN = "Qwen3-8B --gpu h100"
INFERENCEX = {
    **{"hw": "b200-trt", "conc": 16, "model": "deepseek-ai/DeepSeek-R1", "framework": "trt", "precision": "fp4"},
    **{"isl": 1000, "osl": 2000, "spec_decoding": "none", "disagg": False, "tp": 8, "ep": 8, "dp_attention": "true"},
    **{"image": "nvcr.io#nvidia/tensorrt-llm/release:1.2.0rc4", "mean_ttft": 0.25, "mean_tpot": 0.012},
}
STAGE = {
    "load_summary": {"count": 100, "requested_rate": 2},
    "successes": {
        "count": 98,
        "latency": {
            "request_latency": {"mean": 2.5},
            "normalized_time_per_output_token": {"mean": 0.0125},
            "time_per_output_token": {"mean": 0.012},
            "time_to_first_token": {"mean": 0.112, "median": 0.1, "p99": 0.3},
        },
        "throughput": {"output_tokens_per_sec": 390, "requests_per_sec": 1.95},
        "prompt_len": {"mean": 700},
    },
    "failures": {"count": 2},
}
ONE_BATCH_PRINTED = """Warmup ...
Prefill. latency: 0.90000 s, throughput:   4551.11 token/s
Decode.  median latency: 0.00900 s, median throughput:    888.89 token/s
Total. latency:  1.035 s, throughput:   4081.16 token/s
Benchmark ...
Prefill. latency: 0.12800 s, throughput:  32000.00 token/s
Decode 0. Batch size: 8, latency: 0.00810 s, throughput:    987.65 token/s
Decode.  median latency: 0.00800 s, median throughput:   1000.00 token/s
Total. latency:  0.248 s, throughput:  17032.26 token/s
"""
ONE_BATCH = {
    "batch_size": 8,
    "input_len": 512,
    "output_len": 16,
    "prefill_latency": 0.128,
    "median_decode_latency": 0.008,
}
THROUGHPUT = {"elapsed_time": 10, "num_requests": 50, "total_num_tokens": 60_000}
THROUGHPUT_PRINTED = """Throughput: 5.00 requests/s, 6000.00 total tokens/s, 1000.00 output tokens/s
Total num prompt tokens:  50000
Total num output tokens:  10000
"""


def run(cli, command, content):
    Path("result.txt").write_text(content if isinstance(content, str) else json.dumps(content))
    return cli(command, "--runs result.txt --json")


def assert_row(result, **expected):
    row = result.json["rows"][0]
    assert {name: row.get(name) for name in expected} == pytest.approx(expected)


def test_inferencex_counts_all_gpus_in_tp_and_times_in_seconds(cli):
    result = run(cli, "estimate serving", [INFERENCEX])
    assert_row(result, gpu="b200", engine="trtllm", engine_version="1.2.0", weights="nvfp4", concurrency=16)
    assert_row(result, tp=1, attention_dp=8, ep=8, input_len=900, output_len=1800)
    assert_row(result, measured_ttft_ms=250, measured_tpot_ms=12)
    assert_row(run(cli, "estimate serving", INFERENCEX | {"model": "openai/gpt-oss-120b"}), weights="mxfp4")
    run(cli, "estimate serving", INFERENCEX | {"spec_decoding": "mtp"}).assert_refused("speculative decoding")


def test_inferencex_with_disaggregated_is_simulated(cli):
    workers = {"prefill_tp": 4, "prefill_num_workers": 2, "decode_tp": 8, "decode_num_workers": 1, "disagg": True}
    record = INFERENCEX | workers | {"conc": 2, "osl": 20}
    assert_row(run(cli, "simulate", record), prefill_workers=2, prefill_tp=4, tp=8, attention_dp=1)
    run(cli, "estimate serving", record).assert_refused("disaggregated")


def test_inference_perf_gives_its_rate_and_our_tpot(cli):
    result = run(cli, f"simulate {QWEN}", STAGE)
    assert_row(result, request_rate=2, requests=98, input_len=700, output_len=200)
    assert_row(result, measured_tpot_ms=12, measured_ttft_ms=112, measured_ttft_p50_ms=100, measured_ttft_p99_ms=300)


@pytest.mark.parametrize(
    ("content", "flags"), [(THROUGHPUT, "--input-len 1000"), (THROUGHPUT, "--output-len 200"), (THROUGHPUT_PRINTED, "")]
)
def test_an_offline_batch_is_all_requests_at_once(cli, content, flags):
    result = run(cli, f"estimate serving {QWEN} {flags}", content)
    assert_row(result, concurrency=50, requests=50, input_len=1000, output_len=200, measured_requests_per_s=5)


@pytest.mark.parametrize("content", [ONE_BATCH, ONE_BATCH_PRINTED])
def test_one_batch_gives_single_steps(cli, content):
    result = run(cli, f"estimate step {QWEN}", content)
    assert_row(result, engine="sglang", batch=8, input_len=512, measured_prefill_ms=128, measured_decode_ms=8)
    assert len(result.json["rows"]) == 1
    run(cli, f"estimate serving {QWEN}", content).assert_refused("opcost estimate step")


def test_the_median_decode_step_of_a_long_output_is_at_its_middle(cli):
    rows = run(cli, f"estimate step {QWEN}", ONE_BATCH | {"output_len": 1024}).json["rows"]
    assert [(row["input_len"], row.get("measured_decode_ms")) for row in rows] == [(512, None), (1024, 8)]


def test_a_server_that_did_not_start_still_logged_its_pool(cli):
    log = (
        "ValueError: ... 31.00 GiB KV cache is needed, which is larger than the available KV cache memory (20.00 GiB)."
    )
    assert_row(run(cli, f"estimate serving {QWEN}", log), measured_cache_pool_gb=20 * 2**30 / 1e9)


def test_failures_that_aiperf_only_lists_count_too(cli):
    result = json.loads((Path(__file__).parents[1] / "fixtures" / "results" / "aiperf_0_2.json").read_text())
    result |= {"request_count": {"avg": 70}, "error_summary": [{"count": 25}, {"count": 5}]}
    run(cli, f"estimate serving {QWEN}", result).assert_refused("30 of 100")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Avg latency: 1.25 seconds\n50% percentile latency: 1.2 seconds\n", "`vllm bench latency`"),
        (THROUGHPUT, "--input-len or --output-len"),
        ({"model": "Qwen3-8B", "users": 4, "ttft": 0.2}, "no column or flag gives concurrency"),
        ("measured_tpot_ms\n12\n", "no column or flag gives concurrency"),
        ("concurency,input_len\n8,100\n", "Did you mean 'concurrency'? Rename it"),
    ],
)
def test_a_file_without_its_workload_is_refused(cli, content, cause):
    run(cli, f"estimate serving {QWEN}", content).assert_refused(cause)


def test_a_plain_list_of_deployments_takes_the_default_workload(cli):
    listed = "model,gpu,tp,title\nQwen3-8B,h100,1,a\nQwen3-8B,l40s,2,b\n"
    assert len(run(cli, "estimate serving", listed).json["rows"]) == 2
