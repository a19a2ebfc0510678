"""opcost: a learned cost model for LLM serving and training. The names here are its whole Python interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcost.errors import DoesNotFitError as DoesNotFitError
    from opcost.errors import InputError as InputError
    from opcost.plan.result import BatchPlan as BatchPlan
    from opcost.plan.result import Plan as Plan
    from opcost.plan.result import ServingPlan as ServingPlan
    from opcost.predictor import Predictor as Predictor
    from opcost.predictor import load as load
    from opcost.results import Part as Part
    from opcost.results import Range as Range
    from opcost.results import ServingEstimate as ServingEstimate
    from opcost.results import StepEstimate as StepEstimate
    from opcost.serving.simulate.result import Simulation as Simulation
    from opcost.serving.simulate.step_timer import StepTimer as StepTimer
    from opcost.training.result import TrainingEstimate as TrainingEstimate

__version__ = "0.2.0"
# Each name is imported on first use, so that a command loads only what it needs.
_HOMES = {
    "BatchPlan": "opcost.plan.result",
    "DoesNotFitError": "opcost.errors",
    "InputError": "opcost.errors",
    "Part": "opcost.results",
    "Plan": "opcost.plan.result",
    "Predictor": "opcost.predictor",
    "Range": "opcost.results",
    "ServingEstimate": "opcost.results",
    "ServingPlan": "opcost.plan.result",
    "Simulation": "opcost.serving.simulate.result",
    "StepEstimate": "opcost.results",
    "StepTimer": "opcost.serving.simulate.step_timer",
    "TrainingEstimate": "opcost.training.result",
    "load": "opcost.predictor",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'opcost' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
