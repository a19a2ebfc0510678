"""A request's flags, and the field that a refusal is about."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from opcost.errors import DoesNotFitError, InputError, unknown_name
from opcost.spec.fields import as_text, listed
from opcost.spec.question import GivenFlags, Question
from opcost.web.replies import Refusal
from opcost.web.uploads import Uploads, without_folders


class RefusedError(Exception):
    def __init__(self, message: str, field: str | None = None, status: int = 422) -> None:
        self.refusal = Refusal(message=message, field=field)
        self.status = status


def _texts(name: str, value: object) -> list[str]:
    """As they would be typed."""
    if name == "slo" and isinstance(value, Mapping):
        value = [f"{metric}={limit}" for metric, limit in value.items()]
    if isinstance(value, Mapping) or any(isinstance(each, Mapping | list) for each in listed(value)):
        raise InputError(f"{name} is nested; give it a value, or a list of values.")
    return [text for each in listed(value) if (text := str(each).strip())]


def _flag(question: Question, name: str, value: object, uploads: Uploads) -> Any:
    if name not in question.flags:
        raise unknown_name("flag", name[:60], question.flags, "See /openapi.json.")
    each = question.flags[name]
    if not (texts := _texts(name, value)):
        if each.default is MISSING:
            raise InputError(f"{name} is missing.")
        return None
    parsed = question.value(name, texts)
    for item in listed(parsed) if each.values.kind is Path else ():
        uploads.check(name, item)
    return parsed


def read_flags(question: Question, body: Mapping[str, object], uploads: Uploads) -> GivenFlags:
    flags = {}
    for name, value in {**dict.fromkeys(question.flags), **body}.items():
        try:
            flags[name] = _flag(question, name, value, uploads)
        except InputError as error:
            field = name if name in question.flags else None
            raise RefusedError(without_folders(str(error), str(value)), field) from error
    return {name: value for name, value in flags.items() if value is not None}


def _field_of(message: str, question: Question, flags: GivenFlags) -> str | None:
    """A message starts with what is wrong, or names it: a file, an option to change, or a flag."""
    files = [name for name in flags if question.flags[name].values.kind is Path]
    subject = re.match(r"(?:unknown )?(\w+)(?: is| lists| needs| metric| ')", message)
    options = [option.replace("-", "_") for option in re.findall(r"--(?:no-)?([a-z-]+)", message)]
    words = re.findall(r"\w+", message)
    named = [
        *(name for name in files if re.match(rf"{re.escape(as_text(flags[name]))}[:,] ", message)),
        *([subject[1].lower()] if subject else []),
        *options,
        *(word for word in words if word in flags or "_" in word),
        *(name for name in flags if "_" in name and name.partition("_")[0] in words),
        "gpu" if "does not fit" in message else "engine" * message.startswith(("vLLM", "SGLang", "TensorRT")),
    ]
    return next(filter(question.flags.__contains__, named), None)


def refusal_of(error: InputError | DoesNotFitError, question: Question, flags: GivenFlags) -> Refusal:
    message = str(error)
    return Refusal(message=without_folders(message, str(flags)), field=_field_of(message, question, flags))
