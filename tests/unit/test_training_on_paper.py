"""Tokens, bytes and traffic against values worked out by hand.

Llama-3.1-8B has 32 layers of width 4,096, 8 KV heads of 128, an MLP of 14,336 and a vocabulary of 128,256.
"""

import pytest

from opcost.architectures.loading import load_architecture
from opcost.files.gpu_specs import find_gpu
from opcost.spec.cases import TrainingCase
from opcost.training import traffic
from opcost.training.adapters import trainable_parameters
from opcost.training.layout import micro_batches_in_flight, stage_contents
from opcost.training.memory import footprints
from opcost.training.parameters import StateBytes, stage_groups, trained_state
from opcost.training.setup import set_up

LLAMA = 8_030_261_248
LLAMA_LAYERS = 32 * 218_112_000


def setup_of(model="Llama-3.1-8B", **flags):
    return set_up(load_architecture(model), find_gpu("h100"), TrainingCase(model=model, gpu="h100", **flags))


def last_layer(setup):
    return setup.architecture.layers[-1][0]


def test_tokens_per_step_count_data_parallel_ranks_alone():
    flags = {"gpus": 64, "seq_len": 4096, "micro_batch": 2, "grad_accum": 8, "tp": 2, "pp": 2, "cp": 4}
    assert setup_of(**flags).tokens_per_step == 4096 * 2 * 8 * 4
    assert setup_of("Mixtral-8x7B", **flags, ep=4).tokens_per_step == 4096 * 2 * 8 * 4


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, StateBytes(2, 2, 12)),
        ({"grad_dtype": "fp32"}, StateBytes(2, 4, 12)),
        ({"precision": "amp"}, StateBytes(4, 4, 8)),
        ({"precision": "pure", "stack": "transformers"}, StateBytes(2, 2, 4, update=2)),
        ({"precision": "pure", "stack": "torchtune"}, StateBytes(2, 2, 4)),
        ({"precision": "pure", "optimizer": "adamw8bit"}, StateBytes(2, 2, 2.03125)),
        ({"optimizer": "adamw8bit"}, StateBytes(2, 2, 6.03125)),
        ({"stack": "megatron"}, StateBytes(2, 4, 12)),
        ({"stack": "megatron", "grad_dtype": "bf16"}, StateBytes(2, 2, 10)),
        ({"stack": "torchtitan"}, StateBytes(4, 4, 8)),
        ({"stack": "transformers", "sharding": "zero2"}, StateBytes(2, 2, 12)),
        ({"precision": "pure", "lora_rank": 8, "stack": "transformers"}, StateBytes(4, 4, 8, update=4)),
    ],
)
def test_bytes_per_trained_parameter(flags, expected):
    assert trained_state(setup_of(**flags)) == expected


@pytest.mark.parametrize(
    ("sharding", "bytes_each"),
    [("none", (2, 4, 12)), ("zero1", (2, 4, 1.5)), ("zero2", (2, 0.5, 1.5)), ("full", (0.25, 0.5, 1.5))],
)
def test_context_ranks_share_the_sharding(sharding, bytes_each):
    (sizes,) = footprints(setup_of(stack="megatron", gpus=8, cp=2, sharding=sharding))
    assert (sizes.weights, sizes.gradients, sizes.optimizer) == pytest.approx([LLAMA * each for each in bytes_each])


@pytest.mark.parametrize(("base_weights", "bits"), [("bf16", 16), ("nf4", 4.127), ("int4", 4.156)])
def test_frozen_weights_have_no_gradient_or_state(base_weights, bits):
    (sizes,) = footprints(setup_of(lora_rank=16, lora_targets="attention", base_weights=base_weights, precision="pure"))
    adapters = 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024))
    frozen_bytes = LLAMA_LAYERS * bits / 8 + 2 * (LLAMA - LLAMA_LAYERS)
    assert sizes.weights == pytest.approx(frozen_bytes + 4 * adapters, rel=1e-4)
    assert (sizes.gradients, sizes.optimizer) == (4 * adapters, 8 * adapters)


# What PEFT 0.22 counts, by benchmarks/training_memory.py.
@pytest.mark.parametrize(
    ("model", "targets", "count"),
    [
        ("Llama-3.2-1B", "qv", 1_703_936),
        ("Llama-3.2-1B", "attention", 3_407_872),
        ("Llama-3.2-1B", "all", 11_272_192),
        ("Qwen3-0.6B", "all", 10_092_544),
        ("Qwen2.5-7B", "all", 40_370_176),
        ("Phi-3-mini-128k", "all", 25_165_824),
    ],
)
def test_trainable_parameters_equal_pefts(model, targets, count):
    assert trainable_parameters(load_architecture(model), 16, targets) == count


def test_every_expert_gets_adapters():
    attention = 2 * (4096 + 4096) + 2 * (4096 + 1024)
    experts = 8 * 3 * (4096 + 14336)
    assert trainable_parameters(load_architecture("Mixtral-8x7B"), 8, "all") == 32 * 8 * (attention + experts)


def test_experts_are_divided_by_ep_and_sharded_over_what_is_left():
    _, experts, _ = stage_groups(setup_of("Mixtral-8x7B", gpus=32, tp=2, ep=8), 0)
    assert (experts.count, experts.replicas) == (32 * 3 * 4096 * 14336, 4)


def test_dense_layers_lead_a_model_of_experts():
    stages = [stage_contents(load_architecture("DeepSeek-V3"), 31, stage) for stage in range(3)]
    assert [[(type(layer.feed_forward).__name__, count) for layer, count in stage] for stage in stages] == [
        [("Mlp", 2)],
        [("Mlp", 1), ("Experts", 1)],
        [("Experts", 2)],
    ]


def test_tensor_parallel_traffic():
    setup = setup_of(gpus=8, tp=4, cp=2, seq_len=8192)
    # Two all-reduces of 4,096 tokens x 4,096 x 2 bytes, of which a ring sends 2 x 3/4.
    assert traffic.tensor_exchange(setup, last_layer(setup)).sent_bytes == 2 * 33_554_432 * 1.5


def test_context_parallel_traffic():
    setup = setup_of(gpus=8, tp=2, cp=4, seq_len=32768)
    # Three hops of 8,192 tokens' keys and values, for 4 of the 8 KV heads.
    assert traffic.context_exchange(setup, last_layer(setup)).sent_bytes == 3 * 8192 * 2 * 4 * 128 * 2


def test_expert_parallel_traffic():
    setup = setup_of("Mixtral-8x7B", gpus=8, ep=8, seq_len=4096)
    # There and back, two copies of each token, of which one in eight stays.
    assert traffic.expert_exchange(setup, last_layer(setup)).sent_bytes == 2 * 2 * 4096 * 4096 * 2 * 7 / 8


def test_pipeline_traffic_and_micro_batches_in_flight():
    plain = setup_of(gpus=8, tp=2, pp=4, grad_accum=16)
    interleaved = setup_of(gpus=8, tp=2, pp=4, grad_accum=16, virtual_stages=4)
    assert traffic.pipeline_bytes(plain) == 2 * 2048 * 4096 * 2 / 2 == traffic.pipeline_bytes(interleaved) / 4
    assert [micro_batches_in_flight(plain.case, stage) for stage in range(4)] == [4, 3, 2, 1]
    assert micro_batches_in_flight(interleaved.case, 0) == 4 * (1 + 3 / 16)


@pytest.mark.parametrize(
    ("flags", "gradient_bytes", "weight_bytes"),
    [
        ({"stack": "megatron"}, 2 * 4 * LLAMA, 0),
        ({"stack": "megatron", "sharding": "zero1"}, 4 * LLAMA, 2 * LLAMA),
        ({"stack": "megatron", "sharding": "zero1", "grad_dtype": "bf16"}, 2 * LLAMA, 2 * LLAMA),
        ({"stack": "torchtitan", "sharding": "full"}, 4 * LLAMA, 2 * LLAMA),
        ({"stack": "transformers", "sharding": "full"}, 2 * LLAMA, 2 * LLAMA),
        ({"lora_rank": 8, "lora_targets": "qv"}, 2 * 4 * 3_407_872, 0),
        ({"lora_rank": 8, "lora_targets": "qv", "sharding": "full"}, 2 * 3_407_872, 2 * (LLAMA + 3_407_872)),
    ],
)
def test_data_parallel_traffic(flags, gradient_bytes, weight_bytes):
    setup = setup_of(gpus=8, **flags)
    groups = stage_groups(setup, 0)
    assert sum(traffic.gradient_exchange(setup, group).sent_bytes for group in groups) == gradient_bytes * 7 / 8
    assert sum(traffic.weight_exchange(setup, group).sent_bytes for group in groups) == weight_bytes * 7 / 8


@pytest.mark.parametrize(("stack", "ways"), [("transformers", 1), ("other", 4)])
def test_only_sequence_parallelism_divides_the_layers_inputs_and_the_logits(shipped, stack, ways):
    flags = {"gpu": "h200", "stack": stack, "seq_len": 8192, "recompute": "full", "loss": "plain", "precision": "pure"}
    alone, split = (shipped.training("Llama-3.2-1B", **flags, gpus=tp, tp=tp).memory_gb for tp in (1, 4))
    for part in ("activations", "logits"):
        assert split[part] == pytest.approx(alone[part] / ways, rel=0.02)


def test_quantized_experts_are_said_to_need_the_older_transformers(shipped):
    run = shipped.training("Qwen3-30B-A3B", gpu="h100", lora_rank=8, base_weights="nf4", stack="transformers")
    assert any("Release 5 leaves them in bf16" in note for note in run.notes)
