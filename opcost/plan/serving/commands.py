"""From the winner to what starts it: each role's workers with their places and memory, and the router."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from opcost.engines.deployment import Deployment
from opcost.engines.launchers import LAUNCHERS
from opcost.engines.launching import DRAFTER_PLACEHOLDER, FRONT_PORT, Address, Routing, nodes_of
from opcost.engines.memory import GB, cache_layout
from opcost.plan.result import WorkerGroup
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.rows import PlanRow, Pool, describe_ways
from opcost.plan.serving.space import TEMPLATE_TOKENS
from opcost.spec.fleet import BLIND_ROUTERS

_FIRST_PORT = 8100
# With DP attention, SGLang also takes the seven ports from 233 above its own.
_PORT_STEP = 20
_FIRST_SIDE_PORT = 5600
# An engine does not start with a context that its cache cannot hold, and our figure for the cache may be high.
_CONTEXT_SHARE_OF_CACHE = 0.75
_CONTEXT_STEP = 1024
_MOST_ROUTED_WORKERS = 64
_ROUTERS = {
    "least-loaded": "a router in front that sends each request to the least loaded worker",
    "round-robin": "a router in front that takes the workers in turn",
    "random": "a router in front that picks a worker at random",
    "prefix-tree": "the engine's router in front with --policy cache_aware",
    "llm-d": "llm-d's router in front, with its optimized baseline's plugins",
    "dynamo": "the workers behind Dynamo's frontend with --router-mode kv",
}


@dataclass(frozen=True)
class _Place:
    address: Address
    devices: range


@dataclass(frozen=True, kw_only=True)
class Start:
    release: str
    workers: tuple[WorkerGroup, ...]
    router: str | None
    config_files: dict[str, str]
    notes: list[str]

    @property
    def plan_fields(self) -> dict[str, Any]:
        return {
            "release": self.release,
            "workers": self.workers,
            "commands": tuple(worker.command for worker in self.workers),
            "router": self.router,
            "config_files": self.config_files,
        }


def _places(pools: Sequence[Pool], *, is_alone: bool) -> list[list[_Place]]:
    """Fill one node after another. A worker that spans nodes has them to itself, and so has each kind of GPU."""
    is_mixed = pools[0].gpu != pools[-1].gpu
    is_one_node = not is_mixed and sum(pool.total_gpus for pool in pools) <= pools[0].gpu.gpus_per_node
    next_gpu = 0
    on_node: Counter[int] = Counter()
    places: list[list[_Place]] = []
    for pool in pools:
        gpus = pool.layout.gpus
        node_gpus = int(pool.gpu.gpus_per_node)
        if is_mixed:
            next_gpu = node_gpus * math.ceil(next_gpu / pools[0].gpu.gpus_per_node)
        places.append([])
        for _ in range(pool.count):
            if next_gpu % node_gpus + gpus > node_gpus:
                next_gpu += -next_gpu % node_gpus
            node, device = divmod(next_gpu, node_gpus)
            address = Address(
                host="localhost" if is_one_node else f"node{node + 1}",
                port=FRONT_PORT if is_alone else _FIRST_PORT + _PORT_STEP * on_node[node],
                side_port=_FIRST_SIDE_PORT + device,
            )
            places[-1].append(_Place(address, range(device, min(device + gpus, node_gpus))))
            on_node[node] += 1
            next_gpu += gpus
    return places


def context_len(deployment: Deployment, demand: Demand) -> int:
    """The model's whole context where the cache safely holds it. Else what it does hold, and at least the requests."""
    cache = cache_layout(deployment)
    limit = deployment.placement.architecture.max_positions
    if deployment.rules.budget_bounds_context:
        limit = min(limit, deployment.rules.token_budget)
    needed = round(demand.input_len + demand.output_len) + demand.image_tokens + TEMPLATE_TOKENS
    longest = demand.longest_prompt + demand.longest_output + demand.image_tokens + TEMPLATE_TOKENS
    for length in (limit, *range(limit // _CONTEXT_STEP * _CONTEXT_STEP, needed, -_CONTEXT_STEP)):
        share = _CONTEXT_SHARE_OF_CACHE if length - _CONTEXT_STEP >= longest else 1
        if cache.use.sequence_bytes(length) <= share * cache.pool_bytes:
            return length
    return min(needed, limit)


def _memory_gb(deployment: Deployment) -> dict[str, float]:
    held = cache_layout(deployment).footprint
    return {
        "weights": held.weights / GB,
        "cache_pool": 0.0 if deployment.placement.architecture.is_encoder else float(held.cache_pool[0]) / GB,
        "activations": float(held.activations[0]) / GB,
        "reserve": float(held.reserve[0]) / GB,
    }


def _notes(pools: Sequence[Pool], length: int, missing_router: str | None) -> list[str]:
    deployment = pools[0].deployment
    placement = deployment.placement
    architecture = placement.architecture
    launcher = LAUNCHERS[placement.runtime.engine]
    notes = [note for pool in pools for note in launcher.notes(pool.deployment)]
    if launcher.needs_other_checkpoint(placement):
        notes.append(
            f"{architecture.repository} has {architecture.quantization.weights} weights, and the plan is for"
            f" {placement.formats.weights}: put such a checkpoint's id in the command."
        )
    if length < architecture.max_positions:
        room = "the KV cache and one step" if deployment.rules.budget_bounds_context else "the KV cache"
        notes.append(f"the context is cut from {architecture.max_positions:,} to {length:,} tokens, to fit {room}.")
    if deployment.given.draft_method == "eagle":
        notes.append(f"replace {DRAFTER_PLACEHOLDER} with the drafter whose accepted length you gave.")
    if any(pool.count > 1 and nodes_of(pool.deployment.placement) == 1 for pool in pools):
        notes.append(f"give each worker on a node its own GPUs with {placement.gpu.platform.device_variable}.")
    if offload_gb := deployment.given.offload_gb:
        notes.append(f"each worker that offloads its KV cache needs {offload_gb:,.0f} GB of host memory for that.")
    if missing_router:
        policy = deployment.engine.cache_aware_router if missing_router == "cache-aware" else missing_router
        notes.append(f"put {_ROUTERS[policy]}, as the plan assumes.")
    return notes


def start_of(winner: PlanRow, demand: Demand) -> Start:
    """Prefill and decode workers share one context, since either may turn a request away."""
    pools, policy = winner.pools, winner.router
    placement = pools[0].deployment.placement
    launcher = LAUNCHERS[placement.runtime.engine]
    length = min(context_len(pool.deployment, demand) for pool in pools)
    ranks = 1 if policy in BLIND_ROUTERS else placement.layout.attention_dp
    count = sum(pool.count for pool in pools)
    needs_router = count > 1 or ranks > 1
    places = _places(pools, is_alone=not needs_router)
    workers = []
    files: dict[str, str] = {}
    for pool, its_places in zip(pools, places, strict=True):
        deployment = pool.deployment
        launch = launcher.worker(deployment, length, its_places[0].address)
        command = launch.command
        if len(pools) > 1 and nodes_of(deployment.placement) == 1:
            command = f"{placement.gpu.platform.device_variable}={','.join(map(str, its_places[0].devices))} {command}"
        files |= launch.files
        worker = WorkerGroup(
            role=deployment.role,
            count=pool.count,
            gpus=deployment.placement.layout.gpus,
            layout=describe_ways(asdict(deployment.placement.layout)),
            addresses=tuple(f"{place.address.host}:{place.address.port}" for place in its_places),
            context_len=length,
            memory_gb=_memory_gb(deployment),
            kv_cache_tokens=cache_layout(deployment).tokens,
            command=command,
        )
        workers.append(worker)
    addresses = [[place.address for place in its_places] for its_places in places]
    router = None
    if needs_router and count <= _MOST_ROUTED_WORKERS:
        prefillers = addresses[0] if len(pools) > 1 else ()
        router = launcher.router(
            Routing(
                policy=policy,
                replicas=addresses[-1],
                prefillers=prefillers,
                ranks=ranks,
                threshold=winner.cache_threshold,
            )
        )
    return Start(
        release=pools[0].deployment.release,
        workers=tuple(workers),
        router=router.command if router else None,
        config_files=files | dict(router.files if router else {}),
        notes=_notes(pools, length, policy if needs_router and not router else None),
    )
