import pytest

from opcost import InputError
from opcost.architectures.building import build_architecture
from opcost.architectures.builtin import builtin_configs
from opcost.engines.memory import weight_bytes
from opcost.engines.placing import place_model
from opcost.files.gpu_specs import find_gpu
from opcost.serving.forward.calls import forward_calls
from opcost.spec.deployment import PlacementSpec

INT8 = {"type": "int", "num_bits": 8}
FP8 = {"type": "float", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4, "group_size": 16}


def checkpoint(block, base="meta-llama/Llama-3.1-8B"):
    return build_architecture(builtin_configs()[base] | {"quantization_config": block}, "config.json")


def deployed(architecture, gpu="b200"):
    return place_model(architecture, find_gpu(gpu), PlacementSpec(model="config.json", gpu=gpu))


def one_group(weights, activations):
    return {"config_groups": {"g": {"weights": weights, "input_activations": activations, "targets": ["Linear"]}}}


def dtypes(architecture):
    modules = architecture.quantization.modules
    return {module: {stored.dtype: part for stored, part in mix} for module, mix in modules.items()}


@pytest.mark.parametrize(
    ("block", "weights", "weight_bytes", "kernel"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block", 1 + 4 / 128**2, "fp8_block"),
        ({"quant_method": "fp8"}, "fp8", 1, "fp8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "int4", 0.5 + 2.5 / 32, "int4"),
        ({"quant_method": "gptq", "bits": 3, "group_size": -1}, "int4", 0.375, "int4"),
        ({"quant_method": "gptq", "bits": 8, "group_size": 128}, "int8", 1 + 3 / 128, "int8_wo"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", 0.5625, "int4"),
        (one_group(INT8, INT8), "int8", 1, "int8"),
        (one_group(INT8, None), "int8", 1, "int8_wo"),
        (one_group(FP8, None), "fp8", 1, "int8_wo"),
        (one_group(FP4, FP4), "nvfp4", 0.5625, "nvfp4"),
        (one_group(FP4 | {"num_bits": "4", "group_size": "16"}, FP4), "nvfp4", 0.5625, "nvfp4"),
        (one_group(FP4, None), "nvfp4", 0.5625, "int4"),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}, "nvfp4", 0.5625, "nvfp4"),
        ({"quant_algo": "W4A16_NVFP4"}, "nvfp4", 0.5625, "int4"),
        ({"quant_algo": "MXFP8"}, "fp8_block", 1 + 1 / 32, "fp8_block"),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "int8", 1, "int8"),
    ],
)
def test_a_format_has_its_size_and_its_kernel(block, weights, weight_bytes, kernel):
    placement = deployed(checkpoint(block))
    assert (placement.formats.weights, placement.formats.weight_bytes("mlp")) == (weights, weight_bytes)
    kernels = {call.name: dict(call.fixed).get("gemm_dtype") for call in forward_calls(placement)}
    assert (kernels["qkv"], kernels["mlp_down"], kernels["output_head"]) == (kernel, kernel, "bf16")


def test_every_config_group_is_read():
    layers = "model.language_model.layers.*"
    groups = {
        "a": {"weights": FP8, "input_activations": FP8, "targets": [f"{layers}.linear_attn", f"{layers}.self_attn.*"]},
        "b": {"weights": FP4, "input_activations": FP4, "targets": ["lm_head", f"{layers}.mlp.experts"]},
    }
    qwen = checkpoint({"config_groups": groups, "quant_algo": "MIXED_PRECISION"}, "Qwen/Qwen3.6-35B-A3B")
    assert qwen.quantization.weights == "nvfp4"
    assert {module: next(iter(mix)) for module, mix in dtypes(qwen).items()} == {
        **dict.fromkeys(("attention", "attention_output", "recurrent"), "fp8"),
        **dict.fromkeys(("experts", "output_head"), "nvfp4"),
        "shared_experts": "bf16",
    }
    # The files have 21.8 GiB, of which a draft layer that is not loaded has 1.6.
    assert weight_bytes(deployed(qwen, "rtx_5090")) / 2**30 == pytest.approx(21.8 - 1.6, rel=0.02)


@pytest.mark.parametrize(
    "exclusion",
    [
        {"ignore": ["re:.*self_attn.*"]},
        {"ignore": [f"language_model.model.layers.{index}.self_attn.{x}_proj" for index in range(32) for x in "qkvo"]},
        {"exclude_modules": ["model.layers.*.self_attn*"]},
        {"modules_to_not_convert": ["model.layers.*.self_attn"]},
        {"llm_int8_skip_modules": ["self_attn"]},
        {"dynamic": {"-:.*attn.*": {}}},
        {"extra_config": {".*self_attn.*": {"bits": 16}}},
    ],
)
def test_each_way_of_leaving_attention_alone(exclusion):
    found = dtypes(checkpoint({"bits": 4} | exclusion))
    assert (found["attention"], found["attention_output"], found["mlp"]) == ({"bf16": 1}, {"bf16": 1}, {"int4": 1})


def test_names_that_only_resemble_a_module_leave_it_quantized():
    others = ["gate", "up", "mtp.layers.0*", "vision_tower.encoder.layers.0.self_attn.q_proj", "re:visual.*"]
    found = dtypes(checkpoint({"bits": 4, "ignore": others}))
    assert found["attention"] == found["mlp"] == {"int4": 1}


def test_layers_left_alone_count_for_their_share():
    model = checkpoint({"quant_method": "fp8", "ignored_layers": ["model.layers.1", "model.layers.31.*"]})
    assert dtypes(model)["mlp"] == {"fp8": 30 / 32, "bf16": 2 / 32}
    counts = {dict(c.fixed)["gemm_dtype"]: c.count for c in forward_calls(deployed(model)) if c.name == "mlp_up"}
    assert counts == {"fp8": 30, "bf16": 2}


def test_experts_converted_a_second_time_leave_the_rest_in_the_first_format():
    experts = {f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4"} for index in range(43)}
    block = {"quant_method": "fp8", "weight_block_size": [128, 128], "quant_algo": "MIXED_PRECISION"}
    block |= {"quantized_layers": experts, "ignore": ["*.attn.*"]}
    found = dtypes(checkpoint(block, "deepseek-ai/DeepSeek-V4-Flash"))
    assert (found["experts"], found["attention"]) == ({"nvfp4": 1}, {"fp8_block": 1})


def test_gemma_4s_dense_mlp_is_told_from_its_experts():
    found = dtypes(checkpoint({"quant_algo": "NVFP4", "ignore": ["model.layers.*.mlp*"]}, "google/gemma-4-26B-A4B"))
    assert (found["shared_experts"], found["experts"]) == ({"bf16": 1}, {"nvfp4": 1})


@pytest.mark.parametrize(("scheme", "cache"), [("FP8", "fp8"), (None, "bf16")])
def test_only_a_declared_scheme_makes_the_cache_fp8(scheme, cache):
    assert deployed(checkpoint({"quant_algo": "FP8", "kv_cache_quant_algo": scheme})).formats.kv_cache == cache


def test_an_unknown_method_is_named():
    assert "quantization 'novel' is unknown" in checkpoint({"quant_method": "novel"}).assumptions[0]


@pytest.mark.parametrize("block", ["fp8", {"bits": "four"}, {"bits": 4, "ignore": ["re:("]}, {"config_groups": [1]}])
def test_a_broken_block_is_refused(block):
    with pytest.raises(InputError, match="'quantization_config' is not laid out"):
        checkpoint(block)
