"""Where MLflow keeps this project's runs, and its UI."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

from opcost.errors import InputError

_TRAINING_VIEW = "?workflowType=machine_learning"
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


def project_folder() -> Path:
    """DVC names the real checkout when an experiment runs in a temporary copy."""
    return Path(os.environ.get("DVC_ROOT") or Path.cwd()).resolve()


def default_uri() -> str:
    return f"sqlite:///{(project_folder() / 'mlflow.db').as_posix()}"


def tracking_uri(configured: str | None) -> str:
    return configured or os.environ.get("MLFLOW_TRACKING_URI") or default_uri()


def quiet_mlflow() -> None:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def runs_page(uri: str) -> str:
    """The path of the newest run's table of runs. The UI's own front page is about traces, and empty."""
    import mlflow

    client = mlflow.MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    newest = client.search_runs(experiments, max_results=1, order_by=["start_time DESC"]) if experiments else []
    return f"/#/experiments/{newest[0].info.experiment_id}/runs{_TRAINING_VIEW}" if newest else "/#/experiments"


def serve_ui(configured_uri: str | None, port: int) -> NoReturn:
    uri = tracking_uri(configured_uri)
    if uri.startswith(("http:", "https:")):
        raise InputError(f"the runs are on a tracking server; open {uri} in a browser.")
    if uri == default_uri() and not (project_folder() / "mlflow.db").exists():
        raise InputError(
            "there are no runs in this folder yet. Run `opcost pipeline data=sample` or `dvc repro` first."
        )
    quiet_mlflow()
    # One worker and no job runner: a fifth of the default start-up time and memory.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    from mlflow.exceptions import MlflowException

    try:
        address = f"http://127.0.0.1:{port}{runs_page(uri)}"
    except MlflowException as error:
        raise InputError(f"the MLflow store cannot be opened: {str(error).splitlines()[0][:300]}") from error
    print(f"Starting the MLflow UI. Open {address} (Ctrl-C stops it)", file=sys.stderr, flush=True)
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options])
