"""`opcost pipeline` and `opcost ui`."""

from typing import Annotated

import typer

from opcost.cli import options as o


def pipeline(
    overrides: Annotated[list[str] | None, typer.Argument(help="Hydra overrides, such as data=sample.")] = None,
    multirun: Annotated[
        bool, o.option("Run each value of overrides such as model=boosted,forest.", None, "--multirun", "-m")
    ] = False,
    stage: Annotated[
        list[str] | None,
        o.option("Run only this stage, on an earlier run's files. NAME+ adds all later ones.", "all", metavar="NAME"),
    ] = None,
) -> None:
    """Run the stages of `dvc repro` from any folder: fetch, ingest, train, evaluate, export and track."""
    from opcost.pipeline.runner import run_pipeline

    for folder in run_pipeline(overrides or [], multirun=multirun, stages=stage or ()):
        print(folder)


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    tracking_uri: Annotated[str | None, o.option("The MLflow store.", "mlflow.db in this folder")] = None,
) -> None:
    """Open the MLflow UI on this project's runs."""
    from opcost.pipeline.tracking.store import serve_ui

    serve_ui(tracking_uri, port)
