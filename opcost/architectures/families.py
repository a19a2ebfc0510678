"""How each model family's config maps onto the shared layer types."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opcost.architectures.config import Config
from opcost.architectures.layers import Attention, Experts, GatedDeltaNet, Indexer, LatentAttention, Layer, Mlp
from opcost.errors import InputError

_LOCAL_LAYERS = ("sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Family:
    """`layer` builds layer number i. `defaults` are those of the family's class in transformers."""

    layer: Callable[[Config, int], Layer]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    norm_bias: bool = False
    learned_positions: bool = False


def _attention(config: Config, index: int, *, local: bool = False, qk_norm: bool = False) -> Attention:
    """`local` says whether the layer has a window when the config lists no `layer_types`."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"{config.origin}: {kv_heads} KV heads do not divide {heads} attention heads.")
    head_dim = config.size("head_dim", max(1, config.size("hidden_size") // heads))
    kind = config.per_layer("layer_types", index)
    window = config.size("sliding_window", 0) or config.size("attention_chunk_size", 0)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        window=window if window and (kind in _LOCAL_LAYERS if kind else local) else None,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        qk_norm="per_head" if qk_norm else "none",
    )


def _mlp(config: Config, key: str = "intermediate_size") -> Mlp:
    return Mlp(width=config.size(key), bias=config.flag("mlp_bias"))


def _experts(config: Config, width_key: str, shared_width: int = 0) -> Experts:
    count, topk = config.size("num_experts"), config.size("num_experts_per_tok")
    if topk > count:
        raise InputError(f"{config.origin}: {topk} experts per token is more than the {count} there are.")
    shared = Mlp(width=shared_width) if shared_width else None
    return Experts(count=count, topk=topk, expert=Mlp(width=config.size(width_key)), shared=shared)


def _llama(config: Config, index: int) -> Layer:
    return Layer(_attention(config, index), _mlp(config))


def _mistral(config: Config, index: int) -> Layer:
    return Layer(_attention(config, index, local=True), _mlp(config))


def _mixtral(config: Config, index: int) -> Layer:
    return Layer(_attention(config, index, local=True), _experts(config, "intermediate_size"))


def _llama4(config: Config, index: int) -> Layer:
    # Layers without rotary embedding see everything; the others see their own chunk, at most a window.
    uses_rope = config.per_layer("no_rope_layers", index)
    attention = _attention(config, index, local=bool((index + 1) % 4 if uses_rope is None else uses_rope))
    moe_layers = config.listed("moe_layers")
    if index in moe_layers if moe_layers else (index + 1) % config.size("interleave_moe_layer_step") == 0:
        return Layer(attention, _experts(config, "intermediate_size", config.size("intermediate_size")))
    return Layer(attention, _mlp(config, "intermediate_size_mlp"))


def _qwen_feed_forward(config: Config, index: int) -> Mlp | Experts:
    sparse = config.size("num_experts", 0) and (index + 1) % config.size("decoder_sparse_step", 1) == 0
    if not sparse or index in config.listed("mlp_only_layers"):
        return _mlp(config)
    experts = _experts(config, "moe_intermediate_size", config.size("shared_expert_intermediate_size", 0))
    return replace(experts, shared_gate=experts.shared is not None)


def _qwen_attention(config: Config, index: int, *, qk_norm: bool) -> Attention:
    local = config.flag("use_sliding_window") and index >= config.size("max_window_layers", 0)
    return _attention(config, index, local=local, qk_norm=qk_norm)


def _qwen2(config: Config, index: int) -> Layer:
    attention = replace(_qwen_attention(config, index, qk_norm=False), qkv_bias=True, output_bias=False)
    return Layer(attention, _qwen_feed_forward(config, index))


def _qwen3(config: Config, index: int) -> Layer:
    return Layer(_qwen_attention(config, index, qk_norm=True), _qwen_feed_forward(config, index))


def _qwen3_5(config: Config, index: int) -> Layer:
    kind = config.per_layer("layer_types", index)
    if kind == "full_attention" if kind else (index + 1) % config.size("full_attention_interval", 4) == 0:
        attention = replace(_attention(config, index, qk_norm=True), output_gate=True)
        return Layer(attention, _qwen_feed_forward(config, index))
    linear = GatedDeltaNet(
        key_heads=config.size("linear_num_key_heads", 16),
        heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
    )
    return Layer(linear, _qwen_feed_forward(config, index))


def _gemma2(config: Config, index: int) -> Layer:
    return Layer(_attention(config, index, local=index % 2 == 0), _mlp(config), norms=4)


def _gemma3(config: Config, index: int) -> Layer:
    local = (index + 1) % config.size("sliding_window_pattern", 6) != 0
    return Layer(_attention(config, index, local=local, qk_norm=True), _mlp(config), norms=4)


def _chatglm(config: Config, index: int) -> Layer:
    attention = replace(_attention(config, index), qkv_bias=config.flag("add_qkv_bias"))
    kv_heads = config.size("multi_query_group_num", 1) if config.flag("multi_query_attention") else attention.heads
    return Layer(replace(attention, kv_heads=kv_heads), _mlp(config))


def _glm(config: Config, index: int) -> Layer:
    return Layer(replace(_attention(config, index), output_bias=False), _mlp(config))


def _glm4(config: Config, index: int) -> Layer:
    return replace(_glm(config, index), norms=4)


def _deepseek_feed_forward(config: Config, index: int) -> Mlp | Experts:
    kind = config.per_layer("mlp_layer_types", index)
    dense = index < config.size("first_k_dense_replace", 0) or index % config.size("moe_layer_freq", 1)
    if (kind == "dense" if kind else dense) or not config.size("num_experts", 0):
        return _mlp(config)
    shared_width = config.size("n_shared_experts", 0) * config.size("moe_intermediate_size")
    return _experts(config, "moe_intermediate_size", shared_width)


def _glm4_moe(config: Config, index: int) -> Layer:
    attention = replace(_attention(config, index, qk_norm=config.flag("use_qk_norm")), output_bias=False)
    return Layer(attention, _deepseek_feed_forward(config, index))


def _deepseek(config: Config, index: int) -> Layer:
    indexer = None
    if selected_tokens := config.size("index_topk", 0):
        indexer = Indexer(
            heads=config.size("index_n_heads", 64),
            head_dim=config.size("index_head_dim", 128),
            selected_tokens=selected_tokens,
            shared=config.per_layer("indexer_types", index) == "shared",
        )
    attention = LatentAttention(
        heads=config.size("num_attention_heads"),
        q_rank=config.size("q_lora_rank", 0),
        kv_rank=config.size("kv_lora_rank", 512),
        nope_dim=config.size("qk_nope_head_dim", 128),
        rope_dim=config.size("qk_rope_head_dim", 64),
        value_dim=config.size("v_head_dim", 128),
        indexer=indexer,
    )
    return Layer(attention, _deepseek_feed_forward(config, index))


def _minimax_m2(config: Config, index: int) -> Layer:
    return Layer(replace(_attention(config, index), qk_norm="across_heads"), _experts(config, "intermediate_size"))


def _gpt_oss(config: Config, index: int) -> Layer:
    attention, experts = _attention(config, index, local=index % 2 == 0), _experts(config, "intermediate_size")
    return Layer(
        replace(attention, sinks=True),
        replace(experts, expert=replace(experts.expert, bias=True), router_bias=True),
    )


def _gpt(config: Config, index: int) -> Layer:
    width = config.size("intermediate_size", 4 * config.size("hidden_size"))
    return Layer(_attention(config, index), Mlp(width=width, gated=False, bias=True))


def _defaults(vocabulary: int, positions: int, kv_heads: int | None = None, **others: Any) -> dict[str, Any]:
    return {"vocab_size": vocabulary, "max_position_embeddings": positions, "num_key_value_heads": kv_heads, **others}


def _moe(count: int, topk: int, width: int | None = None, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": topk, "moe_intermediate_size": width, **others}


_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}
_GLM = _defaults(151552, 131072, 2, head_dim=128, attention_bias=True)
_QWEN_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}
_DEEPSEEK_V3 = _defaults(
    129280, 4096, q_lora_rank=1536, **_moe(256, 8, 2048, n_shared_experts=1, first_k_dense_replace=3)
)
_GLM5 = {"vocab_size": 154880, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
_LLAMA4 = {
    "head_dim": 128,
    "attention_chunk_size": 8192,
    "interleave_moe_layer_step": 1,
    "intermediate_size_mlp": 16384,
}

FAMILIES: dict[str, Family] = {
    "llama": Family(_llama, _defaults(32000, 2048)),
    "llama4": Family(_llama4, _defaults(202048, 131072, 8, **_moe(16, 1), **_LLAMA4)),
    "mistral": Family(_mistral, _defaults(32000, 131072, 8, sliding_window=4096)),
    "mixtral": Family(_mixtral, _defaults(32000, 131072, 8, **_moe(8, 2))),
    "qwen2": Family(_qwen2, _defaults(151936, 32768, **_QWEN_WINDOW)),
    "qwen2_moe": Family(
        _qwen2, _defaults(151936, 32768, 16, **_moe(60, 4, 1408, shared_expert_intermediate_size=5632), **_QWEN_WINDOW)
    ),
    "qwen3": Family(_qwen3, _defaults(151936, 32768, head_dim=128, **_QWEN_WINDOW)),
    "qwen3_moe": Family(_qwen3, _defaults(151936, 32768, 4, **_moe(128, 8, 768))),
    "qwen3_next": Family(
        _qwen3_5, _defaults(151936, 32768, 2, head_dim=256, **_moe(512, 10, 512, shared_expert_intermediate_size=512))
    ),
    "qwen3_5": Family(_qwen3_5, _defaults(248320, 32768, 4, head_dim=256)),
    "qwen3_5_moe": Family(
        _qwen3_5, _defaults(248320, 32768, 2, head_dim=256, **_moe(256, 8, 512, shared_expert_intermediate_size=512))
    ),
    "gemma": Family(_llama, _defaults(256000, 8192, 16, **_GEMMA)),
    "gemma2": Family(_gemma2, _defaults(256000, 8192, 4, **_GEMMA)),
    "gemma3": Family(_gemma3, _defaults(262208, 131072, 4, num_attention_heads=8, **_GEMMA)),
    "phi3": Family(_mistral, _defaults(32064, 4096)),
    "chatglm": Family(_chatglm, _defaults(65024, 2048)),
    "glm": Family(_glm, _GLM),
    "glm4": Family(_glm4, _GLM),
    "glm4_moe": Family(
        _glm4_moe, _defaults(151552, 131072, 8, **_moe(128, 8, 1408, n_shared_experts=1, first_k_dense_replace=1))
    ),
    "glm_moe_dsa": Family(_deepseek, _DEEPSEEK_V3 | _GLM5 | {"max_position_embeddings": 202752, "index_topk": 2048}),
    "deepseek_v2": Family(
        _deepseek, _defaults(102400, 2048, q_lora_rank=1536, **_moe(64, 6, 1407, n_shared_experts=2))
    ),
    "deepseek_v3": Family(_deepseek, _DEEPSEEK_V3),
    "deepseek_v32": Family(_deepseek, _DEEPSEEK_V3 | {"max_position_embeddings": 163840, "index_topk": 2048}),
    "minimax_m2": Family(_minimax_m2, _defaults(200064, 196608, 8, head_dim=128, **_moe(256, 8))),
    "gpt_oss": Family(
        _gpt_oss, _defaults(201088, 131072, 8, head_dim=64, sliding_window=128, attention_bias=True, **_moe(128, 4))
    ),
    "gpt2": Family(
        _gpt,
        _defaults(50257, 1024, attention_bias=True, tie_word_embeddings=True),
        norm_bias=True,
        learned_positions=True,
    ),
    "gpt_neox": Family(_gpt, _defaults(50432, 2048, attention_bias=True), norm_bias=True),
}
_SAME_DECODER = {
    "kimi_k2": "deepseek_v3",
    "glm4_moe_lite": "deepseek_v3",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
FAMILIES |= {alias: FAMILIES[name] for alias, name in _SAME_DECODER.items()}
