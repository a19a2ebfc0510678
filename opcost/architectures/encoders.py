"""The size of a checkpoint's vision and audio encoders, which engines load whether or not prompts use them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LAYER_KEYS = ("num_hidden_layers", "depth", "encoder_layers", "vt_num_hidden_layers", "layers")
_WIDTH_KEYS = ("embed_dim", "d_model", "vt_hidden_size", "hidden_size", "width")
_MLP_KEYS = ("intermediate_size", "encoder_ffn_dim", "vt_intermediate_size")
_GATED_ENCODERS = ("pixtral", "gemma4")
_MAX_SIZE = 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Encoder:
    layers: int
    width: int
    parameters: int


def _first_size(values: Mapping[str, Any], keys: tuple[str, ...], default: int) -> int:
    sizes = (values.get(key) for key in keys)
    return next((size for size in sizes if type(size) is int and 0 < size < _MAX_SIZE), default)


def read_encoder(values: object, text_width: int) -> Encoder | None:
    """Count a plain transformer encoder and its projector. Absent sizes are ViT-L's."""
    if not isinstance(values, Mapping):
        return None
    layers = _first_size(values, _LAYER_KEYS, 24)
    width = _first_size(values, _WIDTH_KEYS, 1024)
    mlp_width = _first_size(values, _MLP_KEYS, 4 * width)
    is_gated = values.get("hidden_act") == "silu" or str(values.get("model_type")).startswith(_GATED_ENCODERS)
    layer_parameters = width * (4 * width + (3 if is_gated else 2) * mlp_width)
    # The projector joins neighbouring patches. Some encoders feed the decoder from several depths, each with its own.
    joined_width = width * _first_size(values, ("spatial_merge_size",), 1) ** 2
    depths = values.get("deepstack_visual_indexes")
    projectors = 1 + (len(depths) if isinstance(depths, list) else 0)
    projector_parameters = projectors * joined_width * (joined_width + text_width)
    return Encoder(layers=layers, width=width, parameters=layers * layer_parameters + projector_parameters)
