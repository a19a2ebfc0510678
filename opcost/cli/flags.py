"""A command's flags, made from its specs, and read from the command line and from `--config`."""

from __future__ import annotations

import inspect
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, replace
from functools import wraps
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from opcost.cli.options import option
from opcost.errors import InputError
from opcost.spec.fields import Flag, Spec, listed, option_of
from opcost.spec.limits import LimitsSpec
from opcost.spec.model import priced_gpus

# Those that were given. One with several values is a list.
GivenFlags = dict[str, Any]
_METAVARS = {int: "N", float: "X", Path: "NAME|FILE", tuple: "METRIC=VALUE"}
_Config = Annotated[
    Path | None, option("A YAML file of flags, the model included. Flags override it.", metavar="FILE.yaml")
]
_logger = logging.getLogger(__name__)


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _annotation(each: Flag, takes_list: bool, unset: str) -> object:
    """The spec reads the text, so that a flag, a cell and a config file take the same values."""
    default = unset or each.unset or (each.default is not MISSING and each.default) or None
    if each.values.kind is bool:
        names = f"{each.option}/{option_of(f'no_{each.name}')}"
        return Annotated[bool | None, option(each.description, default, names, rich_help_panel=each.topic)]
    metavar = _METAVARS.get(each.values.kind, "NAME") + ",..." * takes_list
    declared = option(each.description, default, each.option, metavar=metavar, rich_help_panel=each.topic)
    return Annotated[list[str] | None, declared] if each.values.kind is tuple else Annotated[str | None, declared]


def _value(each: Flag, texts: Sequence[Any], takes_list: bool) -> Any:
    if each.values.kind is tuple:
        return each.parse(texts)
    if takes_list and not os.path.isfile(texts[0]):  # noqa: PTH113 - Path.is_file raises on an overlong name
        texts = [item.strip() for text in texts for item in text.split(",")]
        if any(re.fullmatch(r"0\d\d", text) for text in texts[1:]):
            raise InputError(f"{each.name} is {','.join(texts)}; commas list values, so write a number without them.")
    if len(texts) > 1 and not takes_list:
        raise InputError(f"{each.name} lists several values, but takes one here.")
    values = [each.parse(text) for text in texts]
    return values if len(values) > 1 else values[0]


def _overridden(from_file: GivenFlags, typed: GivenFlags) -> GivenFlags:
    """A limit overrides the one on its own metric, however either is spelled."""
    flags = {name: value for name, value in (from_file | typed).items() if name not in LimitsSpec.FLAGS}
    limits = {limit.metric: str(limit) for each in (from_file, typed) for limit in LimitsSpec.of(each).limits}
    return flags | {"slo": tuple(limits.values())} if limits else flags


def with_flags(
    *specs: type[Spec],
    lists: Collection[str] = (),
    searched: Collection[str] = (),
    helps: Mapping[str, str] | None = None,
    model_is_argument: bool = True,
    adapt_config: Callable[[GivenFlags, GivenFlags], GivenFlags] = lambda from_file, _typed: from_file,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command gets the flags that were given as its first argument.

    `lists` are the flags that take several values. `adapt_config` sees the config file's flags and the typed ones, and
    says what the first mean to this command.
    """
    declared = {name: each for cls in specs for name, each in cls.FLAGS.items()}
    declared |= {name: replace(declared[name], help=text) for name, text in (helps or {}).items()}
    annotations = {
        name: _annotation(each, name in lists, "searched" * (name in searched)) for name, each in declared.items()
    }
    if "model" in declared:
        annotations["config"] = _Config
        if model_is_argument:
            annotations["model"] = Annotated[str | None, typer.Argument(help=declared["model"].help)]

    def parsed(texts: Mapping[str, Sequence[Any]]) -> GivenFlags:
        return {name: _value(declared[name], texts[name], name in lists) for name in declared if texts.get(name)}

    def from_config(path: Path, arguments: dict[str, Any]) -> GivenFlags:
        from opcost.files.config_file import PREDICTOR, read_config

        texts = read_config(path)
        predictor = next(iter(texts.pop(PREDICTOR, ())), None)
        arguments[PREDICTOR] = arguments[PREDICTOR] or predictor
        if unread := [name for name in texts if name not in declared]:
            _logger.warning("%s: this command does not read %s.", path, ", ".join(unread))
        try:
            return parsed(texts)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(*, config: Path | None = None, **arguments: Any) -> None:
            typed = parsed({name: listed(arguments.pop(name)) for name in declared})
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


def pairings(flags: GivenFlags, most: int) -> tuple[GivenFlags, list[GivenFlags]]:
    """Return the flags that have one value, and every pairing of the others' values. A GPU goes with its price."""
    varied = {name: [{name: each} for each in values] for name, values in flags.items() if isinstance(values, list)}
    if "gpu" in varied and "gpu_price" in flags:
        varied["gpu"] = priced_gpus(flags["gpu"], flags["gpu_price"])
        del varied["gpu_price"]
    if (pairing_count := math.prod(map(len, varied.values()))) > most:
        raise InputError(f"the lists make {pairing_count:,} pairings; the limit is {most:,}.")
    points = [{name: value for part in parts for name, value in part.items()} for parts in product(*varied.values())]
    return {name: value for name, value in flags.items() if name not in points[0]}, points if varied else []
