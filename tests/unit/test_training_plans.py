import shlex
from itertools import product

import pytest

from opcost import DoesNotFitError, InputError

MEGATRON = {"gpus": 16, "seq_len": 4096, "global_batch": 32, "stack": "megatron", "tokens": 1e10}


@pytest.mark.parametrize(("global_batch", "micro_batch"), [(None, 48), (256, 32)])
def test_the_largest_micro_batch_that_fits_wins(shipped, sample, global_batch, micro_batch):
    settings = {"seq_len": 1024, "precision": "amp", "compile": True, "global_batch": global_batch}
    winner = shipped.plan_training(sample / "sweep_model.json", gpu="h100", **settings).best[0]
    assert (winner["micro_batch"], winner["recompute"]) == (micro_batch, "none")


def test_the_search_finds_what_estimating_everything_finds(shipped):
    flags = {"gpu": "h100", "gpus": 4, "seq_len": 4096, "stack": "transformers", "tp": 1}
    kernels = {"loss": "chunked", "fused_kernels": True}
    speeds = []
    for size, sharding, recompute in product((1, 2, 4, 8), ("none", "zero1", "zero2", "full"), ("none", "full")):
        choice = {"micro_batch": size, "grad_accum": 8 // size, "sharding": sharding, "recompute": recompute}
        try:
            speeds.append(shipped.training("Llama-3.2-3B", **flags, **kernels, **choice).tokens_per_s)
        except DoesNotFitError:
            continue
    plan = shipped.plan_training("Llama-3.2-3B", **flags, global_batch=32, top=100)
    assert sorted(row["tokens_per_s"] for row in plan.best) == pytest.approx(sorted(speeds))
    assert {row["tokens_per_step"] for row in plan.best} == {32 * 4096}
    assert set(plan.to_frame()["list"]) == {"best", "frontier"}


def test_a_tie_goes_to_the_safer_memory(shipped):
    best = shipped.plan_training("Llama-3.1-8B", gpu="h100", gpus=8, seq_len=32768, cp=1, top=1000).best
    roomy = [row for row in best if not row["memory_tight"]]
    fastest = max(row["tokens_per_s"] for row in roomy)
    tied = [row["peak_memory_gb"] for row in roomy if row["tokens_per_s"] > fastest / 1.01]
    assert max(tied) > min(tied) + 5
    assert best[0]["peak_memory_gb"] == pytest.approx(min(tied), rel=0.03)
    assert best[0]["tokens_per_s"] > fastest / 1.01


def test_prices_decide_between_gpu_kinds(shipped):
    flags = {**MEGATRON, "gpu": ["h100", "a100"], "tp": 2, "top": 1}
    for prices, order in (([], "ha"), ([3, 2], "ha"), ([3, 0.5], "ah")):
        best = shipped.plan_training("Llama-3.1-8B", **flags, gpu_price=prices).best
        assert "".join(row["gpu"][0] for row in best) == order
    assert best[0]["cost"] == pytest.approx(0.5 * 16 * 1e10 / best[0]["tokens_per_s"] / 3600)
    with pytest.raises(InputError, match="needs as many prices"):
        shipped.plan_training("Llama-3.1-8B", **flags, gpu_price=[1, 2, 3])


def test_a_gpu_kind_that_cannot_run_it_is_left_out_with_the_reason(shipped):
    plan = shipped.plan_training("Llama-3.2-1B", gpu=["a100", "h100"], precision="fp8", micro_batch=4)
    assert {row["gpu"] for row in plan.best} == {"h100_sxm"}
    assert "a100_sxm is left out: precision is fp8" in plan.notes[-1]


def test_the_page_leads_with_its_answer_and_its_command_reproduces_the_winner(cli):
    question = "plan training Qwen3-30B-A3B --gpu h200 --gpu-price 3 --gpus 16 --global-batch 64 --stack megatron"
    question += " --tokens 1e10 --tp 1 --pp 2 --ep 8 --virtual-stages 4 --recompute none"
    assert cli(question, "--report plan.html").out.startswith("Train on 16 x h200_sxm at ")
    plan = cli(question, "--json").json
    for flags in ("--global-batch-size 64", "--expert-model-parallel-size 8", "virtual-pipeline-stage 6"):
        assert flags in plan["commands"][1]
    again = cli(" ".join(shlex.split(plan["commands"][-1])[1:]), "--json").json
    assert (again["cost"], again["peak_memory_gb"]) == (plan["best"][0]["cost"], plan["best"][0]["peak_memory_gb"])


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            {"stack": "transformers", "lora_rank": 8, "lora_targets": "qv", "base_weights": "nf4"},
            ["LoraConfig(r=8, target_modules=['q_proj', 'v_proj'])", "quant_type='nf4'", "train_batch_size=2,"],
        ),
        (
            {"stack": "torchtune", "precision": "pure", "lora_rank": 8},
            ["lora_finetune_single_device", "batch_size=2 gradient_accumulation_steps=4", "apply_lora_to_mlp=True"],
        ),
        (
            {"stack": "torchtitan", "gpus": 4, "tp": 2, "pp": 1, "sharding": "full"},
            ["num_tokens_per_train_step = 16384", "shard_degree = 2", "tensor_parallel_degree = 2"],
        ),
        (
            {"stack": "megatron", "gpus": 3, "pp": 3},
            ["--pipeline-model-parallel-layout 'Ettttt|tttttt|tttttL'"],
        ),
    ],
)
def test_the_winner_is_given_in_its_stacks_terms(shipped, flags, settings):
    plan = shipped.plan_training("Llama-3.2-1B", gpu="h100", global_batch=8, micro_batch=2, **flags)
    for setting in settings:
        assert setting in "\n".join(plan.commands)


def test_when_nothing_fits_the_plan_says_what_would(cli):
    refused = cli("plan training Llama-3.1-70B --gpu h100 --lora-rank 16")
    refused.assert_refused("memory binds", "Nearest miss", "It fits with --base-weights nf4", code=1)
