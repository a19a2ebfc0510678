"""opcost: a learned cost model for LLM serving and training. The names here are its whole Python interface."""

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.results import Part, Range, ServingEstimate, StepEstimate
from opcost.estimate.training.result import TrainingEstimate
from opcost.plan.result import Plan
from opcost.predictor import Predictor, load
from opcost.simulate.result import Simulation
from opcost.simulate.step_timer import StepTimer

__version__ = "0.1.0"
__all__ = [
    "DoesNotFitError",
    "InputError",
    "Part",
    "Plan",
    "Predictor",
    "Range",
    "ServingEstimate",
    "Simulation",
    "StepEstimate",
    "StepTimer",
    "TrainingEstimate",
    "load",
]
