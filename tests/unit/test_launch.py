"""The commands that a plan prints: they start the user's model, as planned, on the engine's version."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

GROUPS = {"gpu": "h200", "tp": 1, "ep": 2, "attention_dp": 2, "concurrency": 16}


def value(command, flag):
    words = shlex.split(command)
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("engine", "version", "expected"),
    [
        (
            "vllm",
            "",
            "--tensor-parallel-size 1 --data-parallel-size 2 --enable-expert-parallel --all2all-backend allgather",
        ),
        ("sglang", "1.0.1", "--tp-size 2 --ep-size 2 --attn-dp-size 2 --enable-dp-lm-head --max-running-requests 16"),
        (
            "sglang",
            "",
            "--tp-size 2 --ep-size 2 --dp-size 2 --enable-dp-attention --enable-dp-lm-head --max-running-requests 16",
        ),
        ("trtllm", "", "--tp_size 2 --ep_size 2 --enable_attention_dp --max_batch_size 8"),
        ("trtllm", "1.0.0", "--tp_size 2 --ep_size 2 --max_batch_size 8"),
    ],
)
def test_pinned_choices_reach_the_flags_of_the_engines_version(shipped, engine, version, expected):
    plan = shipped.plan_serving("Qwen3-30B-A3B", engine=engine, engine_version=version, **GROUPS)
    assert plan.searched == 1
    assert f"Qwen/Qwen3-30B-A3B {expected}" in plan.commands[0]


def test_the_users_id_is_launched_with_its_whole_context(shipped):
    plan = shipped.plan_serving("meta-llama/Llama-3.1-8B-Instruct", gpu="h100", engine="vllm", max_gpus=1)
    assert plan.commands[0].startswith("vllm serve meta-llama/Llama-3.1-8B-Instruct ")
    assert value(plan.commands[0], "--max-model-len") == "131072"
    assert "--gpu-memory-utilization" not in plan.commands[0]


def test_a_context_that_the_cache_cannot_hold_is_cut_to_one_that_it_can(shipped):
    plan = shipped.plan_serving("meta-llama/Llama-3.1-8B-Instruct", gpu="l4", engine="vllm", max_gpus=1)
    assert 8192 <= int(value(plan.commands[0], "--max-model-len")) < plan.workers[0].kv_cache_tokens < 131072
    assert any("context is cut" in note for note in plan.notes)


def test_trtllm_gets_padded_graphs_and_room_for_the_chat_template(shipped):
    plan = shipped.plan_serving("Qwen3-8B", gpu="h200", engine="trtllm", max_gpus=1, input_len=16000, concurrency=21)
    config = yaml.safe_load(plan.config_files[value(plan.commands[0], "--config")])
    assert config["cuda_graph_config"] == {"enable_padding": True, "max_batch_size": 21}
    assert int(value(plan.commands[0], "--max_num_tokens")) == plan.best[0]["token_budget"] > 18000


def test_trtllm_is_told_each_layers_window(shipped):
    plan = shipped.plan_serving("openai/gpt-oss-20b", gpu="b200", engine="trtllm", max_gpus=1)
    assert yaml.safe_load(plan.config_files["replica.yaml"])["kv_cache_config"]["max_attention_window"] == [128, 131072]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_disaggregated_each_have_a_count_a_port_and_their_memory(shipped, engine):
    plan = shipped.plan_serving("Qwen3-8B", gpu="h100", engine=engine, mode="disaggregated", input_len=8000)
    winner = plan.best[0]
    prefill, decode = plan.workers
    assert (prefill.role, decode.role) == ("prefill", "decode")
    assert prefill.count == winner["prefill_workers"]
    assert prefill.count * prefill.gpus + decode.count * decode.gpus == winner["total_gpus"]
    addresses = [*prefill.addresses, *decode.addresses]
    assert len(set(addresses)) == prefill.count + decode.count
    routed = plan.router + plan.config_files.get("router.yaml", "")
    assert all(address in routed for address in addresses)
    for worker in plan.workers:
        assert worker.addresses[0].endswith(value(worker.command, "--port"))
        assert sum(worker.memory_gb.values()) == pytest.approx(85, abs=1)
    if engine == "vllm":
        roles = [json.loads(value(command, "--kv-transfer-config"))["kv_role"] for command in plan.commands]
        assert roles == ["kv_producer", "kv_consumer"]
    if engine == "trtllm":
        for command in plan.commands:
            assert yaml.safe_load(plan.config_files[value(command, "--config")])["cache_transceiver_config"]["backend"]


def test_only_what_vllm_supports_is_offered(shipped):
    """NixlConnector moves no pipeline's cache, and experts 1,536 wide do not split into 8 runs of whole blocks."""
    plan = shipped.plan_serving("Qwen3-235B-A22B-FP8", gpu="h200", engine="vllm", max_gpus=16, top=500)
    separate = [row for row in plan.best if row["mode"] == "disaggregated"]
    assert separate
    assert all(row["pp"] == row["prefill_pp"] == 1 for row in separate)
    assert max(row["tp"] * row["attention_dp"] // row["ep"] for row in plan.best) == 4


def test_an_engine_without_kernels_for_the_gpu_is_left_out(cli):
    flags = "plan serving Qwen3-32B-FP8 --gpu a100 --max-gpus 1"
    plan = cli(flags, "--json").json
    assert {row["engine"] for row in plan["best"]} == {"vllm", "sglang"}
    assert "trtllm is left out on a100_sxm: it has no fp8_block kernels for a100_sxm." in plan["notes"]
    cli(flags, "--engine trtllm").assert_refused("has no fp8_block kernels")


def test_other_weights_than_the_checkpoints_are_made_or_asked_for(shipped):
    flags = {"gpu": "h100", "weights": "fp8", "max_gpus": 1}
    plan = shipped.plan_serving("Qwen3-8B", **flags)
    assert value(plan.commands[0], "--quantization") == "fp8"
    assert "trtllm" not in {row["engine"] for row in plan.best}
    assert any(
        "such a checkpoint's id" in note for note in shipped.plan_serving("Qwen3-8B", **flags, engine="trtllm").notes
    )


def test_a_worker_that_spans_nodes_gets_the_flags_for_it(shipped):
    plan = shipped.plan_serving("Qwen3-32B", gpu="h100", engine="sglang", tp=16, max_gpus=32, mode="aggregated", pp=1)
    assert value(plan.commands[0], "--nnodes") == "2"
    assert plan.workers[0].addresses == ("node1:8100", "node3:8100")


def test_the_printed_calibration_reads_the_printed_load_test(cli):
    """The client's result is made up from the simulator's own answer, so the calibration must find no error."""
    traffic = "Qwen3-8B --gpu h100 --engine vllm --request-rate 5 --input-len 3000 --prefix-len 2000 --output-len 50"
    plan = cli("plan serving", traffic, "--max-gpus 1 --requests 300 --json").json
    bench, calibrate = plan["checks"]
    assert (value(bench, "--random-prefix-len"), value(bench, "--random-input-len")) == ("2000", "1000")
    assert (value(bench, "--request-rate"), value(bench, "--base-url")) == ("5", "http://localhost:8000")
    result = {
        "completed": 300,
        "request_rate": 5,
        "total_input_tokens": 900_000,
        "total_output_tokens": 15_000,
        "mean_ttft_ms": plan["best"][0]["ttft_ms"],
        "mean_tpot_ms": plan["best"][0]["tpot_ms"],
    }
    Path(value(bench, "--result-filename")).write_text(json.dumps(result))
    errors = cli(calibrate.removeprefix("opcost "), "--json").json["errors"]
    assert max(error["before_pct"] for error in errors) < 2
