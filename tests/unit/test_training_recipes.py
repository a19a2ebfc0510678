"""Adapters, losses, stacks and the advice that comes with a refusal."""

import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opcost
from opcost import DoesNotFitError, InputError
from opcost.context import Context
from opcost.models.export import SHIPPED, read_export
from opcost.spec.recipe import CHOICES

LLAMA = {"model": "Llama-3.1-8B", "gpu": "h200"}
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "export_format_1"


def part_ms(estimate, name, phase=None):
    return sum(part.ms for part in estimate.breakdown if part.name == name and phase in (None, part.phase))


def test_qlora_fits_a_24_gb_card(cli):
    flags = "--gpu rtx_4090 --lora-rank 16 --base-weights nf4 --recompute full --tokens 1e8 --gpu-price 0.4 --json"
    run = cli("estimate training Llama-3.1-8B", flags).json
    # 7.9 GB of weights, 0.5 of adapters, 1.1 of layers' inputs and 4.2 for the loss, all in fp32 but the 4-bit weights.
    assert run["peak_memory_gb"] == pytest.approx(13.6, abs=0.3)
    assert run["trainable_parameters"] == 41_943_040
    assert run["cost"] == pytest.approx(0.4 * run["gpu_hours"]) == pytest.approx(100 * run["cost_per_million_tokens"])


def test_frozen_weights_skip_a_product_and_quantized_ones_are_unpacked(shipped):
    full = shipped.training(**LLAMA, precision="pure", stack="transformers")
    lora = shipped.training(**LLAMA, lora_rank=16)
    qlora = shipped.training(**LLAMA, lora_rank=16, base_weights="nf4")
    assert part_ms(lora, "linear", "backward") / part_ms(full, "linear", "backward") == pytest.approx(0.5, abs=0.07)
    # Forward and backward each read 3.6 GB and write 14 GB, at no more than 4.8 TB/s.
    assert qlora.step_ms > lora.step_ms + 2 * 17.6 / 4.8
    assert part_ms(lora, "dequantize") == 0


def test_losses(shipped):
    plain, fused, chunked = (
        shipped.training(**LLAMA, lora_rank=8, recompute="full", micro_batch=8, loss=loss) for loss in CHOICES["loss"]
    )
    assert plain.memory_gb["logits"] == pytest.approx(14 * 16384 * 128256 / 1e9)
    assert plain.peak_memory_gb - 10 > fused.peak_memory_gb > chunked.peak_memory_gb + 10


def test_pytorchs_adam_peaks_at_ten_bytes_a_parameter(shipped):
    flags = {"precision": "pure", "recompute": "full", "seq_len": 512}
    assert shipped.training(**LLAMA, **flags, stack="transformers").peak_memory_gb == pytest.approx(80.3, abs=0.1)


def test_megatron_keeps_its_fp32_gradients_when_they_do_not_fit(shipped):
    flags = {"gpu": "h100", "stack": "megatron", "gpus": 4, "sharding": "zero1", "seq_len": 4096}
    with pytest.raises(DoesNotFitError, match="It fits with"):
        shipped.training("Llama-3.1-8B", **flags)
    assert shipped.training("Llama-3.1-8B", **flags, grad_dtype="bf16").peak_memory_gb < 84


def test_per_op_recomputation_in_torchtitan(shipped):
    flags = {"gpu": "h100", "gpus": 8, "sharding": "full", "seq_len": 8192, "micro_batch": 2, "compile": True}
    run = shipped.training("Llama-3-8B", **flags, stack="torchtitan", recompute="per-op")
    # torchtitan's own benchmark of this reserved 74.1 GB.
    assert run.device_memory_gb == pytest.approx(74.1, rel=0.05)


@pytest.mark.parametrize("stack", [None, *CHOICES["stack"]])
@pytest.mark.parametrize("precision", ["mixed", "pure"])
def test_compiling_leaves_attention_alone(shipped, stack, precision):
    flags = {"gpu": "h100", "stack": stack, "precision": precision}
    eager, compiled = (shipped.training("Llama-3.2-1B", **flags, compile=choice) for choice in (False, True))
    assert part_ms(eager, "attention") == part_ms(compiled, "attention")
    assert compiled.step_ms < eager.step_ms
    assert {part.basis for part in eager.breakdown if part.name == "attention"} == {"transferred"}


def test_interleaving_divides_the_bubble_and_megatron_hides_tensor_traffic(shipped):
    flags = {**LLAMA, "gpus": 8, "tp": 2, "pp": 4, "grad_accum": 8, "seq_len": 8192}
    plain, interleaved = (shipped.training(**flags, stack="megatron", virtual_stages=count) for count in (1, 4))
    assert part_ms(interleaved, "pipeline_bubble") == pytest.approx(part_ms(plain, "pipeline_bubble") / 4, rel=0.02)
    assert part_ms(plain, "tensor_parallel") < 0.8 * part_ms(shipped.training(**flags), "tensor_parallel")


def test_zero2_scatters_every_micro_batch(shipped):
    flags = {**LLAMA, "gpus": 16, "grad_accum": 8}
    zero1, zero2 = (shipped.training(**flags, sharding=name) for name in ("zero1", "zero2"))
    assert part_ms(zero2, "data_parallel") > 3 * part_ms(zero1, "data_parallel")


def test_experts_exchange_more_slowly_across_nodes(shipped):
    flags = {"gpu": "h200", "gpus": 32, "stack": "megatron", "sharding": "zero1"}
    near, far = (shipped.training("Qwen3-30B-A3B", **flags, ep=ep) for ep in (8, 32))
    assert part_ms(far, "expert_parallel") > 2 * part_ms(near, "expert_parallel") > 0
    assert far.memory_gb["weights"] < near.memory_gb["weights"] / 2


@pytest.mark.parametrize(
    ("model", "mfu"),
    [
        ("Nemotron-3-Nano-30B-A3B", 0.26),
        ("Kimi-Linear-48B-A3B", 0.23),
        ("gemma-4-31B", 0.41),
        ("DeepSeek-V4-Flash", 0.17),
    ],
)
def test_every_kind_of_mixer_trains(shipped, model, mfu):
    """No run measures these, so the figures only guard against a change that nobody meant."""
    flags = {"gpu": "gb300", "gpus": 64, "cp": 2, "seq_len": 8192, "micro_batch": 8, "recompute": "full"}
    run = shipped.training(model, **flags, stack="megatron", sharding="full")
    assert run.mfu == pytest.approx(mfu, rel=0.15)
    assert part_ms(run, "context_parallel") > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stack deepspeed", "stack 'deepspeed'"),
        ("--base-weights nf4", "Give --lora-rank"),
        ("--lora-targets qv", "Give --lora-rank"),
        ("--lora-rank -1", "lora_rank is -1"),
        ("--lora-rank 8 --base-weights nf4 --precision fp8", "multiplied in bf16"),
        ("--lora-rank 8 --base-weights nf4 --stack megatron", "megatron trains only with bf16"),
        ("--gpus 2 --pp 2 --stack transformers", "pp is 2, but transformers"),
        ("--gpus 8 --ep 2", "has no experts"),
        ("--gpus 8 --tp 4 --cp 4", "multiple of tp x pp x cp = 16"),
        ("--gpus 3 --cp 3", "must divide the sequence"),
        ("--virtual-stages 2", "no pipeline"),
        ("--gpus 8 --pp 8 --virtual-stages 8 --grad-accum 8", "64 chunks of 32 layers"),
        ("--gpus 8 --pp 8 --virtual-stages 2", "grad_accum of at least pp = 8"),
        ("--gpu-price 0", "gpu_price is 0"),
    ],
)
def test_an_impossible_combination_is_named(cli, flags, message):
    cli("estimate training Llama-3.1-8B --gpu h100", flags).assert_refused(message)


@pytest.mark.parametrize(
    ("question", "first_advice"),
    [
        ("Llama-3.1-8B --gpu h100 --gpus 8 --sharding full --seq-len 32768", "--recompute full"),
        ("Llama-3.1-8B --gpu h100 --gpus 8 --sharding full --micro-batch 16", "--micro-batch 4 --grad-accum 4"),
        (
            "Llama-3.1-8B --gpu h100 --gpus 8 --sharding full --recompute full --loss chunked --seq-len 262144",
            "--tp 4 --grad-accum 4",
        ),
        ("Llama-3.1-8B --gpu h100 --gpus 8", "--sharding zero1"),
        ("Qwen3-32B --gpu l40s --lora-rank 16 --recompute full", "--base-weights nf4"),
        ("Llama-3.1-8B --gpu a100_40gb --precision pure --recompute full", "--gpus 2 --sharding full"),
    ],
)
def test_a_refusal_names_the_smallest_change_and_it_works(cli, question, first_advice):
    refused = cli("estimate training", question)
    refused.assert_refused("does not fit", code=1)
    changes = re.search(r"It fits with (.*)\.$", refused.err.strip())[1].split(", or with ")
    assert changes[0] == first_advice
    for change in changes:
        assert cli("estimate training", question, change).code == 0


@given(flags=st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in CHOICES.items()}),
       lora_rank=st.sampled_from([0, 8]), gpus=st.sampled_from([1, 8]))  # fmt: skip
def test_an_estimates_inputs_reproduce_it(shipped, flags, lora_rank, gpus):
    try:
        run = shipped.training("Llama-3.2-1B", gpu="h100", gpus=gpus, lora_rank=lora_rank, **flags)
    except InputError:
        return
    again = shipped.training(**run.inputs)
    assert (again.step_ms, again.peak_memory_gb) == (run.step_ms, run.peak_memory_gb)
    assert sum(run.memory_gb.values()) == pytest.approx(run.peak_memory_gb)


# What release 0.1.0 answered with this export, which holds a calibration for the H100. The memory formulas have been
# corrected since.
@pytest.mark.parametrize(
    ("flags", "step_ms", "peak_memory_gb"),
    [
        ({}, 67.318, 21.61625),
        ({"compile": True, "precision": "amp", "micro_batch": 4}, 136.33, 37.76537),
        ({"gpus": 16, "sharding": "full", "recompute": "full", "micro_batch": 4}, 202.65, 9.56435),
        ({"precision": "pure", "seq_len": 4096, "gpus": 2}, 112.54, 23.35953),
    ],
)
def test_a_format_1_calibration_answers_as_it_did(flags, step_ms, peak_memory_gb):
    run = opcost.load(FORMAT_1).training("Llama-3.2-1B", gpu="h100", **flags)
    assert run.peak_memory_gb == pytest.approx(peak_memory_gb, rel=0.08)
    assert run.step_ms == pytest.approx(step_ms, rel=0.01)


def test_a_calibration_takes_the_new_settings_and_stays_with_its_stack(cli, shipped):
    flags = {"gpu": "a100", "lora_rank": 16, "base_weights": "nf4", "loss": "chunked", "recompute": "full"}
    speeds = {size: shipped.training("Qwen3-8B", **flags, micro_batch=size).tokens_per_s for size in (1, 2, 4, 8)}
    pd.DataFrame(
        {"micro_batch": [1, 2, 8], "measured_tokens_per_s": [0.7 * speeds[size] for size in (1, 2, 8)]}
    ).to_csv("runs.csv", index=False)
    settings = "--gpu a100 --stack transformers --lora-rank 16 --base-weights nf4 --loss chunked --recompute full"
    assert cli("calibrate runs.csv --out own --model Qwen3-8B --seq-len 2048", settings).code == 0
    own = opcost.load("own")
    assert own.training("Qwen3-8B", **flags, micro_batch=4).tokens_per_s == pytest.approx(0.7 * speeds[4], rel=0.02)
    other = own.training("Qwen3-8B", **flags, stack="other")
    assert other.step_ms == shipped.training("Qwen3-8B", **flags, stack="other").step_ms
    assert "is not used" in other.notes[-1]


def test_an_exports_own_constants_come_before_the_packaged_ones():
    def optimizer_ms(passes):
        export = read_export(SHIPPED).with_sections(training_costs=passes)
        return part_ms(opcost.Predictor(Context(export)).training("gpt2", gpu="h100"), "optimizer")

    assert optimizer_ms({"optimizer_passes": 3}) == pytest.approx(3 * optimizer_ms({"optimizer_passes": 1}))
    with pytest.raises(InputError, match="newer opcost"):
        optimizer_ms({"offload_ms": 1})
