"""A part of a fleet, which a simulation can take for the whole."""

from dataclasses import replace

from opcost.spec.cases import SimulationCase
from opcost.spec.workload import SLOWEST_RATE

# A part of a fleet gets its share of the prefill workers and clients rounded down, which must not lose more than this.
_LEAST_KEPT = 0.97


def replicas_of_part(fewest: int, replicas: int, *shared_counts: int) -> int:
    """The smallest part of a fleet, from `fewest` replicas up, that gets a fair share of each of these counts."""
    return next(
        part
        for part in range(min(fewest, replicas), replicas + 1)
        if all(part * count // replicas >= _LEAST_KEPT * part * count / replicas for count in shared_counts)
    )


def part_of(case: SimulationCase, fewest_replicas: int) -> SimulationCase:
    """Some of the replicas, with their share of the load and of the prefill workers."""
    replicas = replicas_of_part(fewest_replicas, case.replicas, case.prefill_workers, case.concurrency or 0)
    if replicas == case.replicas:
        return case
    return replace(
        case,
        replicas=replicas,
        prefill_workers=replicas * case.prefill_workers // case.replicas,
        concurrency=case.concurrency and replicas * case.concurrency // case.replicas,
        request_rate=case.request_rate and max(case.request_rate * replicas / case.replicas, SLOWEST_RATE),
    )
