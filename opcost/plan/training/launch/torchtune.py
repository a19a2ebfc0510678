"""A config file for torchtune's recipes. It is whole, since the stock ones turn on what some layouts refuse."""

from __future__ import annotations

from typing import Any, NamedTuple

import yaml

from opcost.architectures.layers import Architecture
from opcost.plan.training.launch import common
from opcost.spec.cases import TrainingCase
from opcost.training.setup import Setup


class _Family(NamedTuple):
    checkpoint_type: str
    tokenizer: str
    # By the tokenizer's arguments.
    files: dict[str, str]


_SENTENCEPIECE = {"path": "tokenizer.model"}
_TIKTOKEN = {"path": "original/tokenizer.model"}
_FAMILIES = {
    "llama2": _Family("LLAMA2", "llama2.llama2_tokenizer", _SENTENCEPIECE),
    "llama3": _Family("LLAMA3", "llama3.llama3_tokenizer", _TIKTOKEN),
    "llama3_1": _Family("LLAMA3", "llama3.llama3_tokenizer", _TIKTOKEN),
    "llama3_2": _Family("LLAMA3_2", "llama3.llama3_tokenizer", _TIKTOKEN),
    "mistral": _Family("MISTRAL", "mistral.mistral_tokenizer", _SENTENCEPIECE),
    "gemma2": _Family("GEMMA2", "gemma.gemma_tokenizer", _SENTENCEPIECE),
    "phi3": _Family("PHI3_MINI", "phi3.phi3_mini_tokenizer", _SENTENCEPIECE),
    "phi4": _Family("PHI4", "phi4.phi4_tokenizer", {"vocab_path": "vocab.json", "merges_path": "merges.txt"}),
    "qwen2_5": _Family("QWEN2", "qwen2_5.qwen2_5_tokenizer", {"path": "vocab.json", "merges_file": "merges.txt"}),
}
# Each model's package under `torchtune.models`, and its builder's ending.
_MODELS: dict[common.Shape, tuple[str, str]] = {
    ("llama", 4096, 32, 32000): ("llama2", "7b"),
    ("llama", 5120, 40, 32000): ("llama2", "13b"),
    ("llama", 8192, 80, 32000): ("llama2", "70b"),
    ("llama", 4096, 32, 128256): ("llama3_1", "8b"),
    ("llama", 8192, 80, 128256): ("llama3_1", "70b"),
    ("llama", 16384, 126, 128256): ("llama3_1", "405b"),
    ("llama", 2048, 16, 128256): ("llama3_2", "1b"),
    ("llama", 3072, 28, 128256): ("llama3_2", "3b"),
    ("mistral", 4096, 32, 32000): ("mistral", "7b"),
    ("gemma2", 2304, 26, 256000): ("gemma2", "2b"),
    ("gemma2", 3584, 42, 256000): ("gemma2", "9b"),
    ("gemma2", 4608, 46, 256000): ("gemma2", "27b"),
    ("phi3", 3072, 32, 32064): ("phi3", "mini"),
    ("phi3", 5120, 40, 100352): ("phi4", "14b"),
    ("qwen2", 896, 24, 151936): ("qwen2_5", "0_5b"),
    ("qwen2", 1536, 28, 151936): ("qwen2_5", "1_5b_base"),
    ("qwen2", 2048, 36, 151936): ("qwen2_5", "3b"),
    ("qwen2", 3584, 28, 152064): ("qwen2_5", "7b_base"),
    ("qwen2", 5120, 48, 152064): ("qwen2_5", "14b_base"),
    ("qwen2", 5120, 64, 152064): ("qwen2_5", "32b_base"),
    ("qwen2", 8192, 80, 152064): ("qwen2_5", "72b_base"),
}
# Llama 3 has the shapes of 3.1, with a shorter context and unscaled rotary positions.
_LLAMA_3_POSITIONS = 8192
_FOLDER = "checkpoint"


def refusal(setup: Setup) -> str | None:
    case = setup.case
    architecture = setup.architecture
    if common.shape_of(architecture) not in _MODELS:
        return f"torchtune 0.6 has no {architecture.name}. Use --stack transformers."
    if not common.has_bf16(setup):
        return f"torchtune trains in bf16, for which {setup.gpu.name} has no unit. Use --stack transformers."
    if case.tp > 1 and (setup.frozen or architecture.family != "llama"):
        return f"tp is {case.tp}, but torchtune splits only Llama models, and without adapters."
    if case.grad_dtype != "bf16":
        return f"grad_dtype is {case.grad_dtype}, but torchtune keeps gradients in the dtype of their weights."
    return common.uneven_kv_heads(setup)


def gap(architecture: Architecture, case: TrainingCase) -> str | None:
    if architecture.quantization.weights != "bf16":
        return f"torchtune loads only the bf16 checkpoint that {architecture.name} was made from; put it in {_FOLDER}/."
    return None


def _model(setup: Setup, package: str, size: str) -> dict[str, Any]:
    case = setup.case
    if not setup.frozen:
        return {"_component_": f"torchtune.models.{package}.{package}_{size}"}
    return {
        "_component_": f"torchtune.models.{package}.lora_{package}_{size}",
        "lora_rank": case.lora_rank,
        "lora_alpha": 2 * case.lora_rank,
        "lora_attn_modules": ["q_proj", "v_proj", *([] if case.lora_targets == "qv" else ["k_proj", "output_proj"])],
        "apply_lora_to_mlp": case.lora_targets == "all",
        "quantize_base": case.base_weights == "nf4",
    }


def _optimizer(setup: Setup) -> dict[str, Any]:
    case = setup.case
    rate = {"lr": common.learning_rate(setup)}
    if case.optimizer == "adamw":
        return {"_component_": "torch.optim.AdamW", "fused": case.tp == 1} | rate
    # bitsandbytes cannot update a sharded tensor, and torchao can.
    return {"_component_": f"{'bitsandbytes' if case.gpus == 1 else 'torchao'}.optim.AdamW8bit"} | rate


def _config(setup: Setup) -> dict[str, Any]:
    case = setup.case
    package, size = _MODELS[common.shape_of(setup.architecture)]
    if package == "llama3_1" and setup.architecture.max_positions == _LLAMA_3_POSITIONS and size != "405b":
        package = "llama3"
    family = _FAMILIES[package]
    chunked = "torchtune.modules.loss.CEWithChunkedOutputLoss"
    config = {
        "model": _model(setup, package, size),
        "tokenizer": {
            "_component_": f"torchtune.models.{family.tokenizer}",
            **{argument: f"{_FOLDER}/{name}" for argument, name in family.files.items()},
            "max_seq_len": case.seq_len,
        },
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": _FOLDER,
            "model_type": family.checkpoint_type,
            "output_dir": "trained",
        },
        "dataset": {"_component_": "torchtune.datasets.alpaca_cleaned_dataset", "packed": True},
        "batch_size": case.micro_batch,
        "gradient_accumulation_steps": case.grad_accum,
        "dtype": "bf16",
        "compile": case.compile,
        "enable_activation_checkpointing": case.recompute == "full",
        "loss": {"_component_": chunked if case.loss == "chunked" else "torch.nn.CrossEntropyLoss"},
        "optimizer": _optimizer(setup),
        "metric_logger": {"_component_": "torchtune.training.metric_logging.StdoutLogger"},
        "output_dir": "trained",
        "device": "cuda",
        "epochs": 1,
        "max_steps_per_epoch": common.STEPS,
        "resume_from_checkpoint": False,
        "seed": None,
        "shuffle": True,
    }
    # Each recipe insists on some keys of its own.
    if setup.frozen:
        schedule = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
        config["lr_scheduler"] = {"_component_": schedule, "num_warmup_steps": common.STEPS // 10}
    else:
        config["optimizer_in_bwd"] = False
    if case.tp > 1:
        config["tensor_parallel_dim"] = case.tp
        config["tensor_parallel_plan"] = {"_component_": "torchtune.models.llama3.base_llama_tp_plan"}
    return config


def commands(setup: Setup) -> list[str]:
    recipe = f"{'lora' if setup.frozen else 'full'}_finetune"
    recipe = (
        f"{common.torchrun_flags(setup)} {recipe}_distributed" if setup.case.gpus > 1 else f"{recipe}_single_device"
    )
    # Only the checkpoint knows into how many files it is cut.
    files = f'"checkpointer.checkpoint_files=[$(cd {_FOLDER} && ls -m model*.safetensors)]"'
    return [
        common.heading("torchtune 0.6", setup, "on the Alpaca data"),
        common.fetch(setup.architecture, _FOLDER, "--exclude '*.pth'"),
        common.write_file("recipe.yaml", yaml.safe_dump(_config(setup), sort_keys=False).splitlines()),
        f"tune run {recipe} --config recipe.yaml {files}",
    ]
