"""An export as an MLflow model. MLflow runs this file to load it, so nothing is pickled."""

from typing import Any, Literal

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

import opcost
from opcost.spec.cases import ServingCase, SimulationCase

_ONLY_SIMULATED = SimulationCase.FLAGS.keys() - ServingCase.FLAGS.keys()
# The first of these columns that the rows have decides their kind.
_KINDS: dict[str, Literal["step", "serving", "simulate", "training"]] = {
    **dict.fromkeys(_ONLY_SIMULATED, "simulate"),
    "concurrency": "serving",
    "output_len": "serving",
    "micro_batch": "training",
    "seq_len": "training",
}


class OpcostModel(PythonModel):  # type: ignore[misc]
    """Rows with a `model` and a `gpu` are cases of the kind that their columns suggest. Others are op rows."""

    def load_context(self, context: Any) -> None:
        self._predictor = opcost.load(context.artifacts["export"])

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # MLflow would validate hints
        rows = pd.DataFrame(model_input)
        if "model" in rows and "gpu" in rows and "op_name" not in rows:
            answers = self._predictor.runs(next((kind for name, kind in _KINDS.items() if name in rows), "step"), rows)
        else:
            answers = self._predictor.ops(rows)
        return answers.astype(object).where(answers.notna(), None)  # JSON has no NaN


set_model(OpcostModel())
