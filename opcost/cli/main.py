"""The entry point. Commands import what they need when they run, so that start-up stays short."""

from __future__ import annotations

import errno
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

import opcost
from opcost.cli import (
    calibrate,
    catalog,
    collect,
    estimate,
    estimate_ops,
    estimate_training,
    explain,
    fit,
    pipeline,
    plan_serving,
    plan_training,
    simulate,
)
from opcost.errors import DoesNotFitError, InputError
from opcost.features.files.reads import recording_reads

EXIT_DOES_NOT_FIT, EXIT_BAD_INPUT = 1, 2
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG)
_TRAIN_PACKAGES = (
    "distributed",
    "hydra",
    "joblib",
    "lightgbm",
    "matplotlib",
    "mlflow",
    "omegaconf",
    "optuna",
    "pydantic",
    "scipy",
    "sklearn",
    "threadpoolctl",
)


def _group(text: str, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(no_args_is_help=True, help=text)
    for command in commands:
        group.command()(command)
    return group


_estimate = _group(
    "Estimate ops, a static batch, a serving load or a training step.",
    estimate_ops.ops,
    estimate.step,
    estimate.serving,
    estimate_training.training,
)
_plan = _group(
    "Search for the best configuration. Any estimate flag pins that choice.",
    plan_serving.serving,
    plan_training.training,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(_estimate, name="estimate")
app.add_typer(_plan, name="plan")
app.add_typer(explain.app, name="explain")
app.add_typer(catalog.app, name="list")
app.command("inspect")(catalog.inspect_model)
for command in (simulate.simulate, collect.collect, fit.fit, calibrate.calibrate, pipeline.pipeline, pipeline.ui):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opcost {opcost.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Estimate how fast an LLM will serve or train on GPUs, and how sure that is."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(
            ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(),
            file=sys.stderr,
            flush=True,
        )


def _run(arguments: list[str] | None) -> None:
    try:
        with recording_reads():
            app(arguments, prog_name="opcost")
    finally:
        sys.stdout.flush()  # so that a full disk is reported here, and not while Python exits


def _file_error(error: OSError) -> str:
    cause = str(error.strerror).lower()
    if error.filename is not None:
        return f"{os.fsdecode(error.filename)}: {cause}."
    if error.errno not in _WRITE_ERRORS:
        raise error
    # What is still buffered would fail again at exit.
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return f"the output cannot be written ({cause})."


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("opcost")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    try:
        _run(arguments)
    except (InputError, DoesNotFitError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_DOES_NOT_FIT if isinstance(error, DoesNotFitError) else EXIT_BAD_INPUT)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _TRAIN_PACKAGES:
            raise
        print(f"error: this command needs {error.name}. Install opcost with its `train` extra.", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except OSError as error:
        print(f"error: {_file_error(error)}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
