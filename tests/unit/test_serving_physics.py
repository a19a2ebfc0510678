import json
import random

import pandas as pd
import pytest

from opcost import DoesNotFitError, InputError
from opcost.architectures.builtin import builtin_configs
from opcost.context import open_context
from opcost.engines.deployment import Deployment
from opcost.serving.forward.tiled_decode import tile_times
from opcost.serving.step.costs import EngineCosts
from opcost.serving.step.table import step_table
from opcost.spec.cases import StepCase

# Weights that every token multiplies, in billions: all but the embedding table, and only the chosen experts.
ACTIVE_BILLIONS = {"Qwen3-8B": 7.56, "Qwen3-14B": 13.98, "Llama-3.1-8B": 7.50, "Qwen3-30B-A3B": 3.03}
WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "fp8_block": 1, "int8": 1, "nvfp4": 0.5, "int4": 0.5}
GLM_AIR = {
    "model_type": "glm4_moe",
    "num_hidden_layers": 46,
    "first_k_dense_replace": 1,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "vocab_size": 151552,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
GPUS = ["a100_sxm", "a100_pcie", "h100_sxm", "h200_sxm", "b200_sxm", "l40s", "rtx_pro_6000_server", "gb300"]


@pytest.fixture(scope="module")
def context():
    return open_context()


def sampled_cases(count):
    rng = random.Random(0)
    for _ in range(count):
        case = {
            "model": rng.choice(list(ACTIVE_BILLIONS)),
            "gpu": rng.choice(GPUS),
            "engine": rng.choice(["vllm", "sglang", "trtllm"]),
            "tp": 2,
            "concurrency": rng.choice([1, 8, 32]),
            "input_len": rng.choice([200, 4000]),
        }
        yield case, {"weights": rng.choice(list(WEIGHT_BYTES)[1:]), "kv_cache": rng.choice(["bf16", "fp8"])}


def test_no_range_is_below_physics_and_no_narrow_format_is_slow_in_silence(shipped, context):
    compared = 0
    for case, narrow_formats in sampled_cases(12):
        try:
            wide = shipped.serving(**case, weights="bf16", kv_cache="bf16")
            narrow = shipped.serving(**case, **narrow_formats)
        except (InputError, DoesNotFitError):
            continue
        compared += 1
        gpu = context.gpu(case["gpu"])
        weights = 1e9 * ACTIVE_BILLIONS[case["model"]] / case["tp"]
        for estimate in (wide, narrow):
            reading_ms = weights * WEIGHT_BYTES[estimate.inputs["weights"]] / (1e6 * gpu.mem_bw_gb_s)
            assert reading_ms < estimate.ranges["tpot_ms"].low <= estimate.tpot_ms, case
        # Only a prompt's last token meets the output head, which is at most a ninth of these weights.
        multiplying_ms = 2 * 0.89 * weights * case["input_len"] / (1e9 * gpu.bf16_tflops)
        assert multiplying_ms < wide.ranges["ttft_ms"].low <= wide.ttft_ms, case
        if narrow.tpot_ms > 1.5 * wide.tpot_ms or narrow.ttft_ms > 1.5 * wide.ttft_ms:
            assert any("slower than in bf16" in note for note in narrow.notes), (case, narrow_formats)
    assert compared >= 10


def test_weight_only_prefill_is_slower_than_bf16_and_says_so(shipped):
    wide, narrow = (shipped.step("Llama-3.1-8B", gpu="h100", weights=name, input_len=512) for name in ("bf16", "int4"))
    assert narrow.prefill_ms > 1.1 * wide.prefill_ms
    assert [note for note in narrow.notes if "slower than in bf16" in note]
    assert not wide.notes


def test_ranges_on_unmeasured_gpus_stop_at_the_data_sheet(shipped):
    # 31.2e9 weights at 4.16 bits and a 1.56 GB head, at 300 GB/s; 13.2e9 weights x 4,000 tokens at 312 TFLOP/s.
    small = shipped.serving("Qwen3-32B", gpu="l4", weights="int4", memory_fraction=0.99, max_seqs=4)
    assert small.ranges["tpot_ms"].low > 59
    assert small.ranges["tokens_per_s_per_user"].high < 1000 / 59
    assert shipped.serving("Qwen3-14B", gpu="a100_pcie", input_len=4000).ranges["ttft_ms"].low > 340


def test_one_releases_slow_fp8_experts_answer_only_for_that_release(shipped):
    def mixtral(**flags):
        return shipped.serving("Mixtral-8x7B", gpu="h200", tp=2, concurrency=32, **flags)

    assert mixtral(weights="fp8").tpot_ms < mixtral().tpot_ms
    assert mixtral(weights="fp8", engine_version="0.19.0").tpot_ms < mixtral().tpot_ms
    assert any("times slower" in note for note in mixtral(weights="fp8", engine_version="0.24.0").notes)


def test_four_bit_experts_under_load_match_published_runs(shipped, tmp_path):
    gpt_oss = shipped.serving(
        "gpt-oss-120b", gpu="h200", engine="sglang", tp=2, concurrency=43, input_len=128, output_len=682
    )
    assert gpt_oss.ranges["tpot_ms"].low < 10.7 < gpt_oss.ranges["tpot_ms"].high
    config = tmp_path / "config.json"
    config.write_text(json.dumps(GLM_AIR))
    glm = shipped.serving(
        config, gpu="h200", weights="int4", kv_cache="fp8", concurrency=256, input_len=1000, output_len=1000
    )
    assert glm.tpot_ms == pytest.approx(85.75, rel=0.2)


@pytest.mark.parametrize(
    ("flags", "part", "cause"),
    [
        ({"model": "gpt-oss-120b", "gpu": "h200", "engine": "sglang"}, "experts", "vLLM's table"),
        ({"model": "Qwen3-30B-A3B", "gpu": "b200", "engine": "trtllm", "weights": "nvfp4"}, "experts", "SGLang's"),
        ({"model": "Qwen3-30B-A3B", "gpu": "h200", "engine_version": "0.19.0"}, "experts", "a newer table"),
        ({"model": "DeepSeek-R1", "gpu": "h200", "engine": "sglang", "tp": 8, "kv_cache": "fp8"}, "attention", "bf16"),
    ],
)
def test_a_borrowed_table_is_never_measured_and_is_named(shipped, flags, part, cause):
    step = shipped.step(**flags)
    assert {each.basis for each in step.breakdown if (each.phase, each.name) == ("decode", part)} == {"transferred"}
    assert any(cause in note for note in step.notes)


def test_an_old_release_reduces_with_the_kernels_of_its_day(shipped):
    def reducing_ms(version, name):
        step = shipped.step("MiniMax-M2.5", gpu="b200", engine="sglang", engine_version=version, tp=8, ep=8)
        return sum(part.ms for part in step.breakdown if (part.phase, part.name) == ("decode", name))

    assert reducing_ms("0.5.8", "all_reduce") == reducing_ms("0.5.9", "all_reduce") > reducing_ms("", "all_reduce")
    assert reducing_ms("0.5.8", "qk_norm_all_reduce") > 2 * reducing_ms("0.5.9", "qk_norm_all_reduce")


def test_an_unknown_version_is_told_which_tables_answer(shipped):
    notes = shipped.serving("Llama-3.1-8B", gpu="h100", engine_version="banana").notes
    assert any("banana has no table, kernel times come from version 0." in note for note in notes)


def test_only_flash_attention_2_pads_decodes_beside_a_prompt(context):
    def tiled_ms(**flags):
        return tile_times(context.placement(StepCase(model="Llama-3.1-8B", **flags))).shared_ms

    # 64 rows x 32 layers x 32 heads x 128 wide x 4 FLOPs, on 108 SMs at 1.1 TFLOP/s.
    assert tiled_ms(gpu="a100") == pytest.approx(2.824e-4, rel=1e-3)
    assert tiled_ms(gpu="h100") == tiled_ms(gpu="a100", engine="sglang") == tiled_ms(gpu="a100", kv_cache="fp8") == 0


def test_chunks_on_a_cache_match_the_rtx_4090s_measured_attention(context, root):
    rows = pd.read_csv(root / "data" / "contributed" / "rtx_4090_vllm_context_attention.csv")
    rows = rows[(rows.step > 0) & (rows.batch_size == 1)]
    placement = context.placement(StepCase(model="Llama-3.1-8B", gpu="rtx_4090"))
    table = step_table(context.curve_cache, placement, EngineCosts(), Deployment(placement).rules)
    predicted_ms = [table.prefill_attention_ms([chunk]) for chunk in zip(rows.isl, rows.step, strict=True)]
    errors = (predicted_ms / (32 * rows.latency_us / 1000) - 1).abs()
    assert errors.mean() < 0.15
    assert errors[(rows.isl <= 64) & (rows.step >= 4096)].max() < 0.3


def test_a_window_makes_prefill_attention_cheaper_on_every_engine(shipped):
    for engine in ("vllm", "sglang", "trtllm"):
        step = shipped.step("gemma-3-27b", gpu="h200", engine=engine, input_len=8000)
        times_ms = {part.name: part.ms for part in step.breakdown if part.phase == "prefill"}
        assert times_ms["windowed_attention"] / 52 < times_ms["attention"] / 10


def test_a_pipeline_is_no_faster_than_its_stages_hosts(shipped):
    """Each stage's host prepares the batch in turn, which takes longer than a small model's layers."""
    one, eight = (shipped.serving("Qwen3-0.6B", gpu="h100", pp=pp, concurrency=1).tpot_ms for pp in (1, 8))
    assert eight > 2 * one


def test_vllm_keeps_a_pipelines_sequences_in_one_batch_and_sglang_divides_them(shipped):
    load = {"gpu": "h100", "pp": 4, "input_len": 6000, "output_len": 2000}

    def slowing(answer, engine):
        few, many = (
            answer("Llama-3.1-8B", **load, engine=engine, concurrency=each, requests=each) for each in (16, 64)
        )
        return many.tpot_ms - few.tpot_ms

    # 48 more sequences read 44 GB more of cache in a step: 13 ms at the H100's peak, or a quarter of that.
    for answer in (shipped.serving, shipped.simulate):
        assert 13 < slowing(answer, "vllm") < 22
        assert 13 / 4 < slowing(answer, "sglang") < 8


def test_links_by_pcie_widen_the_range_of_a_layout_that_depends_on_them(shipped):
    """One host with eight L40S took 25.7 ms."""
    one_client = {"gpu": "l40s", "input_len": 1000, "output_len": 1000, "concurrency": 1}
    spread = shipped.serving("Qwen/Qwen3-235B-A22B", weights="fp8_block", tp=8, ep=8, **one_client)
    assert spread.ranges["tpot_ms"].low < 25.7 < spread.ranges["tpot_ms"].high
    alone = shipped.serving("Qwen/Qwen3-8B", **one_client)
    assert alone.ranges["tpot_ms"].high < 1.3 * alone.tpot_ms


def test_a_checkpoint_with_weight_only_experts_runs_faster_on_a_consumer_card(shipped, tmp_path):
    """NVIDIA's Qwen3.6-35B-A3B-NVFP4 took 3.89 ms on an RTX 5090."""
    formats = {
        "self_attn": "FP8",
        "linear_attn": "FP8",
        "mlp.experts": "W4A16_NVFP4",
        "mlp.shared_expert": "W4A16_NVFP4",
    }
    layers = {f"model.layers.*.{name}": {"quant_algo": algorithm} for name, algorithm in formats.items()}
    layers["lm_head"] = {"quant_algo": "W4A16_NVFP4"}
    config = dict(builtin_configs()["Qwen/Qwen3.5-35B-A3B"])
    config["quantization_config"] = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    answer = shipped.serving(tmp_path, gpu="rtx_5090", input_len=1000, output_len=1000, concurrency=1)
    assert answer.ranges["tpot_ms"].low < 3.89 < answer.tpot_ms < 4.7
