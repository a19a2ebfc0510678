"""The specs as JSON: a schema for the API's requests, and a description from which the page builds its forms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from opcost.architectures.builtin import builtin_names
from opcost.context import Context
from opcost.hardware.catalogue import known_gpus
from opcost.report.labels import metric_label
from opcost.spec.deployment import DeploymentSpec
from opcost.spec.fields import Flag
from opcost.spec.limits import LIMITED_METRICS
from opcost.spec.question import Question
from opcost.spec.recipe import RecipeSpec
from opcost.spec.workload import WorkloadSpec
from opcost.web.forms import CARRIED, FORMS, LABELS, Form
from opcost.web.presets import PRESETS, TRAFFIC_FLAGS
from opcost.web.uploads import MAX_UPLOAD_BYTES, UPLOADED_ONLY

_JSON_TYPES = {int: "integer", float: "number", bool: "boolean"}
_FIRST_TOPICS = (WorkloadSpec.TOPIC, DeploymentSpec.TOPIC, RecipeSpec.TOPIC)
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
# A request cannot name a file on the server, as these flags can on the command line.
_HELPS = {"model": "A built-in name, a Hugging Face id, or an uploaded config.json.", "gpu": "The kind of GPU."}


def _value_schema(each: Flag) -> dict[str, Any]:
    if each.values.kind is tuple:
        return {"type": "array", "items": {"type": "string"}}
    limits: Mapping[str, Any] = each.values.schema
    schema: dict[str, Any] = {"type": _JSON_TYPES.get(each.values.kind, "string")}
    schema |= {word: limits[key] for key, word in _BOUNDS.items() if limits.get(key) not in (None, float("inf"))}
    return schema | ({"enum": list(each.values.choices)} if each.values.choices else {})


def _help(each: Flag) -> str:
    return _HELPS.get(each.name, each.help)


def request_schema(question: Question) -> dict[str, Any]:
    properties = {}
    for name, each in question.flags.items():
        schema = _value_schema(each)
        if name in question.lists:
            schema = {"anyOf": [schema, {"type": "array", "items": schema}]}
        unset = question.unset(name)
        uploaded = " Give an upload's id." * (name in UPLOADED_ONLY)
        properties[name] = schema | {"description": _help(each) + uploaded + (f" By default {unset}." if unset else "")}
    required = [name for name, each in question.flags.items() if each.default is MISSING]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _control(each: Flag) -> str:
    if each.name in ("model", "slo"):
        return each.name
    if each.name in UPLOADED_ONLY:
        return "file"
    if each.values.kind is Path:
        return "gpu"
    return "switch" if each.values.kind is bool else "choice" if each.values.choices else "text"


def _field(form: Form, each: Flag) -> dict[str, Any]:
    unset = form.question.unset(each.name)
    if each.values.kind is bool and isinstance(each.default, bool) and each.name not in form.question.searched:
        unset = "yes" if each.default else "no"
    return {
        "name": each.name,
        "label": LABELS[each.name] if each.name in form.first else each.option,
        "option": each.option,
        "help": _help(each),
        "topic": each.topic,
        "control": _control(each),
        "choices": each.values.choices,
        "takes_list": each.name in form.question.lists,
        "unset": str(unset or each.values.parts or (0 if each.default == 0 else "")),
        # A day's load sets only the rate, and a table of lengths only those.
        "replaces": {
            "trace": TRAFFIC_FLAGS,
            "daily_load": ("request_rate", "trace"),
            "lengths": ("input_len", "input_len_std", "output_len", "output_len_std", "trace"),
        }.get(each.name, ()),
    }


def _place(each: Flag) -> int:
    return _FIRST_TOPICS.index(each.topic) if each.topic in _FIRST_TOPICS else len(_FIRST_TOPICS)


def _form(form: Form) -> dict[str, Any]:
    return {
        **{name: getattr(form, name) for name in ("name", "path", "title", "choice", "action", "first")},
        "fields": [_field(form, each) for each in sorted(form.question.flags.values(), key=_place)],
        "example": {**form.example, **PRESETS[0].flags_for(form)},
        "presets": [
            {"title": each.title, "form": each.form, "flags": flags}
            for each in PRESETS
            if (flags := each.flags_for(form))
        ],
    }


def page_description(context: Context) -> dict[str, Any]:
    gpus = known_gpus(context.export.gpus.values())
    return {
        "forms": [_form(form) for form in FORMS.values()],
        "carried": CARRIED,
        "traffic_flags": TRAFFIC_FLAGS,
        "models": builtin_names(),
        "gpus": {name: f"{name}, {gpu.memory_gib:.0f} GiB" for name, gpu in sorted(gpus.items())},
        "limits": {metric: metric_label(metric) for metric in LIMITED_METRICS},
        "max_upload_bytes": MAX_UPLOAD_BYTES,
    }
