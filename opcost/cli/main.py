"""The entry point. Commands import what they need when they run, so that start-up stays short."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
import logging
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

import opcost
from opcost.errors import DoesNotFitError, InputError
from opcost.files.reads import recording_reads

EXIT_DOES_NOT_FIT, EXIT_BAD_INPUT = 1, 2
# Each command's words, and the module under `opcost.cli` and the name that implement it.
_COMMANDS: dict[tuple[str, ...], tuple[str, str]] = {
    ("simulate",): ("simulate", "simulate"),
    ("web",): ("web", "web"),
    ("inspect",): ("catalog", "inspect_model"),
    ("collect",): ("collect", "collect"),
    ("fit",): ("fit", "fit"),
    ("calibrate",): ("calibrate", "calibrate"),
    ("pipeline",): ("pipeline", "pipeline"),
    ("ui",): ("pipeline", "ui"),
    ("estimate", "ops"): ("estimate", "ops"),
    ("estimate", "step"): ("estimate", "step"),
    ("estimate", "serving"): ("estimate", "serving"),
    ("estimate", "training"): ("estimate", "training"),
    ("plan", "serving"): ("plan", "serving"),
    ("plan", "batch"): ("plan", "batch"),
    ("plan", "training"): ("plan", "training"),
    ("explain",): ("explain", "app"),
    ("list",): ("catalog", "app"),
}
_GROUP_HELP = {
    "estimate": "Estimate ops, a static batch, a serving load or a training step.",
    "plan": "Search for the best configuration. Any estimate flag pins that choice.",
}
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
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


def _build_app(arguments: list[str]) -> typer.Typer:
    """With only the command that the arguments name, if any: loading them all takes longer than an estimate."""
    named = {words: place for words, place in _COMMANDS.items() if list(words) == arguments[: len(words)]}
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    groups: dict[str, typer.Typer] = {}
    for (first, *rest), (module, name) in (named or _COMMANDS).items():
        command = getattr(importlib.import_module(f"opcost.cli.{module}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=first)
        elif rest:
            if first not in groups:
                groups[first] = typer.Typer(no_args_is_help=True, help=_GROUP_HELP[first])
                app.add_typer(groups[first], name=first)
            groups[first].command(rest[0])(command)
        else:
            app.command(first)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opcost {opcost.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Estimate how fast an LLM will serve or train on GPUs, and how sure that is."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _run(arguments: list[str]) -> None:
    try:
        with recording_reads():
            _build_app(arguments)(arguments, prog_name="opcost")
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
    if arguments is None:
        # As a process of its own, a command makes little garbage, and looking for it takes a tenth of an estimate.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    logger = logging.getLogger("opcost")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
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
