"""A part of a fleet, which a simulation can take for the whole."""

from dataclasses import replace

from opcost.serving.workloads.drawing import session_pool
from opcost.spec.cases import SimulationCase
from opcost.spec.fleet import BLIND_ROUTERS
from opcost.spec.workload import SLOWEST_RATE, WorkloadSpec

# A part of a fleet gets its share of the prefill workers and clients rounded down, which must not lose more than this.
_LEAST_KEPT = 0.97
# Behind so many replicas, a request's chance to find its text is about as in any larger fleet.
_MANY_REPLICAS = 16


def fewest_like(case: WorkloadSpec, router: str) -> int:
    """One replica stands for many, unless the router scatters sessions, or gathers prompts that begin alike."""
    if router in BLIND_ROUTERS:
        return _MANY_REPLICAS if case.turns > 1 or (case.trace and session_pool(case)) else 1
    return _MANY_REPLICAS if case.prefix_len or case.trace else 1


def prefix_count_of_part(case: WorkloadSpec, router: str, share: float) -> int:
    """A cache-aware router gives each replica its own share of the prefixes."""
    return case.prefix_count if router in BLIND_ROUTERS else max(round(case.prefix_count * share), 1)


def replicas_of_part(fewest: int, replicas: int, *shared_counts: int) -> int:
    """The smallest part of a fleet, from `fewest` replicas up, that gets a fair share of each of these counts."""
    return next(
        part
        for part in range(min(fewest, replicas), replicas + 1)
        if all(part * count // replicas >= _LEAST_KEPT * part * count / replicas for count in shared_counts)
    )


def part_of(case: SimulationCase, fewest_replicas: int) -> SimulationCase:
    """Some of the replicas, with their share of the load and of the prefill workers."""
    fewest_replicas = max(fewest_replicas, fewest_like(case, case.router))
    replicas = replicas_of_part(fewest_replicas, case.replicas, case.prefill_workers, case.concurrency or 0)
    if replicas == case.replicas:
        return case
    return replace(
        case,
        replicas=replicas,
        prefill_workers=replicas * case.prefill_workers // case.replicas,
        prefix_count=prefix_count_of_part(case, case.router, replicas / case.replicas),
        warmup_requests=replicas * case.warmup_requests // case.replicas,
        concurrency=case.concurrency and replicas * case.concurrency // case.replicas,
        request_rate=case.request_rate and max(case.request_rate * replicas / case.replicas, SLOWEST_RATE),
    )
