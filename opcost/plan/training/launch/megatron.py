"""A command for Megatron-LM's `pretrain_gpt.py`."""

from __future__ import annotations

from collections.abc import Iterator

from opcost.architectures.layers import Architecture
from opcost.plan.training.launch import common
from opcost.plan.training.launch.megatron_model import is_describable, model_arguments
from opcost.spec.cases import TrainingCase
from opcost.training.setup import Setup

_BLACKWELL = 100


def refusal(setup: Setup) -> str | None:
    if setup.case.compile:
        return "Megatron has no setting for --compile: it fuses its kernels itself."
    if setup.case.grad_dtype == "bf16" and not common.has_bf16(setup):
        return f"grad_dtype is bf16, but {setup.gpu.name} has no bf16 unit."
    return common.uneven_sequence(setup, sequence_parallel=True)


def gap(architecture: Architecture, case: TrainingCase) -> str | None:
    if case.lora_rank:
        return "Megatron trains adapters only through Megatron Bridge, for which no settings are printed."
    if not is_describable(architecture):
        return f"opcost cannot describe {architecture.name}'s layers to Megatron; set MODEL_ARGS to their arguments."
    return None


def _layout(setup: Setup) -> Iterator[str]:
    case = setup.case
    if case.tp > 1:
        yield f"--tensor-model-parallel-size {case.tp} --sequence-parallel --tp-comm-overlap"
    if case.cp > 1:
        yield f"--context-parallel-size {case.cp}"
    if setup.architecture.experts:
        yield "--moe-grouped-gemm --moe-permute-fusion"
        yield f"--moe-token-dispatcher-type {'flex --moe-router-dtype fp32' if case.ep > 1 else 'alltoall'}"
    if case.ep > 1:
        yield f"--expert-model-parallel-size {case.ep} --expert-tensor-parallel-size 1"
    if case.pp > 1:
        yield f"--pipeline-model-parallel-size {case.pp}"
    chunks = common.chunk_layers(setup)
    if len(set(chunks)) > 1:
        # Chunks are separated by bars. E is the embedding, t a layer, and L the loss.
        yield f"--pipeline-model-parallel-layout 'E{'|'.join('t' * count for count in chunks)}L'"
    elif case.virtual_stages > 1:
        yield f"--num-layers-per-virtual-pipeline-stage {chunks[0]}"


def _state(setup: Setup) -> Iterator[str]:
    case = setup.case
    yield "--overlap-grad-reduce"
    if case.sharding != "none":
        yield "--use-distributed-optimizer --overlap-param-gather"
    if setup.fully_sharded:
        yield "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor"
    if case.grad_dtype == "bf16":
        yield "--grad-reduce-in-bf16"
        if case.sharding != "none":
            yield "--use-precision-aware-optimizer --main-grads-dtype bf16"


def _step(setup: Setup) -> Iterator[str]:
    case = setup.case
    yield f"--seq-length {case.seq_len} --micro-batch-size {case.micro_batch}"
    yield f"--global-batch-size {setup.sequences_per_step}"
    yield "--bf16" if common.has_bf16(setup) else "--fp16 --accumulate-allreduce-grads-in-fp32"
    yield "--transformer-impl transformer_engine --attention-dropout 0 --hidden-dropout 0"
    if case.precision == "fp8":
        yield "--fp8-format hybrid"
    if case.recompute == "full":
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    elif case.recompute == "selective":
        yield "--recompute-granularity selective"
    if case.loss == "fused":
        # Transformer Engine's kernel is refused before its release 2.19.
        yield "--cross-entropy-loss-fusion --cross-entropy-fusion-impl native"


def _connections(setup: Setup) -> str:
    """Before Blackwell, tensor and context parallelism need kernels to start in order. Full sharding forbids that."""
    if setup.fully_sharded:
        return "env -u CUDA_DEVICE_MAX_CONNECTIONS "
    # AMD's GPUs report themselves to it as generation 9.
    is_ordered = setup.case.tp * setup.case.cp > 1 and setup.gpu.sm_version < _BLACKWELL
    return "CUDA_DEVICE_MAX_CONNECTIONS=1 " if is_ordered else ""


def commands(setup: Setup) -> list[str]:
    if setup.frozen:
        return []
    architecture = setup.architecture
    lines = [
        [f"{_connections(setup)}torchrun {common.torchrun_flags(setup)} pretrain_gpt.py"],
        model_arguments(architecture, setup.case.seq_len) if is_describable(architecture) else ["$MODEL_ARGS"],
        _step(setup),
        [*_layout(setup), *_state(setup)],
        [
            f"--mock-data --tokenizer-type NullTokenizer --vocab-size {architecture.vocabulary}",
            f"--train-iters {common.STEPS} --lr {common.learning_rate(setup)} --eval-iters 0",
        ],
    ]
    return [
        common.heading("Megatron-LM 0.21, in its checkout", setup, "from random weights on mock data"),
        " \\\n  ".join(map(" ".join, lines)),
    ]
