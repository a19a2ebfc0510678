"""The questions that can be asked, each made of specs. A dataclass lists the fields of its last base first."""

from opcost.errors import InputError
from opcost.spec.api_price import ApiSpec
from opcost.spec.deployment import DeploymentSpec, OffloadSpec, PlacementSpec, SpeculationSpec
from opcost.spec.fields import spec
from opcost.spec.fleet import FleetSpec, ReplicaSpec
from opcost.spec.limits import LimitsSpec, require_price
from opcost.spec.model import ModelSpec, PriceSpec
from opcost.spec.recipe import RecipeSpec, RolloutSpec
from opcost.spec.workload import BatchSpec, ClientSpec, StepShapeSpec, WorkloadSpec


@spec
class StepCase(BatchSpec, PlacementSpec):
    """A static batch."""


def _pool_without_output(case: "ServingCase | SimulationCase") -> None:
    if not case.output_len:
        if case.pooling is False:
            raise InputError("output_len is 0, which is for a model that embeds or reranks. Leave out --no-pooling.")
        vars(case)["pooling"] = True


@spec
class ServingCase(PriceSpec, ClientSpec, ReplicaSpec, SpeculationSpec, DeploymentSpec):
    """Steady load, in closed form."""

    def _check(self) -> None:
        super()._check()
        _pool_without_output(self)

    @property
    def clients(self) -> int:
        return self.concurrency or 1


@spec
class SimulationCase(
    ApiSpec, PriceSpec, LimitsSpec, WorkloadSpec, OffloadSpec, FleetSpec, SpeculationSpec, DeploymentSpec
):
    """Any traffic, request by request."""

    def _check(self) -> None:
        super()._check()
        _pool_without_output(self)
        require_price(self.limits, self.gpu_price)


@spec
class EngineStepCase(StepShapeSpec, DeploymentSpec):
    """One step of a running engine."""


@spec
class TrainingCase(PriceSpec, RolloutSpec, RecipeSpec, ModelSpec):
    """One optimizer step."""

    def _check(self) -> None:
        super()._check()
        for name, each in RolloutSpec.FLAGS.items():
            if self.method != "grpo" and getattr(self, name) != each.default:
                raise InputError(f"{name} is for generation. Give --method grpo.")

    @property
    def total_gpus(self) -> int:
        return self.gpus + self.rollout_gpus


ALL_FLAGS = {name: each for case in (StepCase, SimulationCase, TrainingCase) for name, each in case.FLAGS.items()}
FLAG_BY_OPTION = {option: name for name, each in ALL_FLAGS.items() for option in each.other_names}


def names_of(name: str) -> tuple[str, ...]:
    return name, *ALL_FLAGS[name].other_names
