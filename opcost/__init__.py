"""opcost: a learned cost model for LLM serving and training. The names here are its whole Python interface."""

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.results import Part, Range, ServingEstimate, StepEstimate
from opcost.estimate.training.result import TrainingEstimate
from opcost.plan.result import Plan
from opcost.predictor import Predictor, load

__version__ = "0.1.0"
__all__ = [
    "DoesNotFitError",
    "InputError",
    "Part",
    "Plan",
    "Predictor",
    "Range",
    "ServingEstimate",
    "StepEstimate",
    "TrainingEstimate",
    "load",
]
