"""How many servers there are, and which of them prefill."""

from pathlib import Path

from opcost.errors import InputError
from opcost.spec.fields import Spec, flag, spec
from opcost.spec.model import MAX_WAYS
from opcost.values import NAME_OR_FILE, amount, count, one_of

MAX_WORKERS = 4096
BLIND_ROUTERS = ("least-loaded", "round-robin", "random")
ROUTERS = (*BLIND_ROUTERS, "cache-aware", "llm-d", "dynamo")
_REPLICAS_OWN = "the one given for replicas with as many DP attention ranks, else the engine's"


@spec
class ReplicaSpec(Spec):
    TOPIC = "Fleet"

    replicas: int = flag(count(MAX_WORKERS), "Copies of the deployment behind a router.", default=1)


@spec
class FleetSpec(ReplicaSpec):
    router: str = flag(
        one_of(ROUTERS, lambda name: name.strip().lower().replace("_", "-")),
        "How requests are shared out. cache-aware is the policy of the engine's own router.",
        default="least-loaded",
    )
    cache_threshold: float | None = flag(
        amount(1),
        "The share of a prompt that a replica must have been sent, for the router to prefer it.",
        default=None,
        unset="0.3 for cache-aware, 0.8 for llm-d",
    )
    prefill_workers: int = flag(
        count(MAX_WORKERS, least=0), "Workers that only prefill. The replicas then only decode.", default=0
    )
    prefill_tp: int | None = flag(
        count(MAX_WAYS), "Tensor-parallel size of a prefill worker.", default=None, unset="the replicas' layout"
    )
    prefill_attention_dp: int | None = flag(
        count(MAX_WAYS), "DP attention ranks of a prefill worker.", default=None, unset="the replicas' layout"
    )
    prefill_ep: int | None = flag(
        count(MAX_WAYS),
        "Expert-parallel size of a prefill worker.",
        default=None,
        unset="all its GPUs, if the replicas spread their experts",
    )
    prefill_gpu: str | Path | None = flag(
        NAME_OR_FILE, "The prefill workers' GPU.", default=None, unset="the replicas'"
    )
    prefill_gpu_price: float | None = flag(amount(), "The price of one such GPU for an hour.", default=None)
    prefill_token_budget: int | None = flag(
        count(), "Most tokens in one step of a prefill worker.", default=None, unset=_REPLICAS_OWN
    )
    prefill_max_seqs: int | None = flag(
        count(), "Most sequences on a prefill worker.", default=None, unset=_REPLICAS_OWN
    )

    def _check(self) -> None:
        super()._check()
        if self.cache_threshold and self.router not in ("cache-aware", "llm-d"):
            raise InputError("cache_threshold is a setting of the routers cache-aware and llm-d; give router too.")
        for name in () if self.prefill_workers else PREFILL_FLAGS:
            if getattr(self, name):
                raise InputError(f"{name} is for disaggregated serving; give prefill_workers too.")
        if self.prefill_gpu_price and not self.prefill_gpu:
            raise InputError("prefill_gpu_price is the price of prefill_gpu; give that too.")


PREFILL_FLAGS = tuple(name for name in FleetSpec.FLAGS if name.startswith("prefill_"))
PREFILL_LAYOUT_FLAGS = ("prefill_tp", "prefill_attention_dp", "prefill_ep")
