"""What serving and training both ask about: a model, the GPUs that it is split over, and their price."""

from pathlib import Path
from typing import Any

from opcost.errors import InputError
from opcost.spec.fields import Spec, flag, listed, spec
from opcost.values import NAME_OR_FILE, amount, count

MAX_WAYS = 4096


@spec
class ModelSpec(Spec):
    TOPIC = "Model and GPUs"

    model: str | Path = flag(
        NAME_OR_FILE,
        "A built-in name, a config.json or its folder, or a Hugging Face id.",
        also="model_path model_name_or_path",
        kw_only=False,
    )
    gpu: str | Path = flag(NAME_OR_FILE, "A name from `opcost list gpus`, an alias such as h100, or a spec file.")
    tp: int = flag(
        count(MAX_WAYS),
        "Tensor-parallel size.",
        default=1,
        also="tensor_parallel_size tp_size tensor_parallel tensor_model_parallel_size tensor_parallel_degree",
    )
    pp: int = flag(
        count(MAX_WAYS),
        "Pipeline-parallel size.",
        default=1,
        also="pipeline_parallel_size pp_size pipeline_parallel pipeline_model_parallel_size pipeline_parallel_degree",
    )
    ep: int = flag(
        count(MAX_WAYS),
        "Expert-parallel size. It divides a stage's GPUs, and takes none of its own.",
        default=1,
        also="expert_parallel_size ep_size moe_expert_parallel_size expert_model_parallel_size expert_parallel_degree",
    )


@spec
class PriceSpec(Spec):
    TOPIC = ModelSpec.TOPIC

    gpu_price: float | None = flag(amount(), "The price of one GPU for an hour. It adds the costs.", default=None)


def priced_gpus(gpu: object, gpu_price: object) -> list[dict[str, Any]]:
    """Each kind of GPU with its price, from one value or a list of each."""
    gpus = listed(gpu)
    prices = listed(gpu_price) or [None] * len(gpus)
    if len(prices) != len(gpus):
        raise InputError(f"--gpu-price needs as many prices as --gpu has kinds, {len(gpus)}, but has {len(prices)}.")
    return [{"gpu": each, "gpu_price": price} for each, price in zip(gpus, prices, strict=True)]
