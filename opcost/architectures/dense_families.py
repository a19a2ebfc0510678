"""Families with attention and a dense MLP in every layer."""

from __future__ import annotations

from dataclasses import replace

from opcost.architectures.config import ModelConfig
from opcost.architectures.family import Family, defaults, is_local_in_pattern, read_attention, read_mlp
from opcost.architectures.layers import Layer, Mlp


def _llama(config: ModelConfig, index: int) -> Layer:
    return Layer(read_attention(config, index), read_mlp(config))


def _mistral(config: ModelConfig, index: int) -> Layer:
    return Layer(read_attention(config, index, local=True), read_mlp(config))


def _first_qwen(config: ModelConfig, index: int) -> Layer:
    """Its `intermediate_size` counts the gate and the values together."""
    width = max(1, config.size("intermediate_size") // 2)
    return Layer(replace(read_attention(config, index), qkv_bias=True), Mlp(width=width))


def _chatglm(config: ModelConfig, index: int) -> Layer:
    attention = replace(read_attention(config, index), qkv_bias=config.flag("add_qkv_bias"))
    kv_heads = config.size("multi_query_group_num", 1) if config.flag("multi_query_attention") else attention.heads
    return Layer(replace(attention, kv_heads=kv_heads), read_mlp(config))


def _no_output_bias(config: ModelConfig, index: int) -> Layer:
    return Layer(replace(read_attention(config, index), output_bias=False), read_mlp(config))


def _glm4(config: ModelConfig, index: int) -> Layer:
    return replace(_no_output_bias(config, index), norms=4)


def _cohere(config: ModelConfig, index: int) -> Layer:
    """Attention and the MLP run side by side, from one norm."""
    attention = read_attention(config, index, local=is_local_in_pattern(config, index, 4))
    if config.flag("use_qk_norm"):
        attention = replace(attention, qk_norm="each_head")
    return Layer(attention, read_mlp(config), norms=1)


def _olmo(config: ModelConfig, index: int) -> Layer:
    attention = read_attention(config, index, local=is_local_in_pattern(config, index, 4))
    return Layer(replace(attention, qk_norm="across_heads"), read_mlp(config))


def _exaone4(config: ModelConfig, index: int) -> Layer:
    attention = read_attention(config, index, local=is_local_in_pattern(config, index, 4), qk_norm=True)
    return Layer(attention, read_mlp(config))


def _stablelm(config: ModelConfig, index: int) -> Layer:
    attention = replace(read_attention(config, index), qkv_bias=config.flag("use_qkv_bias"))
    return Layer(attention, read_mlp(config), norms=1 if config.flag("use_parallel_residual") else 2)


def _nemotron(config: ModelConfig, index: int) -> Layer:
    return Layer(read_attention(config, index), read_mlp(config, gated=False))


def _gpt(config: ModelConfig, index: int) -> Layer:
    attention = read_attention(config, index, local=True)
    if config.flag("multi_query"):
        attention = replace(attention, kv_heads=1)
    width = config.size("intermediate_size", 4 * config.size("hidden_size"))
    return Layer(attention, Mlp(width=width, gated=False, bias=True))


def _phi(config: ModelConfig, index: int) -> Layer:
    return replace(_gpt(config, index), norms=1)


def _falcon(config: ModelConfig, index: int) -> Layer:
    attention = read_attention(config, index)
    is_new = config.flag("new_decoder_architecture")
    if config.flag("multi_query") and not is_new:
        attention = replace(attention, kv_heads=1)
    width = config.size("intermediate_size", 4 * config.size("hidden_size"))
    usual_norms = 1 if config.flag("parallel_attn") and not is_new else 2
    return Layer(attention, Mlp(width=width, gated=False), norms=config.size("num_ln_in_parallel_attn", usual_norms))


_GLM = defaults(151552, 131072, 2, head_dim=128, attention_bias=True)
_TIED_GPT = {"attention_bias": True, "tie_word_embeddings": True}

DENSE_FAMILIES = {
    "llama": Family(_llama, defaults(32000, 2048)),
    "mistral": Family(_mistral, defaults(32000, 131072, 8, sliding_window=4096)),
    "ministral3": Family(_mistral, defaults(131072, 262144, 8, head_dim=128)),
    "phi": Family(_phi, defaults(51200, 2048, attention_bias=True), norm_bias=True),
    "phi3": Family(_mistral, defaults(32064, 4096)),
    "qwen": Family(_first_qwen, defaults(151936, 8192)),
    "chatglm": Family(_chatglm, defaults(65024, 2048)),
    "glm": Family(_no_output_bias, _GLM),
    "glm4": Family(_glm4, _GLM),
    "seed_oss": Family(_no_output_bias, defaults(155136, 524288, 8, head_dim=128, attention_bias=True)),
    "cohere": Family(_cohere, defaults(256000, 8192, tie_word_embeddings=True)),
    "cohere2": Family(_cohere, defaults(256000, 8192, tie_word_embeddings=True, sliding_window=4096)),
    "olmo2": Family(_olmo, defaults(50304, 2048)),
    "olmo3": Family(_olmo, defaults(50304, 2048, sliding_window=4096)),
    "exaone4": Family(_exaone4, defaults(102400, 2048, sliding_window=4096)),
    "smollm3": Family(_llama, defaults(128256, 32768, 4, tie_word_embeddings=True)),
    "stablelm": Family(_stablelm, defaults(50304, 4096), norm_bias=True),
    "nemotron": Family(_nemotron, defaults(256000, 4096), norm_bias=True),
    "starcoder2": Family(_gpt, defaults(49152, 4096, 2, **_TIED_GPT), norm_bias=True),
    "bloom": Family(_gpt, defaults(250880, 2048, **_TIED_GPT), norm_bias=True),
    "gpt_neox": Family(_gpt, defaults(50432, 2048, attention_bias=True), norm_bias=True),
    "gpt2": Family(_gpt, defaults(50257, 1024, **_TIED_GPT), norm_bias=True, learned_positions=True),
    "opt": Family(_gpt, defaults(50272, 2048, **_TIED_GPT), norm_bias=True, learned_positions=True),
    "gpt_bigcode": Family(
        _gpt, defaults(50257, 1024, multi_query=True, **_TIED_GPT), norm_bias=True, learned_positions=True
    ),
    "falcon": Family(
        _falcon, defaults(65024, 2048, multi_query=True, parallel_attn=True, tie_word_embeddings=True), norm_bias=True
    ),
}
