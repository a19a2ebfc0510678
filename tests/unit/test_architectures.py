import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opcost import InputError
from opcost.architectures.loading import build_architecture, builtin_configs, load_architecture

TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96, "vocab_size": 100}
# As `transformers` 5.27 counts them on the meta device.
PARAMETERS = {
    "meta-llama/Llama-3.1-8B": 8_030_261_248,
    "meta-llama/Llama-3.1-405B": 405_853_388_800,
    "meta-llama/Llama-4-Maverick-17B-128E": 400_711_848_960,
    "mistralai/Mistral-7B-v0.1": 7_241_732_096,
    "mistralai/Mixtral-8x7B-v0.1": 46_702_792_704,
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-235B-A22B": 235_093_634_560,
    "Qwen/Qwen3.5-27B": 26_895_998_464,
    "Qwen/Qwen3.5-397B-A17B": 396_346_350_336,
    "google/gemma-2-2b": 2_614_341_888,
    "google/gemma-3-27b": 27_009_346_304,
    "microsoft/Phi-3-mini-128k": 3_821_079_552,
    "zai-org/glm-4-9b": 9_399_951_360,
    "zai-org/GLM-5": 743_911_199_232,
    "deepseek-ai/DeepSeek-R1": 671_026_404_352,
    "deepseek-ai/DeepSeek-V3.2": 671_877_929_216,
    "moonshotai/Kimi-K2.5": 1_026_408_209_408,
    "MiniMaxAI/MiniMax-M2.5": 228_689_748_992,
    "openai/gpt-oss-120b": 116_829_156_672,
    "openai-community/gpt2": 124_439_808,
    "EleutherAI/gpt-neox-20b": 20_554_567_680,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name):
    assert load_architecture(name).parameters() == PARAMETERS[name]


def test_active_parameters_count_the_chosen_experts():
    skipped = 32 * 6 * 3 * 4096 * 14336
    assert load_architecture("Mixtral-8x7B").parameters(active=True) == 46_702_792_704 - skipped


def test_half_of_gpt_oss_keeps_128_tokens_and_head_dim_is_read(cli):
    facts = cli("inspect openai/gpt-oss-120b --seq-len 65536 --kv-cache fp8 --json").json
    assert facts["kv_cache_bytes"] == 18 * 2 * 8 * 64 * (65536 + 128)
    assert round(facts["kv_cache_bytes"] / 2**30, 2) == 1.13


def test_the_cache_is_replicated_beyond_the_kv_heads_and_for_latent_attention():
    qwen, deepseek = load_architecture("Qwen3-235B-A22B"), load_architecture("DeepSeek-R1")
    assert qwen.cache_bytes(1, 2, tp=4) == qwen.cache_bytes(1, 2, tp=16) == 94 * 2 * 128 * 2
    assert deepseek.cache_bytes(1, 2, tp=1) == deepseek.cache_bytes(1, 2, tp=8) == 61 * 576 * 2


def test_absent_keys_take_the_familys_defaults_and_null_means_none():
    def window(**keys):
        return (
            build_architecture(TINY | {"model_type": "mistral", "num_key_value_heads": 2} | keys, "m")
            .layers[0][0]
            .mixer.window
        )

    assert (window(), window(sliding_window=None)) == (4096, None)
    text = {"model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 12, "intermediate_size": 96}
    gemma = build_architecture({"model_type": "gemma3", "text_config": text}, "g")
    assert (gemma.vocabulary, gemma.tied_embeddings) == (262208, True)
    assert [(layer.mixer.window, count) for layer, count in gemma.layers] == [(4096, 10), (None, 2)]


def test_an_unfamiliar_decoder_says_what_was_assumed():
    model = build_architecture(TINY | {"model_type": "novel"}, "n")
    assert model.parameters() == 2 * 100 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 96 + 2 * 64) + 64
    assert "'novel' is not a known family" in model.assumptions[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "jamba", "mamba_d_state": 16}, "'jamba' has state-space"),
        ({"model_type": "novel", "layer_types": ["conv", "full_attention"]}, "'conv' layers"),
        ({"model_type": "bert"}, "is an encoder"),
        ({"model_type": "llama", "hidden_size": None}, "lacks 'hidden_size'"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "from 1 to 4,096"),
        ({"model_type": "llama", "num_key_value_heads": 3}, "do not divide"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(keys, message):
    with pytest.raises(InputError, match=message):
        build_architecture(TINY | keys, "config.json")


@given(
    name=st.sampled_from(sorted(builtin_configs())),
    data=st.data(),
    value=st.sampled_from([None, -1, 0, 1.5, "many", [], [1], {}, {"a": 1}, True, 10**30, float("nan")]),
)
def test_any_broken_key_is_survived_or_named(name, data, value):
    config = builtin_configs()[name]
    key = data.draw(st.sampled_from([*sorted(config), "layer_types", "rope_scaling", "text_config"]))
    try:
        assert build_architecture(config | {key: value}, "config.json").parameters() > 0
    except InputError as error:
        assert str(error).startswith("config.json: ")


def test_a_hub_id_downloads_only_its_config(tmp_path, monkeypatch):
    folder = tmp_path / "someone" / "tiny" / "resolve" / "main"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "llama"}))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        try:
            assert load_architecture("someone/tiny").hidden == 64
            with pytest.raises(InputError, match=r"Did you mean 'Qwen/Qwen3-32B'.*404"):
                load_architecture("Qwen/Qwen3-32C")
        finally:
            server.shutdown()
