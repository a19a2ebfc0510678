"""A command's flags, made from its specs, and read from the command line and from `--config`."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from opcost.cli.options import option
from opcost.errors import InputError
from opcost.spec.fields import Flag, listed, option_of
from opcost.spec.limits import LimitsSpec
from opcost.spec.question import GivenFlags, Question

_METAVARS = {int: "N", float: "X", Path: "NAME|FILE"}
_Config = Annotated[
    Path | None, option("A YAML file of flags, the model included. Flags override it.", metavar="FILE.yaml")
]
_logger = logging.getLogger(__name__)


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _annotation(question: Question, each: Flag) -> object:
    """The spec reads the text, so that a flag, a cell and a config file take the same values."""
    default = question.unset(each.name)
    if each.values.kind is bool:
        names = f"{each.option}/{option_of(f'no_{each.name}')}"
        return Annotated[bool | None, option(each.description, default, names, rich_help_panel=each.topic)]
    metavar = (each.values.parts or _METAVARS.get(each.values.kind, "NAME")) + ",..." * (each.name in question.lists)
    declared = option(each.description, default, each.option, metavar=metavar, rich_help_panel=each.topic)
    return Annotated[list[str] | None, declared] if each.values.kind is tuple else Annotated[str | None, declared]


def _overridden(from_file: GivenFlags, typed: GivenFlags) -> GivenFlags:
    """A limit overrides the one on its own metric, however either is spelled."""
    flags = {name: value for name, value in (from_file | typed).items() if name not in LimitsSpec.FLAGS}
    limits = {limit.metric: str(limit) for each in (from_file, typed) for limit in LimitsSpec.of(each).limits}
    return flags | {"slo": tuple(limits.values())} if limits else flags


def with_flags(
    question: Question,
    *,
    model_is_argument: bool = True,
    adapt_config: Callable[[GivenFlags, GivenFlags], GivenFlags] = lambda from_file, _typed: from_file,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command gets the flags that were given as its first argument.

    `adapt_config` sees the config file's flags and the typed ones, and says what the first mean to this command.
    """
    declared = question.flags
    annotations = {name: _annotation(question, each) for name, each in declared.items()}
    if "model" in declared:
        annotations["config"] = _Config
        if model_is_argument:
            annotations["model"] = Annotated[str | None, typer.Argument(help=declared["model"].help)]

    def from_config(path: Path, arguments: dict[str, Any]) -> GivenFlags:
        from opcost.files.config_file import PREDICTOR, read_config

        texts = read_config(path)
        predictor = next(iter(texts.pop(PREDICTOR, ())), None)
        arguments[PREDICTOR] = arguments[PREDICTOR] or predictor
        if unread := [name for name in texts if name not in declared]:
            _logger.warning("%s: this command does not read %s.", path, ", ".join(unread))
        try:
            return question.parsed(texts)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(*, config: Path | None = None, **arguments: Any) -> None:
            typed = question.parsed({name: listed(arguments.pop(name)) for name in declared})
            from_file = adapt_config(from_config(config, arguments), typed) if config else {}
            command(_overridden(from_file, typed), **arguments)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*own, *(_parameter(*each) for each in annotations.items())]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def require_model_and_gpu(flags: GivenFlags) -> None:
    if "model" not in flags:
        raise InputError("MODEL is missing. See `opcost list models`, or give a config.json.")
    if "gpu" not in flags:
        raise InputError("--gpu is missing. See `opcost list gpus`.")
