"""What a training plan prints. `contracts/test_training.py` gives the same text to the real programs."""

import ast
import json
import os
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml

import opcost
from opcost import InputError
from opcost.context import open_context
from opcost.plan.training.request import training_request
from opcost.plan.training.stacks import stacks_to_try

STARTERS = ("torchrun", "python", "tune", "hf")


@pytest.fixture
def launch(shipped, tmp_path):
    """Runs a plan's commands in a shell whose starters only write down how they were called."""
    folder = tmp_path / "run"
    (folder / "checkpoint").mkdir(parents=True)
    (folder / "checkpoint" / "model.safetensors").touch()
    for name in STARTERS:
        (folder / name).write_text('#!/bin/sh\nprintf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@" > called\n')
        (folder / name).chmod(0o755)

    def launched(model, gpu="h100", **flags):
        plan = shipped.plan_training(model, gpu=gpu, **flags)
        variables = {"PATH": f"{folder}:{os.environ['PATH']}", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
        subprocess.run(["bash", "-ec", "\n".join(plan.commands[:-1])], cwd=folder, env=variables, check=True)
        connections, *words = (folder / "called").read_text().splitlines()
        texts = [path.read_text() for path in folder.iterdir() if path.suffix in (".py", ".yaml")]
        return SimpleNamespace(plan=plan, line=" ".join(words), connections=connections, file="".join(texts))

    return launched


def keywords(script, function):
    """The source text of each keyword argument in the script's call of `function`."""
    calls = (node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Call))
    call = next(each for each in calls if ast.unparse(each.func).endswith(function))
    return {each.arg: ast.unparse(each.value) for each in call.keywords}


def test_transformers_is_told_both_sizes_of_its_mesh(launch):
    script = launch("Llama-3.1-8B", stack="transformers", gpus=8, tp=2, sharding="full").file
    assert keywords(script, "DistributedConfig") == {"tp_size": "2", "fsdp_size": "4", "fsdp_mixed_precision": "True"}
    assert "fsdp" not in keywords(script, "TrainingArguments")
    assert keywords(script, "TrainingArguments")["save_only_model"] == "True"


def test_deepspeed_is_told_its_own_tensor_parallelism(launch):
    script = launch("Llama-3.1-8B", stack="transformers", gpus=8, tp=2, sharding="zero1").file
    assert ast.literal_eval(keywords(script, "TrainingArguments")["deepspeed"])["tensor_parallel"] == {"autotp_size": 2}
    assert keywords(script, "from_pretrained") == {"dtype": "torch.bfloat16"}


def test_qlora_quantizes_the_model_that_it_adapts(launch):
    script = launch("Phi-3-mini-128k", lora_rank=8, lora_targets="qv", base_weights="nf4").file
    assert "bnb_4bit_quant_type='nf4'" in keywords(script, "from_pretrained")["quantization_config"]
    assert keywords(script, "LoraConfig")["target_modules"] == "['qkv_proj']"
    assert "model = get_peft_model(model, " in script


@pytest.mark.parametrize(("precision", "bf16"), [("mixed", "True"), ("pure", "False"), ("fp8", "False")])
def test_the_bf16_switch_does_not_override_another_precision(launch, precision, bf16):
    script = launch("Llama-3.2-1B", stack="transformers", gpus=2, sharding="full", precision=precision).file
    assert keywords(script, "TrainingArguments")["bf16"] == bf16


def test_a_gpu_without_bf16_trains_in_fp16(launch):
    script = launch("Llama-3.2-3B", "t4", lora_rank=8, base_weights="nf4").file
    assert keywords(script, "TrainingArguments")["fp16"] == "True"
    assert "bfloat16" not in script
    assert "--fp16" in launch("gpt2", "v100", stack="megatron", seq_len=1024).line


def test_a_model_without_liger_kernels_is_priced_without_them(shipped):
    winner = shipped.plan_training("gpt2", gpu="h100", stack="transformers", seq_len=1024).best[0]
    assert (winner["loss"], winner["fused_kernels"]) == ("plain", False)


def test_torchtitan_builds_its_model_at_the_training_length_without_graphs(launch):
    recipe = launch("Qwen3-30B-A3B", stack="torchtitan", gpus=16, ep=8, seq_len=3072).file
    training = keywords(recipe, "TrainingConfig")
    assert keywords(recipe, "build_model_config")["seq_len"] == training["max_context_length"] == "3072"
    assert training["disable_cuda_graphs"] == "True"


def test_torchtitan_gets_the_stages_that_were_priced(launch):
    recipe = launch("Qwen3-8B", stack="torchtitan", gpus=4, pp=4, virtual_stages=2, global_batch=8).file
    assert "for count in [4, 5, 5, 5, 5, 4, 4, 4]]" in recipe
    assert keywords(recipe, "ParallelismConfig")["pipeline_parallel_module_fqns_per_model_part"] == "chunks"


def test_torchtitan_is_offered_only_layouts_that_it_takes(shipped):
    job = {"gpu": "b200", "stack": "torchtitan", "global_batch": 16, "top": 10_000}
    assert {row["pp"] for row in shipped.plan_training("Llama-3.2-3B", gpus=4, **job).best} == {1}
    rows = shipped.plan_training("Qwen3-30B-A3B", gpus=8, **job).best
    assert all(row["ep"] >= row["tp"] and row["grad_accum"] >= row["pp"] for row in rows)
    assert any(row["tp"] > 1 and row["pp"] > 1 for row in rows)


@pytest.mark.parametrize(
    ("gpu", "flags", "connections"),
    [
        ("h100", {"tp": 2}, "1"),
        ("a100", {"tp": 1, "cp": 2}, "1"),
        ("b200", {"tp": 2}, "8"),
        ("h100", {"tp": 2, "sharding": "full"}, ""),
    ],
)
def test_megatron_gets_the_connections_that_its_layout_needs(launch, gpu, flags, connections):
    launched = launch("Llama-3.1-8B", gpu, stack="megatron", gpus=8, pp=1, **flags)
    assert launched.connections == connections
    assert "--cross-entropy-fusion-impl native" in launched.line


def test_megatron_gets_the_model_and_the_stages_that_were_priced(launch):
    line = launch("Llama-3.2-1B", stack="megatron", gpus=3, pp=3, global_batch=8).line
    assert "pretrain_gpt.py --num-layers 16 --hidden-size 2048 --ffn-hidden-size 8192" in line
    assert "--pipeline-model-parallel-layout Etttttt|ttttt|tttttL" in line


@pytest.mark.parametrize("stack", ["transformers", "torchtune", "torchtitan", "megatron"])
def test_nodes_meet_at_one_endpoint(launch, stack):
    launched = launch("Llama-3.1-8B", stack=stack, gpus=12)
    assert "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29500 --nproc-per-node 8" in launched.line
    assert "On the last, give --nproc-per-node 4." in launched.plan.commands[0]


@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [
        ({"gpus": 4, "tp": 1}, {"_component_": "torch.optim.AdamW", "fused": True}),
        ({"gpus": 4, "tp": 2}, {"_component_": "torch.optim.AdamW", "fused": False}),
        ({"optimizer": "adamw8bit"}, {"_component_": "bitsandbytes.optim.AdamW8bit"}),
    ],
)
def test_torchtune_gets_a_whole_config_whose_optimizer_suits_the_layout(launch, flags, optimizer):
    launched = launch("Llama-3.2-3B", stack="torchtune", global_batch=64, micro_batch=2, **flags)
    config = yaml.safe_load(launched.file)
    assert config["optimizer"] == optimizer | {"lr": 1e-5}
    assert config["gradient_accumulation_steps"] > 1
    assert config["optimizer_in_bwd"] is False
    assert launched.plan.best[0]["precision"] == "pure"


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        ("Qwen3-8B", {"stack": "torchtune"}, "has no Qwen/Qwen3-8B"),
        ("Qwen2.5-7B", {"stack": "torchtune", "tp": 2}, "splits only Llama"),
        ("Llama-3.1-8B", {"stack": "torchtune", "precision": "mixed"}, "trains only with pure"),
        ("Llama-3.2-1B", {"stack": "torchtitan", "pp": 2, "global_batch": 64}, "tied embeddings"),
        ("Qwen3-30B-A3B", {"stack": "torchtitan", "tp": 4, "ep": 2}, "at least tp"),
        ("Qwen3-8B", {"stack": "torchtitan", "seq_len": 65536}, "at most 40960"),
        ("Qwen2.5-3B", {"stack": "transformers", "tp": 4}, "2 KV heads"),
        ("Mixtral-8x7B", {"stack": "transformers", "tp": 2}, "cannot split"),
        ("Mixtral-8x7B", {"stack": "transformers", "lora_rank": 8, "base_weights": "nf4"}, "experts in bf16"),
        ("Llama-3.1-8B", {"stack": "transformers", "cp": 2, "sharding": "zero1"}, "only with sharding full"),
        ("Llama-3.1-8B", {"stack": "transformers", "precision": "pure", "sharding": "zero2"}, "DeepSpeed"),
        ("Llama-3.1-8B", {"stack": "megatron", "tp": 8, "seq_len": 1001}, "cuts it in 8"),
    ],
)
def test_what_a_stack_would_not_run_is_refused_with_the_reason(shipped, model, flags, reason):
    with pytest.raises(InputError, match=reason):
        shipped.plan_training(model, gpu="h200", gpus=8, **flags)


@pytest.mark.parametrize(
    ("model", "flags", "stack"),
    [
        ("Llama-3.2-3B", {"gpus": 2}, "transformers"),
        ("Llama-3.1-8B", {"gpus": 16}, "megatron"),
        ("Llama-3.1-8B", {"gpus": 16, "lora_rank": 16}, "transformers"),
        ("Llama-3.1-8B", {"gpus": 16, "precision": "pure"}, "transformers"),
        ("gemma-2-9b", {"gpus": 8}, "transformers"),
        ("Llama-3.1-8B", {"gpus": 8, "compile": True}, "transformers"),
        ("Llama-3.1-8B", {"gpus": 4, "pp": 2}, "megatron"),
        ("Llama-3.1-8B", {"gpus": 4, "pp": 2, "optimizer": "adamw8bit"}, "other"),
    ],
)
def test_without_a_stack_the_plan_is_that_of_the_one_that_it_names(shipped, model, flags, stack):
    assumed = shipped.plan_training(model, gpu="h100", **flags)
    named = shipped.plan_training(model, gpu="h100", stack=stack, **flags)
    assert assumed.notes[0].startswith(f"assumed --stack {stack}")
    assert (assumed.best, assumed.commands) == (named.best, named.commands)


def test_megatron_is_not_assumed_first_on_amd():
    request = training_request({"model": "Llama-3.1-8B", "gpu": "mi300x", "gpus": 16})
    assert stacks_to_try(open_context(None), request)[0] == "transformers"


@pytest.mark.parametrize("stack", [None, "torchtitan"])
def test_without_a_stack_the_plan_keeps_the_calibrated_one(cli, shipped, stack):
    flags = {"model": "Llama-3.2-1B", "gpu": "h100", "stack": stack}
    speeds = [0.9 * shipped.training(**flags, micro_batch=size).tokens_per_s for size in (1, 2, 4)]
    pd.DataFrame({**flags, "micro_batch": [1, 2, 4], "measured_tokens_per_s": speeds}).to_csv("runs.csv", index=False)
    assert cli("calibrate runs.csv --out own").code == 0
    plan = opcost.load("own").plan_training("Llama-3.2-1B", gpu="h100")
    assert plan.best[0].get("stack") == stack
    assert any(note.startswith("calibrated on your training runs") for note in plan.notes)


def test_a_model_that_the_settings_cannot_describe_is_left_to_the_user(shipped):
    plan = shipped.plan_training("gemma-2-9b", gpu="h100", gpus=8, stack="megatron")
    assert "$MODEL_ARGS" in plan.commands[1]
    assert "set MODEL_ARGS" in plan.notes[0]


def test_a_models_path_stays_text(launch, tmp_path):
    folder = tmp_path / "it's $HOME `id`\nEOF\n"
    folder.mkdir()
    config = {"model_type": "llama", "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32}
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 8192, "vocab_size": 128256}))
    script = launch(folder / "config.json", stack="transformers").file
    assert str(folder) in [node.value for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Constant)]
    launch(folder / "config.json", stack="torchtitan")
    assert (tmp_path / "run" / "assets").resolve() == folder
