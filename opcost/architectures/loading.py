"""Find a model's config by built-in name, path or Hugging Face id, and build its architecture."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from opcost.architectures.config import Config
from opcost.architectures.families import FAMILIES
from opcost.architectures.layers import Architecture
from opcost.architectures.quantization import read_quantization
from opcost.architectures.unfamiliar import guess_family, refuse_unmodelled_layers
from opcost.errors import InputError, unknown_name
from opcost.features.files.text import MAX_DOCUMENT_BYTES, read_mapping

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_TIMEOUT_S = 15
_VARIANT_SUFFIX = re.compile(r"-(instruct|chat|it|hf|base|thinking)\b")
# Wrappers such as LLaVA's leave out of `text_config` whatever equals Llama 2 7B's.
_NESTED_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 11008}


@cache
def builtin_configs() -> dict[str, dict[str, Any]]:
    entries = json.loads(Path(__file__).with_name("builtin.json").read_text(encoding="utf-8"))
    return {name: entries.get(entry.get("like"), {}) | entry for name, entry in entries.items()}


def _name_key(name: str) -> str:
    """Fine-tuned variants share their base model's shapes."""
    return _VARIANT_SUFFIX.sub("", name.lower().rsplit("/", 1)[-1].removeprefix("meta-"))


@cache
def _builtin_by_key() -> dict[str, str]:
    return {_name_key(name): name for name in builtin_configs()}


@cache
def _builtin(name: str) -> Architecture:
    return build_architecture(builtin_configs()[name], name)


def builtin_name(label: str) -> str | None:
    name = _builtin_by_key().get(_name_key(label))
    # Another publisher's model of the same name is often quantized or pruned.
    return name if name and label.lower().rpartition("/")[0] in ("", name.lower().partition("/")[0]) else None


def load_architecture(model: str | Path) -> Architecture:
    label, path = str(model).strip(), Path(str(model).strip())
    if label and os.path.exists(label):  # noqa: PTH110 - Path.exists raises on an overlong name
        return _from_file(path / "config.json" if path.is_dir() else path)
    if name := builtin_name(label):
        return _builtin(name)
    if label.lower().endswith(".json") or label.startswith((".", "/", "~")):
        raise InputError(f"{label}: no such file or directory.")
    if _HUB_ID.fullmatch(label):
        return _from_hub(label)
    short_names = [name.split("/")[1] for name in builtin_configs()]
    raise unknown_name("model", label, short_names, "See `opcost list models`, or give a config.json or a Hub id.")


def _from_file(path: Path) -> Architecture:
    values, side_file = read_mapping(path), path.with_name("hf_quant_config.json")
    if path.name == "config.json" and not values.get("quantization_config") and side_file.is_file():
        values["quantization_config"] = read_mapping(side_file)
    return build_architecture(values, str(path))


def _download_json(model_id: str, file: str) -> Any:
    import urllib.request

    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    request = urllib.request.Request(f"{endpoint}/{model_id}/resolve/main/{file}")
    if token := os.environ.get("HF_TOKEN"):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    with urllib.request.urlopen(request, timeout=_HUB_TIMEOUT_S) as response:
        return json.loads(response.read(MAX_DOCUMENT_BYTES))


@cache
def _from_hub(model_id: str) -> Architecture:
    from contextlib import suppress
    from http.client import HTTPException

    try:
        if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "true", "yes", "on"):
            raise OSError("HF_HUB_OFFLINE is set")
        values = dict(_download_json(model_id, "config.json"))
    except (OSError, ValueError, TypeError, RecursionError, HTTPException) as error:
        hint = f"It is not built in, and its config.json could not be downloaded ({error}); gated models need HF_TOKEN."
        raise unknown_name("model", model_id, builtin_configs(), hint) from error
    if not values.get("quantization_config") and re.search("fp[48]", model_id.lower()):
        with suppress(OSError, ValueError, HTTPException):  # only ModelOpt checkpoints have this file
            values["quantization_config"] = _download_json(model_id, "hf_quant_config.json")
    return build_architecture(values, model_id)


def build_architecture(values: Mapping[str, Any], name: str) -> Architecture:
    values = {str(key).strip().lower() if str(key).isupper() else key: value for key, value in values.items()}
    nested = values.get("text_config") or values.get("llm_config") or values.get("language_config")
    notes: list[str] = []
    text, defaults = values, {}
    if isinstance(nested, dict):
        text = {key: values[key] for key in ("model_type", "tie_word_embeddings") if key in values} | nested
        defaults = _NESTED_DEFAULTS
        notes.append("only the text decoder is counted, not the vision or audio encoder.")
    model_type = str(text.get("model_type") or "unnamed").strip().lower().removesuffix("_text")
    config = Config(name, text, defaults)
    refuse_unmodelled_layers(config, model_type)
    family = FAMILIES.get(model_type)
    if family is None:
        family, assumption = guess_family(config, model_type)
        notes.append(assumption)
    config = replace(config, defaults=defaults | dict(family.defaults))
    layer_count = config.size("num_hidden_layers")
    block = values.get("quantization_config") or text.get("quantization_config")
    return Architecture(
        name=name,
        family=model_type,
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        layers=tuple(Counter(family.layer(config, index) for index in range(layer_count)).items()),
        max_positions=_max_positions(config),
        tied_embeddings=config.flag("tie_word_embeddings"),
        learned_positions=family.learned_positions,
        norm_bias=family.norm_bias,
        quantization=read_quantization(block, layer_count, name, notes),
        assumptions=tuple(notes),
    )


def _max_positions(config: Config) -> int:
    positions = config.size("max_position_embeddings", config.defaults["max_position_embeddings"])
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) == "yarn":
        original, factor = scaling.get("original_max_position_embeddings", positions), scaling.get("factor", 1)
        if isinstance(original, int) and isinstance(factor, int | float) and 1 < factor < 1024:
            return max(positions, int(original * factor))
    return positions
