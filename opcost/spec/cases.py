"""The questions that can be asked, each made of specs. A dataclass lists the fields of its last base first."""

from opcost.spec.deployment import DeploymentSpec, OffloadSpec, PlacementSpec, SpeculationSpec
from opcost.spec.fields import spec
from opcost.spec.fleet import FleetSpec, ReplicaSpec
from opcost.spec.limits import LimitsSpec
from opcost.spec.model import ModelSpec, PriceSpec
from opcost.spec.recipe import RecipeSpec
from opcost.spec.workload import BatchSpec, ClientSpec, StepShapeSpec, WorkloadSpec


@spec
class StepCase(BatchSpec, PlacementSpec):
    """A static batch."""


@spec
class ServingCase(PriceSpec, ClientSpec, ReplicaSpec, SpeculationSpec, DeploymentSpec):
    """Steady load, in closed form."""

    @property
    def clients(self) -> int:
        return self.concurrency or 1


@spec
class SimulationCase(PriceSpec, LimitsSpec, WorkloadSpec, OffloadSpec, FleetSpec, SpeculationSpec, DeploymentSpec):
    """Any traffic, request by request."""


@spec
class EngineStepCase(StepShapeSpec, DeploymentSpec):
    """One step of a running engine."""


@spec
class TrainingCase(PriceSpec, RecipeSpec, ModelSpec):
    """One optimizer step."""


ALL_FLAGS = {name: each for case in (StepCase, SimulationCase, TrainingCase) for name, each in case.FLAGS.items()}
FLAG_BY_OPTION = {option: name for name, each in ALL_FLAGS.items() for option in each.other_names}


def names_of(name: str) -> tuple[str, ...]:
    return name, *ALL_FLAGS[name].other_names
