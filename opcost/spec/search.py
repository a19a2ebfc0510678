"""What a plan is asked beside its case. Any flag of the case that is given pins that choice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opcost.errors import unknown_name
from opcost.spec.fields import Spec, flag, spec
from opcost.spec.model import PriceSpec, priced_gpus
from opcost.values import NAME_OR_FILE, SWITCH, amount, count, large_count, one_of

MODES = ("aggregated", "disaggregated")
MAX_GPU_KINDS = 16
MAX_GPUS = 4096


@spec
class SearchSpec(Spec):
    TOPIC = "Search"

    top: int = flag(count(), "Configurations to list.", default=5)


@spec
class FleetSearch(SearchSpec):
    max_gpus: int = flag(count(MAX_GPUS), "Most GPUs to use.", default=8)
    pessimistic: bool = flag(SWITCH, "Judge limits by the worse end of each range.", default=False)


@spec
class ServingSearch(FleetSearch):
    search: str | None = flag(
        one_of(("simulate", "closed-form"), lambda label: label.lower().replace("_", "-")),
        "How configurations are judged.",
        default=None,
        unset="simulate, given a limit or traffic",
    )
    mode: str | None = flag(one_of(MODES), "Whether prefill has workers of its own.", default=None, unset="both")
    daily_load: str | Path | None = flag(
        NAME_OR_FILE, "A table of hour and request_rate. The plan is for its peak, and scales with it.", default=None
    )


@spec
class BatchSearch(FleetSearch):
    requests: int = flag(large_count(10**12), "The documents to get through, such as 1e8.")
    deadline_h: float | None = flag(amount(), "The hours that they may take.", default=None)


@spec
class TrainingSearch(SearchSpec):
    global_batch: int | None = flag(
        count(), "Sequences per optimizer step.", default=None, unset="one micro-batch per rank"
    )


def gpu_kinds(gpu: object, gpu_price: object) -> list[dict[str, Any]]:
    """The `gpu` and `gpu_price` of each kind that a plan compares."""
    kinds = priced_gpus(gpu, gpu_price)
    count(MAX_GPU_KINDS).parse("the number of GPU kinds", len(kinds))
    return [kind | vars(PriceSpec.of(kind)) for kind in kinds]


def pins_of(flags: Mapping[str, Any], case: type[Spec], search: type[Spec]) -> dict[str, Any]:
    """The flags of the case that were given."""
    known = {**case.FLAGS, **search.FLAGS}
    if unknown := sorted(flags.keys() - known.keys()):
        raise unknown_name("argument", unknown[0], known)
    return {name: value for name, value in flags.items() if value is not None and name in case.FLAGS}
