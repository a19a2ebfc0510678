"""A quantized checkpoint trains as it is stored, and QLoRA takes what PEFT's guide really allocates."""

import json

import pytest

import opcost
from opcost import DoesNotFitError, InputError

LLAMA_3_8B = {
    **{"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": False},
}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SMALL_CARD = {"gpu": "t4", "lora_rank": 16, "recompute": "full", "seq_len": 1024}


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA_3_8B | {"quantization_config": NF4}))
    return path


def test_a_4_bit_checkpoint_stays_in_4_bits(shipped, checkpoint):
    pure = shipped.training(checkpoint, **SMALL_CARD, precision="pure")
    guided = shipped.training(checkpoint, **SMALL_CARD)
    # 6.98e9 weights in the layers at 4.1 to 4.5 bits, 1.05e9 outside them in bf16, and 42e6 adapters in fp32.
    assert 3.6 + 2.1 + 0.17 - 0.05 < pure.memory_gb["weights"] < 3.93 + 2.1 + 0.17 + 0.05
    assert guided.memory_gb["weights"] - pure.memory_gb["weights"] == pytest.approx(2.1, abs=0.01)
    assert 8 < pure.peak_memory_gb < 9 < guided.peak_memory_gb < 11.5
    with pytest.raises(InputError, match="can only be frozen"):
        shipped.training(checkpoint, gpu="h200")


def test_70b_qlora_on_one_a100_ends_between_6916_and_10000_tokens(shipped):
    """Unsloth's comparison found 6,916 tokens to be the most that fit in `transformers`."""
    flags = {"gpu": "a100", "stack": "transformers", "lora_rank": 32, "base_weights": "nf4", "recompute": "full"}
    assert shipped.training("Llama-3.3-70B", **flags, seq_len=6000).peak_memory_gb < 85
    with pytest.raises(DoesNotFitError):
        shipped.training("Llama-3.3-70B", **flags, seq_len=10_000)


@pytest.mark.parametrize(("model", "read_gb"), [("Llama-2-13b", 40.8), ("Llama-3.1-8B", 51.5)])
def test_the_device_holds_what_kept_layer_inputs_pin(shipped, model, read_gb):
    """The readings are from ljm565/universal-llm-trainer."""
    flags = {"lora_rank": 8, "lora_targets": "attention", "base_weights": "nf4", "recompute": "full", "seq_len": 8192}
    run = shipped.training(model, gpu="h100", micro_batch=2, **flags)
    assert run.device_memory_gb == pytest.approx(read_gb, rel=0.07)


def test_a_run_that_fits_only_unfragmented_is_not_advised(shipped):
    """Two sequences peak at 41 GB of the card's 48, and the layers' inputs of 17.6 GB pin 7 more."""
    flags = {"lora_rank": 8, "lora_targets": "attention", "base_weights": "nf4", "recompute": "full", "seq_len": 10752}
    run = shipped.training("Llama-2-13b", gpu="l40s", micro_batch=2, **flags)
    assert run.device_memory_gb - run.peak_memory_gb == pytest.approx(0.4 * 40 * 2 * 10752 * 5120 * 4 / 1e9 + 1)
    with pytest.raises(DoesNotFitError, match="It fits with --micro-batch 1 "):
        shipped.training("Llama-2-13b", gpu="l40s", micro_batch=4, **flags)


@pytest.mark.parametrize("gpus", [2, 8])
def test_precision_and_adapters_do_not_change_the_trainer(shipped, gpus):
    flags = {"model": "Llama-3.1-8B", "gpu": "h200", "gpus": gpus, "sharding": "full", "micro_batch": 2}
    changes = ({}, {"precision": "pure"}, {"lora_rank": 16})
    mixed, pure, adapters = (shipped.training(**flags, seq_len=2048 * (1 + gpus // 8), **each) for each in changes)
    assert pure.peak_memory_gb < mixed.peak_memory_gb
    assert len({(run.inputs["loss"], run.inputs["fused_kernels"]) for run in (mixed, pure, adapters)}) == 1


@pytest.mark.parametrize(
    ("modules", "targets"),
    [(None, "qv"), (["q_proj", "k_proj"], "attention"), (["q_proj", "up_proj"], "all"), ("all-linear", "all")],
)
def test_an_adapters_config_stands_for_its_base_rank_and_targets(shipped, checkpoint, tmp_path, modules, targets):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(checkpoint), "r": 8, "target_modules": modules}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    by_flags = shipped.training(checkpoint, gpu="h100", lora_rank=8, lora_targets=targets)
    assert shipped.training(adapter, gpu="h100").memory_gb == by_flags.memory_gb
    assert shipped.training(adapter, gpu="h100", lora_rank=4).trainable_parameters == by_flags.trainable_parameters / 2
    assert shipped.plan_training(adapter, gpu="h100", gpus=1).inputs["lora_targets"] == targets
    with pytest.raises(
        opcost.InputError, match=f"adapter for .*config.json, with --lora-rank 8 --lora-targets {targets}"
    ):
        shipped.serving(adapter, gpu="h100")
