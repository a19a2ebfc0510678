"""What an engine would not start is refused alike everywhere, and each remedy in a refusal works."""

import json
import re
from pathlib import Path

import pytest

from opcost import InputError

COMMANDS = ("estimate step", "estimate serving", "simulate --requests 20")


def checkpoint(width, **quantization):
    shape = {"hidden_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 4, "vocab_size": 32000}
    config = {"model_type": "llama", **shape, "intermediate_size": width, "quantization_config": quantization}
    Path("model.json").write_text(json.dumps(config))
    return "model.json"


def remedies(refusal):
    return re.findall(r"(?:fits|starts) (?:with|is) ((?:--[a-z-]+ [\d.]*\d ?)+)", refusal.err)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ],
    ids=lambda block: block["quant_method"],
)
def test_a_shard_holds_whole_groups(cli, engine, quantization):
    """Half of 43 groups is 21.5."""
    flags = f"{checkpoint(43 * 128, **quantization)} --gpu h100 --engine {engine}"
    for command in (*COMMANDS, "plan serving"):
        cli(command, flags, "--tp 2").assert_refused("width 5,504 into shards of 2,752")
    (remedy,) = remedies(cli("estimate serving", flags, "--tp 2"))
    assert cli("estimate serving", flags, "--tp 2", remedy).code == 0
    assert {row["tp"] for row in cli("plan serving", flags, "--max-gpus 2 --top 50 --json").json["best"]} == {1}


def test_a_block_of_no_width_binds_no_shard(cli):
    model = checkpoint(43 * 128, quant_method="fp8", weight_block_size=[128, None])
    assert cli("estimate step", model, "--gpu h100 --tp 2").code == 0


def test_smaller_groups_allow_more_shards(cli):
    model = checkpoint(43 * 128, quant_method="awq", bits=4, group_size=64)
    assert [cli("estimate step", model, f"--gpu h100 --tp {tp}").code for tp in (2, 4)] == [0, 2]


@pytest.mark.parametrize(
    ("gpu", "engine", "refuses", "takes"),
    [("h100", "vllm", "0.28", "0.29"), ("h100", "sglang", "0.5.23", "1.0.1"), ("mi300x", "sglang", "0.5.10", "0.5.11")],
)
def test_experts_are_cut_across_blocks_only_by_releases_that_can(shipped, gpu, engine, refuses, takes):
    flags = {"model": "Qwen3-30B-A3B-FP8", "gpu": gpu, "engine": engine, "tp": 4}
    with pytest.raises(InputError, match=r"width 768 into shards of 192.* It starts with --tp 4 --ep 4"):
        shipped.step(**flags, engine_version=refuses)
    assert shipped.step(**flags, engine_version=refuses, ep=4).decode_ms > 0
    assert shipped.step(**flags, engine_version=takes).decode_ms > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("gpt-oss-20b --gpu t4 --tp 2 --engine vllm", "no mxfp4 kernels for t4"),
        ("Qwen3-8B --weights fp8 --gpu v100 --engine vllm", "no fp8 kernels for v100"),
        ("Qwen3-8B --weights fp8 --gpu t4 --engine vllm --engine-version 0.13", "no fp8 kernels for t4"),
        ("Qwen3-8B --gpu v100 --engine sglang", "no bf16 kernels for v100"),
        ("Qwen3-8B --weights nvfp4 --gpu h100 --engine sglang --engine-version 0.5.12", "no nvfp4 kernels"),
        ("Qwen3-8B --weights fp8 --gpu a100 --engine trtllm", "no fp8 kernels for a100"),
        ("Qwen3-30B-A3B --gpu h100 --tp 4 --ep 2 --engine vllm", "over all of a worker's GPUs or over none"),
    ],
)
def test_every_command_refuses_what_the_engine_does(cli, flags, cause):
    for command in (*COMMANDS, "plan serving"):
        cli(command, flags).assert_refused(cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pp 2 --prefill-workers 1", "cannot move a pipeline's KV cache"),
        ("--pp 2 --draft-method ngram --draft-tokens 2 --accepted-length 2", "does not speculate in a pipeline"),
    ],
)
def test_a_simulation_refuses_what_a_plan_would_not_offer(cli, flags, cause):
    cli("simulate Qwen3-8B --gpu h100", flags).assert_refused(cause)


def test_a_given_budget_below_the_prompt_is_refused_where_prompts_are_not_chunked(cli):
    flags = "Qwen3-8B --gpu h100 --engine trtllm --token-budget 4096 --input-len 5000"
    cli("estimate serving", flags).assert_refused("does not chunk prompts", code=1)
    assert cli("estimate serving", flags).err == cli("simulate", flags).err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            "estimate step DeepSeek-R1 --gpu gb200 --attention-dp 32 --ep 32 --weights nvfp4 --batch 32768"
            " --input-len 2000",
            "The batch is the cause",
        ),
        ("estimate serving DeepSeek-V3 --gpu b200 --attention-dp 64 --ep 64", "token budget of 16,384 in each of 64"),
        ("simulate DeepSeek-V3 --gpu b200 --attention-dp 64 --ep 64 --requests 9", "token budget of 16,384"),
        ("estimate serving Qwen3-32B --gpu h100 --memory-fraction 0.5", "The memory fraction is the cause"),
        ("estimate serving MiniMax-M2.5 --gpu l40s --engine sglang --pp 2", "--tp 8 --pp 1 --ep 8"),
        (
            "simulate Qwen3-32B --gpu h100 --input-len 30000 --requests 2 --draft-method eagle --draft-tokens 3"
            " --accepted-length 2 --memory-fraction 0.91",
            "does not fit",
        ),
    ],
)
def test_each_remedy_for_memory_works_when_it_is_appended(cli, command, cause):
    refusal = cli(command)
    refusal.assert_refused(cause, code=1)
    assert remedies(refusal)
    for remedy in remedies(refusal):
        assert cli(command, remedy).code == 0, remedy


def test_vllm_is_told_to_shorten_a_context_that_its_cache_cannot_hold(shipped):
    small, large = (shipped.serving("Llama-3.1-8B", gpu=gpu) for gpu in ("rtx_4090", "h100"))
    assert any(f"--max-model-len below {small.kv_cache_tokens:,}" in note for note in small.notes)
    assert not any("--max-model-len" in note for note in large.notes)
