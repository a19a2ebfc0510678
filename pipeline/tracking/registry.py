"""Register an export as a version of the MLflow model, and say what it is."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

import opcost

_DESCRIPTION = (
    "Predicts GPU kernel latency and LLM serving and training performance, with 90% ranges. Send op rows (such as"
    " `op_name`, `device`, `gemm_dtype`, `m`, `n`, `k`), or cases with `model`, `gpu` and any flag of `opcost estimate`"
    " or `opcost simulate` as columns."
)
_ANSWERS = ("predicted_ms", "low_ms", "high_ms", "prefill_ms", "decode_ms", "ttft_ms", "tpot_ms", "tokens_per_s")


def _signature() -> ModelSignature:
    """Outputs only: MLflow would drop, unseen by the caller, every column that an input schema does not name."""
    numbers = [ColSpec("double", name, required=False) for name in _ANSWERS]
    return ModelSignature(outputs=Schema([ColSpec("string", "basis"), *numbers]))


def register(export: Path, name: str, description: str, tags: Mapping[str, str]) -> ModelVersion:
    """Call it inside a run. `description` and `tags` are this version's."""
    logged = mlflow.pyfunc.log_model(
        name="predictor",
        python_model=str(Path(__file__).with_name("model.py")),
        artifacts={"export": str(export)},
        signature=_signature(),
        pip_requirements=[f"opcost=={opcost.__version__}"],
    )
    with redirect_stderr(StringIO()):  # it prints its progress whatever the log level
        version = mlflow.register_model(logged.model_uri, name, tags=dict(tags))
    client = mlflow.MlflowClient()
    client.update_model_version(name, version.version, description)
    if not client.get_registered_model(name).description:
        client.update_registered_model(name, _DESCRIPTION)
    return version
