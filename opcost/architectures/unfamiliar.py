"""A decoder of a family that we do not know: read it as an ordinary one, or refuse it by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opcost.architectures.config import Config
from opcost.architectures.families import FAMILIES, Family
from opcost.architectures.layers import Experts, Layer, Mlp
from opcost.errors import InputError

_ORDINARY_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention", "indexed_attention")
# A key that starts like this marks layers that no op describes.
_UNMODELLED_KEYS = {
    "state-space (Mamba) layers": ("mamba_", "ssm_", "state_size", "hybrid_override", "layers_block_type"),
    "linear attention of another kind": ("linear_attn", "linear_", "attn_type_list", "time_mix", "rescale_every"),
    "recurrent or convolution blocks": ("block_types", "lru_width", "conv_L_cache"),
    "layers that each have their own shape": ("block_configs", "num_query_heads", "hybrid_layer_pattern"),
    "compressed or block-sparse attention": ("compress_ratio", "sparse_attention", "hc_mult", "blocksparse"),
    "shared or per-layer caches and embeddings": ("num_kv_shared_layers", "hidden_size_per_layer", "global_head_dim"),
    "cross-attention to an encoder": ("is_encoder_decoder", "cross_attention_layers", "add_cross_attention"),
    "experts in a layout of their own": ("ffn_config", "moe_num_experts", "moe_top", "expert_ffn_hidden_size"),
}
_ENCODERS = ("ForMaskedLM", "ForPreTraining", "ForImageClassification", "BertModel")
_UNGATED_ACTIVATIONS = ("gelu", "relu")
_ASSUMED_POSITIONS = 2**20


def refuse_unmodelled_layers(config: Config, model_type: str) -> None:
    allowed = _ORDINARY_LAYERS + (("linear_attention",) if model_type.startswith(("qwen3_5", "qwen3_next")) else ())
    for kind in config.listed("layer_types"):
        if kind not in allowed:
            raise InputError(f"{config.origin}: '{model_type}' has {kind!r} layers, which opcost cannot model.")
    if model_type in FAMILIES:
        return
    for what, prefixes in _UNMODELLED_KEYS.items():
        for key, value in config.values.items():
            if value and str(key).startswith(prefixes):
                raise InputError(f"{config.origin}: '{model_type}' has {what} ('{key}'), which opcost cannot model.")
    if "bert" in model_type or any(str(name).endswith(_ENCODERS) for name in config.listed("architectures")):
        raise InputError(f"{config.origin}: '{model_type}' is an encoder; opcost models causal decoders only.")


def _is_ungated(values: Mapping[str, Any]) -> bool:
    activation = str(values.get("hidden_act") or values.get("activation_function") or values.get("activation") or "")
    return activation.startswith(_UNGATED_ACTIVATIONS)


def _ordinary_layer(config: Config, index: int) -> Layer:
    if config.get("kv_lora_rank"):
        return FAMILIES["deepseek_v3"].layer(config, index)
    width = config.size("intermediate_size", 4 * config.size("hidden_size"))
    values = {**config.values, "intermediate_size": width, "moe_intermediate_size": width}
    values |= {key: value for key, value in config.values.items() if value is not None}
    if config.get("multi_query") and not config.get("num_key_value_heads"):
        values["num_key_value_heads"] = 1
    if config.get("use_sliding_window") is False:
        values["sliding_window"] = None
    config = replace(config, values=values)
    feed_forward: Mlp | Experts = FAMILIES["glm4_moe"].layer(config, index).feed_forward
    if isinstance(feed_forward, Mlp):
        feed_forward = replace(feed_forward, gated=not _is_ungated(values) and "ffn_hidden_size" not in values)
    return Layer(FAMILIES["mistral"].layer(config, index).mixer, feed_forward)


def guess_family(config: Config, model_type: str) -> tuple[Family, str]:
    """Return the family, and a sentence that says what was assumed."""
    norm_bias = any(key in config.values for key in ("layer_norm_eps", "layer_norm_epsilon"))
    family = Family(_ordinary_layer, {"max_position_embeddings": _ASSUMED_POSITIONS}, norm_bias=norm_bias)
    last = _ordinary_layer(config, config.size("num_hidden_layers") - 1).feed_forward
    block = "a mixture of experts" if isinstance(last, Experts) else f"{'a gated' if last.gated else 'an ungated'} MLP"
    head = "tied" if config.flag("tie_word_embeddings") else "separate"
    return family, (
        f"'{model_type}' is not a known family: assumed an ordinary decoder with attention, {block},"
        f" two norms per layer and a {head} output head."
    )
