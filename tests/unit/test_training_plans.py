import shlex
from importlib.resources import files
from itertools import product

import pandas as pd
import pytest

from opcost import DoesNotFitError, InputError
from opcost.training.stacks import STACKS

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
    best = shipped.plan_training("Llama-3.1-8B", gpu="h100", gpus=8, seq_len=32768, cp=1, stack="other", top=1000).best
    roomy = [row for row in best if not row["memory_tight"] and row["margin"] == 1]
    fastest = max(row["tokens_per_s"] for row in roomy)
    tied = [row["peak_memory_gb"] for row in roomy if row["tokens_per_s"] > fastest / 1.01]
    assert max(tied) > min(tied) + 4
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
    assert cli(question, "--report plan.html").out.startswith("Train on 16 x h200_sxm: it fits in ")
    plan = cli(question, "--json").json
    for flags in ("--global-batch-size 64", "--expert-model-parallel-size 8", "virtual-pipeline-stage 6"):
        assert flags in plan["commands"][1]
    again = cli(" ".join(shlex.split(plan["commands"][-1])[1:]), "--json").json
    assert (again["cost"], again["peak_memory_gb"]) == (plan["best"][0]["cost"], plan["best"][0]["peak_memory_gb"])


def test_an_untried_recipe_wins_only_by_more_than_its_doubt(shipped):
    job = {"gpu": "h100", "gpus": 16, "stack": "transformers", "seq_len": 4096, "global_batch": 128, "top": 200}
    for model in ("Qwen3-32B", "Llama-3.1-8B"):
        winner, *others = shipped.plan_training(model, **job).best
        assert (winner["tp"], winner["sharding"], winner["margin"]) == (1, "full", 1)
    faster = [row for row in others if row["tokens_per_s"] > 1.01 * winner["tokens_per_s"]]
    assert faster
    assert all(row["tokens_per_s"] < row["margin"] * winner["tokens_per_s"] for row in faster)
    # Without NVLink between nodes, a gather for each short micro-batch costs more than any doubt.
    winner = shipped.plan_training("Llama-3.1-8B", **job | {"seq_len": 512, "micro_batch": 1}).best[0]
    assert winner["sharding"] == "zero1"
    assert winner["margin"] > 1.1


def test_what_the_user_pins_is_not_doubted(shipped):
    job = {"gpu": "h200", "gpus": 8, "stack": "transformers", "tp": 2, "sharding": "zero1", "global_batch": 32}
    assert shipped.plan_training("Llama-3.2-3B", **job).best[0]["margin"] == 1


def test_tight_memory_counts_against_a_recipe_by_its_overflow(shipped):
    job = {"gpu": "h100", "gpus": 16, "stack": "transformers", "seq_len": 2304, "tp": 4, "sharding": "zero1"}
    rows = shipped.plan_training("Qwen3-32B", **job, micro_batch=1, global_batch=128).best
    tight, roomy = (next(row for row in rows if row["recompute"] == level) for level in ("none", "full"))
    assert tight["margin"] == pytest.approx(tight["device_memory_gb_high"] / 85.0, rel=0.002)
    assert tight["margin"] > roomy["margin"] == 1


@pytest.mark.parametrize("stack", [name for name in STACKS if name != "other"])
def test_a_stacks_measured_ways_are_those_of_its_runs(stack):
    runs = pd.read_csv(files("opcost.runs") / "training_recipes.csv").query("stack == @stack")
    ways = {name for name in ("tp", "pp", "cp", "ep") if (runs[name] > 1).any()}
    assert set(STACKS[stack].measured_ways) == ways | (set(runs["sharding"]) - {"none", "full"})


def test_when_nothing_fits_the_plan_says_what_would(cli):
    refused = cli("plan training Llama-3.1-70B --gpu h100 --lora-rank 16")
    refused.assert_refused("memory binds", "Nearest miss", "It fits with --base-weights nf4", code=1)
