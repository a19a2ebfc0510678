"""A question means the same however it is asked: by flags, a config file, a table or Python, and in every command."""

from functools import partial

import pandas as pd
import pytest
import yaml

from opcost import DoesNotFitError, InputError

QWEN = {"model": "Qwen3-8B", "gpu": "h100"}
PLAN = "plan serving Qwen3-8B --gpu h100 --engine vllm --pp 1"
# Keys and values of 8 heads of 128 in bf16, in 36 layers.
BYTES_PER_TOKEN = 2 * 8 * 128 * 2 * 36


@pytest.mark.parametrize(
    "command",
    [
        f"{PLAN} --max-gpus 1",
        f"{PLAN} --max-gpus 1 --search closed-form",
        "simulate Qwen3-8B --gpu h100 --concurrency 8",
    ],
)
def test_a_limits_spelling_changes_nothing(cli, command):
    short = cli(command, "--max-tpot-ms 18 --max-ttft-ms 900 --json").json
    assert short == cli(command, "--slo ttft_ms=900 --slo tpot_ms=18 --json").json


@pytest.mark.parametrize(
    ("flags", "simulated"),
    [
        ({}, False),
        ({"concurrency": 8}, False),
        ({"max_tpot_ms": 18}, True),
        ({"request_rate": 2, "concurrency": 8}, True),
        ({"concurrency": 8, "search": "simulate"}, True),
        ({"request_rate": 2, "slo": {"request_latency_ms": 9000}, "search": "closed-form"}, False),
    ],
)
def test_a_limit_or_traffic_is_simulated_unless_the_search_is_named(shipped, flags, simulated):
    assert shipped.plan_serving(**QWEN, engine="vllm", max_gpus=1, **flags).best[0]["simulated"] is simulated


@pytest.mark.parametrize("flag", ["--slo ttft_p99_ms=900", "--prefix-len", "--input-len-std"])
def test_the_closed_form_refuses_what_it_cannot_read(cli, flag):
    cli(PLAN, "--search closed-form", flag, "" if "=" in flag else "100").assert_refused(flag, "--search simulate")


@pytest.mark.parametrize("search", ["simulate", "closed-form"])
def test_replicas_and_prefill_flags_mean_the_same_in_both_searches(shipped, search):
    fleet = {"replicas": 3, "prefill_workers": 2, "prefill_tp": 1, "prefill_token_budget": 4096, "prefill_max_seqs": 24}
    plan = shipped.plan_serving(**QWEN, engine="vllm", tp=2, pp=1, request_rate=10, search=search, **fleet)
    assert {name: plan.best[0][name] for name in fleet} == fleet
    assert (plan.best[0]["total_gpus"], [each.count for each in plan.workers]) == (3 * 2 + 2, [2, 3])
    assert "--max-num-seqs 24 --max-num-batched-tokens 4096" in plan.commands[0]


def test_the_closed_form_takes_a_logged_cache(shipped):
    flags = {**QWEN, "kv_cache_tokens": 12_800, "concurrency": 40, "engine": "trtllm"}
    estimate = shipped.serving(**flags)
    assert (estimate.kv_cache_tokens, estimate.max_sequences) == (12_800, 12_800 // (1024 + 256))
    assert estimate.cache_pool_gb == pytest.approx(12_800 * BYTES_PER_TOKEN / 1e9)
    assert estimate.ttft_ms == pytest.approx(shipped.simulate(**flags).ttft_ms, rel=0.15)
    with pytest.raises(DoesNotFitError, match="from another layout"):
        shipped.serving(**QWEN, kv_cache_tokens=10**6)
    assert shipped.step_timer(**QWEN, kv_cache_tokens=12_800).kv_cache_tokens == 12_800


def test_replicas_share_the_clients_in_closed_form(shipped):
    one, three = (shipped.serving(**QWEN, replicas=n, concurrency=20 * n, gpu_price=2) for n in (1, 3))
    assert (three.tpot_ms, three.ttft_ms) == (one.tpot_ms, one.ttft_ms)
    assert three.output_tokens_per_s == pytest.approx(3 * one.output_tokens_per_s)
    assert (three.total_gpus, three.cost_per_hour, three.running_sequences) == (3, 6, 60)


def test_every_answer_prices_tokens_alike(shipped):
    answers = [
        shipped.serving(**QWEN, tp=2, gpu_price=1.8).to_dict(),
        shipped.simulate(**QWEN, tp=2, gpu_price=1.8, concurrency=4).to_dict(),
        shipped.plan_serving(**QWEN, gpu_price=1.8, max_gpus=2, engine="vllm").best[0],
    ]
    for answer in answers:
        # 3.6 an hour is a thousandth a second.
        assert answer["cost_per_million_tokens"] == pytest.approx(1000 / answer["output_tokens_per_s"])
    training = shipped.training("Qwen3-0.6B", gpu="h100", gpus=2, gpu_price=1.8)
    assert training.cost_per_million_tokens == pytest.approx(1000 / training.tokens_per_s)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("tp", "0", "at least 1"), ("memory_fraction", "1.5", "at most 1"), ("engine", "vlm", "Did you mean 'vllm'")],
)
def test_a_bad_value_gets_one_message_wherever_it_is_given(cli, shipped, tmp_path, name, value, message):
    with pytest.raises(InputError, match=message) as refused:
        shipped.serving(**QWEN, **{name: value})
    cli("estimate serving Qwen3-8B --gpu h100", f"--{name.replace('_', '-')} {value}").assert_refused(
        str(refused.value)
    )
    (tmp_path / "bad.yaml").write_text(yaml.safe_dump({**QWEN, name: value}))
    cli("simulate --config bad.yaml").assert_refused(f"bad.yaml: {refused.value}")
    assert message in shipped.runs("serving", pd.DataFrame({name: [value]}), **QWEN).error[0]


@pytest.mark.parametrize(
    "load",
    [
        "--request-rate 40 --input-len-std 300 --prefix-len 500 --slo ttft_p99_ms=900 --gpu-price 2",
        "--request-rate 30 --mode disaggregated --tp 2 --prefill-tp 1",
        "--concurrency 16 --max-gpus 2 --tp 1 --slo tpot_ms=30",
        "--trace trace.csv",
    ],
)
def test_a_saved_winner_simulates_as_planned_from_any_folder(cli, tmp_path, monkeypatch, load):
    pd.DataFrame({"arrival_s": range(200), "input_len": 900, "output_len": 50}).to_csv(tmp_path / "trace.csv")
    (tmp_path / "plans").mkdir()
    winner = cli(PLAN, load, "--top 1 --save plans/winner.yaml --json").json["best"][0]
    monkeypatch.chdir(tmp_path.parent)
    simulated = cli("simulate --json --config", tmp_path / "plans/winner.yaml").json
    for name in ("ttft_p99_ms", "tpot_ms", "total_gpus", "meets_limits"):
        assert simulated[name] == winner[name]


def test_a_closed_form_winner_is_estimated_and_planned_again_from_its_file(cli):
    winner = cli(
        PLAN, "--max-gpus 4 --tp 1 --mode aggregated --max-tpot-ms 12 --search closed-form --save w.yaml --json"
    ).json["best"][0]
    estimate = cli("estimate serving --config w.yaml --json")
    assert "w.yaml: this command does not read slo." in estimate.err
    again = cli("plan serving --config w.yaml --search closed-form --json").json["best"][0]
    for name in ("tpot_ms", "output_tokens_per_s", "total_gpus"):
        assert estimate.json[name] == pytest.approx(winner[name]) == again[name]


def test_a_saved_training_winner_is_estimated_as_planned(cli):
    plan = cli("plan training Qwen3-8B --gpu h100,h200 --gpu-price 2,3 --gpus 4 --tokens 1e9 --save w.yaml --json").json
    estimate = cli("estimate training --config w.yaml --json").json
    assert (estimate["cost"], estimate["peak_memory_gb"]) == (
        plan["best"][0]["cost"],
        plan["best"][0]["peak_memory_gb"],
    )


def test_a_config_reads_as_people_write_it_and_flags_override_it(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "# Chat\nModel: Qwen3-8B\ngpu: H100\n--Engine-Version: 0.20\nconcurrency: 4\nmax-seqs:\nprefix_cache: no\n"
        "slo:\n  tpot_ms: 1\n  ttft_p99_ms: 900\n"
    )
    inputs = cli("simulate --config mine.yaml --concurrency 2 --max-tpot-ms 30 --json").json["inputs"]
    assert (inputs["engine_version"], inputs["concurrency"], inputs["prefix_cache"]) == ("0.20", 2, False)
    assert inputs["slo"] == ["tpot_ms=30", "ttft_p99_ms=900"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concurency: 4", "Did you mean 'concurrency'"),
        ("tensor_parallel_size: 4", "Write 'tp'"),
        ("max-seqs: 4\nmax_seqs: 8", "twice"),
        ("tp: 4\ntp: 8", "twice"),
        ("tp: [1, 2]", "takes one here"),
        ("tp: {prefill: 2}", "keys of its own"),
        ("- tp", "one flag a line"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(cli, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    cli("simulate Qwen3-8B --gpu h100 --config bad.yaml").assert_refused("bad.yaml", message)


def test_a_plan_does_not_save_over_its_own_config(cli, tmp_path):
    text = "model: Qwen3-8B\ngpu: h100\nmax_gpus: 1\n"
    (tmp_path / "mine.yaml").write_text(text)
    cli("plan serving --config mine.yaml --save mine.yaml").assert_refused("is an input")
    assert (tmp_path / "mine.yaml").read_text() == text


def test_a_winners_file_calibrates_the_one_replica_that_was_tested(cli, shipped, tmp_path):
    server = {**QWEN, "engine": "vllm", "max_seqs": 64}
    (tmp_path / "w.yaml").write_text(
        yaml.safe_dump({**server, "replicas": 4, "request_rate": 90, "input_len_std": 500})
    )
    runs = pd.DataFrame({"concurrency": [2, 16, 48], "input_len": 800, "output_len": 100})
    runs.assign(measured_tpot_ms=1.1 * shipped.runs("serving", runs, **server).tpot_ms).to_csv(tmp_path / "runs.csv")
    done = cli("calibrate runs.csv --config w.yaml --out calibrated --json")
    assert "--replicas 4" in done.err
    assert done.json["errors"][0]["before_pct"] == pytest.approx(100 * (1 - 1 / 1.1))


def test_a_flag_that_is_declared_once_reaches_every_command(cli, shipped):
    experts = {"model": "Qwen3-30B-A3B", "gpu": "h100", "tp": 4, "ep": 4}
    # Two more of 128 experts on each GPU, in 48 layers: three bf16 matrices of 2,048 x 768.
    added_gb = 2 * 48 * 3 * 2048 * 768 * 2 / 1e9
    for answer in (shipped.step, shipped.serving, partial(shipped.simulate, requests=2)):
        plain, spare = (answer(**experts, redundant_experts=count).memory_gb["weights"] for count in (0, 8))
        assert spare - plain == pytest.approx(added_gb)
    rows = shipped.runs("serving", pd.DataFrame({"ep_num_redundant_experts": [8, 6]}), **experts)
    assert rows.weights_gb[0] == pytest.approx(spare)
    assert "and the 6 redundant ones together" in rows.error[1]
    search = "plan serving Qwen3-30B-A3B --gpu h100 --engine sglang --mode aggregated"
    plan = cli(search, "--redundant-experts 8 --save w.yaml --json").json
    assert "--enable-eplb --ep-num-redundant-experts 8" in plan["commands"][0]
    assert "--redundant-experts 8" in plan["checks"][1]
    assert cli("estimate serving --config w.yaml --json").json["inputs"]["redundant_experts"] == 8


def test_a_logs_redundant_experts_are_read_like_its_other_settings(cli, shipped, tmp_path):
    (tmp_path / "server.log").write_text(
        "server_args=ServerArgs(model_path='Qwen/Qwen3-30B-A3B', tp_size=2, ep_size=2, ep_num_redundant_experts=32)\n"
        "max_total_num_tokens=1000000\n"
    )
    (row,) = cli("estimate serving --gpu h200 --json --runs", tmp_path / "server.log").json["rows"]
    asked = shipped.serving("Qwen3-30B-A3B", gpu="h200", engine="sglang", tp=2, ep=2, redundant_experts=32)
    assert row["kv_cache_tokens"] == asked.kv_cache_tokens


def test_a_comma_lists_values_unless_it_surely_separates_thousands(cli):
    estimate = "estimate serving Qwen3-8B --gpu h100 --concurrency 16"
    rows = cli(estimate, "--max-seqs 4,8 --json").json["rows"]
    assert [row["running_sequences"] for row in rows] == [4, 8]
    cli(estimate, "--input-len 1,024").assert_refused("input_len is 1,024", "without them")
    cli(estimate, "--kv-cache-tokens 158,517").assert_refused("kv_cache_tokens is 158,517", "whole number")
