"""A training configuration in its stack's own terms. Data, learning rate and the like are the user's to add."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from dataclasses import fields

from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.fit import as_flags
from opcost.estimate.training.setup import Setup

_PROJECTIONS = {"qv": ["q_proj", "v_proj"], "attention": ["q_proj", "k_proj", "v_proj", "o_proj"]}


def _global_batch(setup: Setup) -> int:
    return setup.tokens_per_step // setup.case.seq_len


def _peft(setup: Setup) -> Iterator[str]:
    case = setup.case
    if case.base_weights == "nf4":
        storage = ", bnb_4bit_quant_storage=torch.bfloat16" if setup.fully_sharded else ""
        yield (
            "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant=True,"
            f" bnb_4bit_compute_dtype=torch.bfloat16{storage})"
        )
    elif case.base_weights == "int8":
        yield "BitsAndBytesConfig(load_in_8bit=True)"
    elif case.base_weights == "int4" and setup.architecture.quantization.weights != "int4":
        yield "# Load a 4-bit GPTQ checkpoint with groups of 128."
    if setup.upcasts:
        yield "prepare_model_for_kbit_training(model)"
    yield f"LoraConfig(r={case.lora_rank}, target_modules={_PROJECTIONS.get(str(case.lora_targets), 'all-linear')!r})"


def _transformers(setup: Setup) -> Iterator[str]:
    case = setup.case
    yield f"# transformers 5, with a world size of {case.gpus} and sequences packed to {case.seq_len} tokens"
    dtype = "float32" if setup.fp32_weights and not setup.frozen else "bfloat16"
    split = ", tp_plan='auto'" if case.tp > 1 else ""
    yield f"AutoModelForCausalLM.from_pretrained({setup.architecture.repository!r}, dtype=torch.{dtype}{split})"
    if setup.frozen:
        yield from _peft(setup)
    arguments: dict[str, object] = {
        "per_device_train_batch_size": case.micro_batch,
        "gradient_accumulation_steps": case.grad_accum,
        "bf16": True,
        "optim": "adamw_bnb_8bit" if case.optimizer == "adamw8bit" else "adamw_torch_fused",
        "gradient_checkpointing": case.recompute != "none",
    }
    if case.compile:
        arguments["torch_compile"] = True
    if case.fused_kernels or case.loss != "plain":
        kernels = dict.fromkeys(("rope", "rms_norm", "swiglu"), False) if not case.fused_kernels else {}
        kernels |= {"fused_linear_cross_entropy": case.loss == "chunked", "cross_entropy": case.loss == "fused"}
        arguments |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    if case.sharding == "full":
        arguments["fsdp"] = True
    elif case.sharding != "none":
        arguments["deepspeed"] = {
            "zero_optimization": {"stage": int(case.sharding.removeprefix("zero"))},
            "bf16": {"enabled": True},
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
        }
    words = [f"{name}={value!r}" for name, value in arguments.items()]
    if case.tp > 1 or case.cp > 1:
        replicas = "dp_shard_size" if case.sharding == "full" else "dp_replicate_size"
        sizes = f"tp_size={case.tp}, cp_size={case.cp}, {replicas}={setup.layout.dp}"
        words.append(f"parallelism_config=ParallelismConfig({sizes})")
    yield f"TrainingArguments({', '.join(words)})"
    if case.precision == "fp8":
        yield "# Launch with: accelerate launch --mixed_precision fp8"


def _torchtune(setup: Setup) -> Iterator[str]:
    case = setup.case
    method = "lora" if setup.frozen else "full"
    recipe = f"{method}_finetune_single_device"
    if case.gpus > 1:
        per_node = min(case.gpus, int(setup.gpu.gpus_per_node))
        recipe = f"--nnodes {-(-case.gpus // per_node)} --nproc_per_node {per_node} {method}_finetune_distributed"
    chunked = "torchtune.modules.loss.CEWithChunkedOutputLoss"
    overrides: dict[str, object] = {
        "batch_size": case.micro_batch,
        "gradient_accumulation_steps": case.grad_accum,
        "tokenizer.max_seq_len": case.seq_len,
        "dataset.packed": True,
        "dtype": "bf16",
        "compile": case.compile,
        "enable_activation_checkpointing": case.recompute != "none",
        "loss._component_": chunked if case.loss == "chunked" else "torch.nn.CrossEntropyLoss",
    }
    if case.optimizer == "adamw8bit":
        overrides["optimizer"] = "bitsandbytes.optim.AdamW8bit"
    if case.tp > 1:
        overrides["tensor_parallel_dim"] = case.tp
        overrides["tensor_parallel_plan._component_"] = "torchtune.models.llama3.base_llama_tp_plan"
    if setup.frozen:
        modules = ",".join(_PROJECTIONS.get(str(case.lora_targets), _PROJECTIONS["attention"]))
        overrides |= {
            "model.lora_rank": case.lora_rank,
            "model.lora_attn_modules": f"[{modules.replace('o_proj', 'output_proj')}]",
            "model.apply_lora_to_mlp": case.lora_targets == "all",
            "model.quantize_base": case.base_weights == "nf4",
        }
    yield "# torchtune 0.6"
    words = " ".join(shlex.quote(f"{name}={value}") for name, value in overrides.items())
    yield f"tune run {recipe} --config YOUR_CONFIG {words}"


def _torchtitan(setup: Setup) -> Iterator[str]:
    case = setup.case
    sharded = case.sharding != "none"
    policies = {"none": "None", "full": "FullActivationRematConfig()"}
    settings: dict[str, object] = {
        "training.max_context_length": case.seq_len,
        "training.num_tokens_per_microbatch_per_dp_rank": case.micro_batch * case.seq_len,
        "training.num_tokens_per_train_step": setup.tokens_per_step,
        "training.dtype": repr("bfloat16" if case.precision == "pure" else "float32"),
        "training.mixed_precision_reduce": repr("bfloat16" if case.grad_dtype == "bf16" else "float32"),
        "parallelism.data_parallel_shard_degree": setup.layout.dp if sharded else 1,
        "parallelism.data_parallel_replicate_degree": 1 if sharded else setup.layout.dp,
        "activation_remat": policies.get(case.recompute, "DefaultActivationRematConfig()"),
    }
    for name, degree in (("tensor", case.tp), ("context", case.cp), ("expert", case.ep), ("pipeline", case.pp)):
        if degree > 1:
            settings[f"parallelism.{name}_parallel_degree"] = degree
    if case.pp > 1:
        settings["parallelism.num_pp_microbatches"] = case.grad_accum
    if case.virtual_stages > 1:
        settings["parallelism.pipeline_parallel_schedule"] = repr("Interleaved1F1B")
        settings["parallelism.pipeline_parallel_layers_per_stage"] = _chunk_layers(setup)
    yield "# torchtitan 0.4, in your recipe's Trainer.Config"
    yield from (f"config.{name} = {value}" for name, value in settings.items())
    wanted = {
        "a ChunkedLossWrapper around the loss": case.loss == "chunked",
        "compilation": case.compile,
        "the float8 transform": case.precision == "fp8",
        f"the LoRA transform with rank {case.lora_rank}": setup.frozen,
    }
    if extras := [name for name, is_wanted in wanted.items() if is_wanted]:
        yield f"# Also enable {' and '.join(extras)}."


def _chunk_layers(setup: Setup) -> int:
    return -(-setup.architecture.layer_count // (setup.case.pp * setup.case.virtual_stages))


def _megatron_layout(setup: Setup) -> Iterator[str]:
    case = setup.case
    layers = setup.architecture.layer_count
    if case.tp > 1:
        yield f"--tensor-model-parallel-size {case.tp} --sequence-parallel --tp-comm-overlap"
    if case.cp > 1:
        yield f"--context-parallel-size {case.cp}"
    if case.ep > 1:
        yield f"--expert-model-parallel-size {case.ep} --expert-tensor-parallel-size 1"
        yield "--moe-token-dispatcher-type flex --moe-enable-deepep"
    if setup.architecture.experts:
        yield "--moe-grouped-gemm --moe-permute-fusion"
    if case.pp > 1:
        yield f"--pipeline-model-parallel-size {case.pp}"
    chunks = case.pp * case.virtual_stages
    if layers % chunks:
        # Chunks are separated by bars. E is the embedding, t a layer, and L the loss.
        each, extra = divmod(layers, chunks)
        sizes = [each] * chunks
        for chunk in [*range(1, chunks - 1), 0][:extra]:
            sizes[chunk] += 1
        yield f"--pipeline-model-parallel-layout 'E{'|'.join('t' * size for size in sizes)}L'"
    elif case.virtual_stages > 1:
        yield f"--num-layers-per-virtual-pipeline-stage {_chunk_layers(setup)}"


def _megatron_state(setup: Setup) -> Iterator[str]:
    case = setup.case
    yield "--overlap-grad-reduce"
    if case.sharding != "none":
        yield "--use-distributed-optimizer --overlap-param-gather"
    if case.sharding in ("zero2", "full"):
        strategy = "optim_grads_params" if case.sharding == "full" else "optim_grads"
        yield f"--use-megatron-fsdp --data-parallel-sharding-strategy {strategy} --ckpt-format fsdp_dtensor"
    if case.grad_dtype == "bf16":
        yield "--grad-reduce-in-bf16"
        if case.sharding != "none":
            yield "--use-precision-aware-optimizer --main-grads-dtype bf16"


def _megatron(setup: Setup) -> Iterator[str]:
    case = setup.case
    words = [
        f"--seq-length {case.seq_len} --micro-batch-size {case.micro_batch} --global-batch-size {_global_batch(setup)}",
        "--bf16 --transformer-impl transformer_engine",
        *_megatron_layout(setup),
        *_megatron_state(setup),
    ]
    if case.precision == "fp8":
        words.append("--fp8-format hybrid")
    if case.recompute == "full":
        words.append("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1")
    elif case.recompute != "none":
        words.append("--recompute-granularity selective")
    if case.loss != "plain":
        words.append("--cross-entropy-loss-fusion --cross-entropy-fusion-impl te")
    yield f"# Megatron-LM on Megatron Core 0.16, with a world size of {case.gpus}: add to pretrain_gpt.py's arguments"
    yield " ".join(words)
    if setup.frozen:
        yield f"# Adapters need Megatron Bridge: LoRA(dim={case.lora_rank}) on {case.lora_targets} projections."


_WRITERS: dict[str | None, Callable[[Setup], Iterator[str]]] = {
    "transformers": _transformers,
    "torchtune": _torchtune,
    "torchtitan": _torchtitan,
    "megatron": _megatron,
}


def stack_settings(setup: Setup) -> list[str]:
    """Nothing for `other`, or with no stack."""
    writer = _WRITERS.get(setup.case.stack)
    return list(writer(setup)) if writer else []


def estimate_command(case: TrainingCase) -> str:
    """The command that gives this configuration's breakdown."""
    values = {
        field.name: getattr(case, field.name) for field in fields(case) if getattr(case, field.name) != field.default
    }
    model = shlex.quote(str(values.pop("model")))
    values["gpu"] = shlex.quote(str(case.gpu))
    return f"opcost estimate training {model} {as_flags(values)}"
