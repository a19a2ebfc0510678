import json
from pathlib import Path

import pandas as pd
import pytest

import opcost
from opcost.cases.kinds import KINDS
from opcost.cases.tables import read_runs

SERVER = {"model_path": "Qwen/Qwen3-8B", "tp_size": 2, "dp_size": 1, "version": "0.5.5", "kv_cache_dtype": "fp8_e4m3"}


def bench_result(concurrency, ttft_ms, tpot_ms, **changes):
    """A result in the shape that the engines' benchmark clients write."""
    totals = {"completed": 100, "total_input_tokens": 90_000, "total_output_tokens": 45_000, "duration": 50}
    client = {"backend": "vllm", "model_id": "/mnt/ckpt", "request_rate": float("inf"), "max_concurrency": concurrency}
    return json.dumps(client | totals | {"mean_ttft_ms": ttft_ms, "mean_tpot_ms": tpot_ms} | changes)


def test_bench_results_give_real_lengths_and_the_servers_own_settings(tmp_path):
    fixed_rate = bench_result(None, 510, 10, server_info=SERVER, request_rate=2)
    results = [bench_result(8, 50, 9, server_info=SERVER), fixed_rate, bench_result(8, 0, 0, completed=0)]
    (tmp_path / "bench.jsonl").write_text("\n".join(results))
    sheet = read_runs(tmp_path / "bench.jsonl", {"gpu": "h100"}, KINDS["serving"])
    first = sheet.cells.iloc[0]
    assert (first.input_len, first.output_len, first.engine, first.tp, first.kv_cache) == (900, 450, "sglang", 2, "fp8")
    assert sheet.cells.concurrency.tolist() == [8, 10]  # 2 requests/s, each 5 s long
    assert sheet.skipped == {"every request failed": 1}


@pytest.mark.parametrize(
    ("content", "flags", "fragment"),
    [
        (bench_result(8, 50, 9), "", "'backend' is the client's protocol"),
        (bench_result(8, 0, 0, completed=0), "--engine vllm", "every request failed"),
        (bench_result(8, 50, -9), "--engine vllm", "key 'mean_tpot_ms': -9 is not a positive number"),
        (bench_result(8, 0.05, 0.009), "--engine vllm", "unit mistake"),
        (bench_result(8, 50, 9)[:-9], "--engine vllm", "cut short"),
        ("concurrency,input_len\n1,8\n", "", "no measurements"),
    ],
)
def test_bad_results_are_refused_and_nothing_is_written(cli, content, flags, fragment):
    Path("run.json").write_text(content)
    cli("calibrate run.json --model Qwen3-8B --gpu h100 --out own", flags).assert_refused("run.json", fragment)
    assert not Path("own").exists()


def test_serving_calibration_recovers_a_slower_stack(cli, shipped):
    def serve(predictor, concurrency, engine="sglang"):
        return predictor.serving(
            "Qwen3-8B", gpu="h100", engine=engine, concurrency=concurrency, input_len=900, output_len=450
        )

    def slower_tpot_ms(concurrency):
        return 1.1 * serve(shipped, concurrency).tpot_ms + 2

    for concurrency in (4, 16, 64):
        result = bench_result(concurrency, 1.2 * serve(shipped, concurrency).ttft_ms, slower_tpot_ms(concurrency))
        Path(f"c{concurrency}.json").write_text(result)
    errors = cli("calibrate . --model Qwen3-8B --gpu h100 --engine sglang --out own --json").json["errors"][0]
    assert (errors["metric"], errors["runs"]) == ("tpot_ms", 3)
    assert errors["after_pct"] < errors["before_pct"] / 4
    own = opcost.load("own")
    for concurrency in (8, 32):
        assert serve(own, concurrency).tpot_ms == pytest.approx(slower_tpot_ms(concurrency), rel=0.03)
    assert serve(own, 8, "vllm") == serve(shipped, 8, "vllm")


@pytest.mark.parametrize("chosen", [(0, 4, 8), (1, 2, 3), (5, 6, 9)])
def test_three_training_runs_calibrate_the_other_seven(cli, sample, chosen):
    sweep = json.loads((sample / "h100_training_sweep.json").read_text())
    results = [result for result in sweep["results"] if result["compile"] == "default"]
    Path("three.json").write_text(json.dumps(sweep | {"results": [results[row] for row in chosen]}))
    Path("seven.json").write_text(
        json.dumps(sweep | {"results": [r for i, r in enumerate(results) if i not in chosen]})
    )
    calibrated = cli("calibrate three.json --precision amp --out own --model", sample / "sweep_model.json")
    assert "leave-one-out" in calibrated.out
    cli(
        "estimate training",
        sample / "sweep_model.json",
        "--precision amp --predictor own --runs seven.json --out out.csv",
    )
    rows = pd.read_csv("out.csv")
    assert len(rows) == 7
    assert (rows.tokens_per_s / rows.measured_tokens_per_s - 1).abs().mean() < 0.02
    assert (rows.peak_memory_gb / rows.measured_peak_memory_gb - 1).abs().mean() < 0.015
