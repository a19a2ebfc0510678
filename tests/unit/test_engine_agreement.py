"""What the real engines resolve or refuse, kept so that it is checked without them. `make contracts` asks them."""

import json
import shlex
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from opcost import DoesNotFitError, InputError
from opcost.architectures.loading import load_architecture
from opcost.engines.deployment import Deployment
from opcost.engines.placing import place_model
from opcost.files.gpu_specs import find_gpu
from opcost.spec.deployment import EngineSpec, PlacementSpec

FEW = {"requests": 30, "output_len": 8}
DRAFTS = {"draft_tokens": 2, "accepted_length": 2}
ONE_GPU = {"gpu": "h100", "max_gpus": 1}


def value(command, flag):
    words = shlex.split(command)
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("flags", "release"),
    [
        ("--gpu h100 --engine vllm", "vLLM 0.31"),
        ("--gpu h100 --engine sglang", "SGLang 0.5.20"),
        ("--gpu h100 --engine sglang --engine-version v1.0.1", "SGLang 1.0.1"),
        ("--gpu v100 --engine vllm", "vLLM 0.19.1"),
    ],
)
def test_a_plan_names_the_one_release_that_it_prices_and_launches(cli, flags, release):
    assert f"Launch with {release}," in cli("plan serving Qwen3-8B --max-gpus 1", flags).out


@pytest.mark.parametrize(
    ("flags", "reserve_mib"),
    [
        # 512 MiB, 1.5 a token of the chunk, 128 a GPU, 2 a sequence of the largest graph, and 8 a prefill graph.
        ({}, 512 + 1.5 * 8192 + 128 + 2 * 256 + 8 * 58),
        ({"max_seqs": 1024}, 512 + 1.5 * 8192 + 128 + 2 * 256 + 8 * 58),
        ({"max_seqs": 1024, "engine_version": "1.0.1"}, 512 + 1.5 * 8192 + 128 + 2 * 1024 + 8 * 58),
        ({"token_budget": 16384}, 512 + 1.5 * 16384 + 128 + 2 * 256 + 8 * 74),
    ],
)
def test_sglangs_fraction_keeps_room_for_its_chunk_and_its_graphs(shipped, flags, reserve_mib):
    expected = round(1 - reserve_mib / (79.2 * 1024), 3)
    assert shipped.serving("Qwen3-8B", gpu="h100", engine="sglang", **flags).inputs["memory_fraction"] == expected
    plan = shipped.plan_serving("Qwen3-8B", **ONE_GPU, engine="sglang", concurrency=8, **flags)
    assert float(value(plan.commands[0], "--mem-fraction-static")) == expected


@pytest.mark.parametrize(("version", "chunk"), [("0.5.19", 2048), ("", 4096)])
def test_sglangs_chunk_on_a_24_gb_card_doubled(shipped, version, chunk):
    estimate = shipped.serving("Qwen3-4B", gpu="rtx_4090", engine="sglang", engine_version=version)
    assert estimate.inputs["token_budget"] == chunk


def test_aiter_takes_its_share_of_the_fraction_where_the_context_is_long(shipped):
    flags = {"gpu": "mi300x", "engine": "sglang"}
    assert shipped.serving("Llama-3.1-70B", **flags).kv_cache_tokens == pytest.approx(30_113, rel=0.01)

    def pool_per_fraction_gb(model):
        low, high = (shipped.serving(model, **flags, memory_fraction=each).cache_pool_gb for each in (0.5, 0.6))
        return 10 * (high - low)

    assert pool_per_fraction_gb("Llama-3.1-8B") / pool_per_fraction_gb("gemma-2-9b") == pytest.approx(0.85)


def test_aiter_counts_latent_heads_over_all_dp_attention_ranks(shipped):
    flags = {"model": "DeepSeek-V3", "gpu": "mi355x", "engine": "sglang"}
    notes = (shipped.serving(**flags, attention_dp=ranks, ep=ranks).notes for ranks in (4, 8))
    assert [any("for AITER" in note for note in each) for each in notes] == [False, True]


def test_only_a_replica_of_a_new_vllm_takes_all_free_memory(shipped):
    flags = {"model": "Qwen3-32B", "gpu": "h100", "engine": "vllm", "engine_version": "0.36", "max_seqs": 64}
    assert shipped.serving(**flags).kv_cache_tokens == pytest.approx(59_417, rel=0.02)
    assert shipped.simulate(**flags, **FEW, prefill_workers=1).kv_cache_tokens == pytest.approx(39_953, rel=0.02)
    plan = shipped.plan_serving(**flags, tp=1, pp=1, mode="disaggregated", input_len=4000, output_len=2000)
    assert plan.workers[1].kv_cache_tokens == pytest.approx(39_953, rel=0.02)
    assert plan.best[0]["decode_batch"] == 39_953 // 6000


def test_sglang_runs_48_requests_under_speculation(shipped):
    flags = {"model": "Qwen3-8B", "gpu": "h100", "engine": "sglang", "draft_method": "eagle", **DRAFTS, **FEW}
    assert [shipped.simulate(**flags, max_seqs=cap).inputs["max_seqs"] for cap in (None, 200)] == [48, 200]


@pytest.mark.parametrize(
    ("engine", "without", "with_overlap"), [("vllm", "0.33", "0.34"), ("sglang", "0.5.13", "0.5.14")]
)
def test_looking_up_n_grams_no_longer_ends_the_overlap(engine, without, with_overlap):
    def overlaps(version):
        case = PlacementSpec(model="Qwen3-8B", gpu="h100", engine=engine, engine_version=version)
        placement = place_model(load_architecture(case.model), find_gpu(case.gpu), case)
        return Deployment(
            placement, EngineSpec(draft_method="ngram", draft_tokens=2, accepted_length=2)
        ).rules.overlaps_host

    assert (overlaps(without), overlaps(with_overlap)) == (False, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("Qwen3-8B --gpu h100 --draft-method mtp", "no MTP layers in Qwen/Qwen3-8B"),
        ("MiniMax-M2.5 --gpu b200 --tp 2 --draft-method mtp", "no MTP layers"),
        ("Qwen3-30B-A3B --gpu h200 --engine sglang --attention-dp 2 --draft-method ngram", "n-grams with DP attention"),
    ],
)
def test_speculation_that_the_engine_cannot_run_is_refused(cli, flags, cause):
    for command in ("simulate", "plan serving"):
        cli(command, flags, "--draft-tokens 2 --accepted-length 2").assert_refused(cause)


def test_sglang_looks_up_one_chain_of_n_grams(shipped):
    """Its default is a tree, which Blackwell's paged attention refuses."""
    flags = {"gpu": "b200", "engine": "sglang", "max_gpus": 1, "request_rate": 1, "draft_method": "ngram"}
    plan = shipped.plan_serving("Qwen3-8B", **flags, **DRAFTS, **FEW)
    assert value(plan.commands[0], "--speculative-ngram-max-bfs-breadth") == "1"


@pytest.mark.parametrize("model", ["GLM-4.5-Air", "Qwen3-Next-80B-A3B", "Qwen3.5-27B"])
def test_a_model_with_mtp_layers_may_use_them(shipped, model):
    assert shipped.simulate(model, gpu="h200", tp=4, draft_method="mtp", **DRAFTS, **FEW).completed == 30


def test_vllm_is_refused_where_it_would_run_in_fp32_or_has_no_build(shipped):
    for model, gpu in (("gemma-2-9b", "v100"), ("gemma-2-2b", "t4")):
        with pytest.raises(InputError, match="runs this model in fp32"):
            shipped.serving(model, gpu=gpu)
    with pytest.raises(InputError, match=r"not built for v100.* Use vllm 0\.19\.1"):
        shipped.serving("Qwen3-8B", gpu="v100", engine_version="0.20")


@pytest.mark.parametrize("search", [{"max_seqs": 1024}, {"request_rate": 1, "requests": 40}])
def test_a_hybrid_models_cap_stays_within_vllms_blocks(shipped, search):
    """A block holds 400 tokens of the 16 attention layers, in which the states of 16 other layers fit as well."""
    flags = {"model": "Qwen3.5-27B", "gpu": "h100", "engine": "vllm", "memory_fraction": 0.8}
    plan = shipped.plan_serving(**flags, max_gpus=1, **search)
    blocks = plan.workers[0].memory_gb["cache_pool"] * 1e9 / (400 * 16 * 2 * 4 * 256 * 2)
    assert 8 < int(value(plan.commands[0], "--max-num-seqs")) == plan.best[0]["max_seqs"] <= blocks
    assert any("--max-num-seqs of at most" in note for note in shipped.serving(**flags).notes)


def test_workers_on_one_node_share_no_port(shipped):
    """With DP attention, an SGLang worker also takes its port + 233 to + 239."""
    plan = shipped.plan_serving("Qwen3-8B", gpu="h100", engine="sglang", mode="disaggregated", tp=1)
    ports = [int(address.rpartition(":")[2]) for worker in plan.workers for address in worker.addresses]
    taken = [{port, *range(port + 233, port + 240)} for port in ports]
    taken.append({8000, *(int(word) for word in plan.router.split() if word.isdigit())})
    assert len(ports) > 4
    assert not any(one & other for one, other in combinations(taken, 2))


def test_amd_workers_are_placed_with_hips_variable(cli):
    printed = cli("plan serving Qwen3-8B --gpu mi300x --engine vllm --mode disaggregated").out
    assert "HIP_VISIBLE_DEVICES=0 " in printed
    assert "CUDA_VISIBLE_DEVICES" not in printed


def test_the_load_test_has_a_prompt_for_each_prefix(shipped):
    plan = shipped.plan_serving(
        "Qwen3-8B", **ONE_GPU, engine="vllm", request_rate=2, prefix_len=64, prefix_count=1500, **FEW
    )
    assert value(plan.checks[0], "--num-prompts") == value(plan.checks[0], "--prefix-repetition-num-prefixes") == "1500"


@pytest.mark.parametrize(("version", "key"), [("", "max_draft_len"), ("1.1.0", "num_nextn_predict_layers")])
def test_trtllm_is_told_the_drafts_under_its_releases_key(shipped, version, key):
    flags = {"gpu": "h200", "engine": "trtllm", "engine_version": version, "tp": 2, "ep": 1, "max_gpus": 2}
    plan = shipped.plan_serving("GLM-4.5-Air", **flags, request_rate=1, draft_method="mtp", **DRAFTS, **FEW)
    assert yaml.safe_load(plan.config_files["replica.yaml"])["speculative_config"] == {"decoding_type": "MTP", key: 2}


@pytest.mark.parametrize(("model", "layout"), [("Qwen3-30B-A3B", (2, 1)), ("Qwen3-8B", (1, 2))])
def test_vllms_data_parallel_ranks_are_replicas_only_without_experts(cli, model, layout):
    result = {"completed": 8, "max_concurrency": 4, "request_rate": "inf", "mean_ttft_ms": 50, "mean_tpot_ms": 9}
    result |= {"total_input_tokens": 800, "total_output_tokens": 80, "model_id": f"Qwen/{model}"}
    Path("run.json").write_text(json.dumps(result | {"data_parallel_size": 2}))
    (row,) = cli("simulate --runs run.json --gpu h200 --engine vllm --json").json["rows"]
    assert (row.get("attention_dp", 1), row.get("replicas", 1)) == layout


LONG = {"model": "Llama-3.1-8B", "gpu": "h100", "input_len": 30_000, "output_len": 16, "token_budget": 4096}


def test_with_chunks_trtllm_serves_prompts_above_its_budget(shipped):
    with pytest.raises(DoesNotFitError, match="--chunked-prefill"):
        shipped.simulate(**LONG, engine="trtllm", requests=1)
    flags = LONG | {"engine": "trtllm", "chunked_prefill": True}
    simulated, estimated = shipped.simulate(**flags, requests=1), shipped.serving(**flags)
    whole = shipped.serving(**LONG | {"token_budget": None}, engine="trtllm")
    assert simulated.ttft_ms == pytest.approx(estimated.ttft_ms, rel=0.1)
    assert estimated.ttft_ms == pytest.approx(whole.ttft_ms, rel=0.2)
    assert estimated.kv_cache_tokens > whole.kv_cache_tokens


def test_chunks_shorten_the_longest_wait_between_tokens(shipped):
    flags = LONG | {"engine": "trtllm", "token_budget": 30_400, "concurrency": 4, "requests": 12, "output_len_std": 8}
    whole = shipped.simulate(**flags)
    chunked = shipped.simulate(**flags | {"token_budget": 2048}, chunked_prefill=True)
    assert chunked.itl_p99_ms < whole.itl_p99_ms / 5


def test_vllm_serves_recurrent_layers_only_in_chunks(cli):
    cli("estimate serving Qwen3.5-27B --gpu h200 --no-chunked-prefill").assert_refused("needs chunked prefill")


def test_a_prompt_too_large_for_memory_is_told_to_use_chunks(cli):
    command = "estimate serving Llama-3.1-8B --gpu l40s --engine trtllm --input-len 130000"
    cli(command).assert_refused("it fits with --token-budget 8192 --chunked-prefill", code=1)
    assert cli(command, "--token-budget 8192 --chunked-prefill").code == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--engine trtllm --chunked-prefill", "--max_num_tokens 8192 --enable_chunked_prefill"),
        ("--engine trtllm --chunked-prefill --engine-version 1.0", "enable_chunked_prefill: true"),
        # A quarter above the longest request, and the chat template's tokens.
        ("--engine vllm --no-chunked-prefill", "-tokens 21504 --no-enable-chunked-prefill --max-model-len 21504"),
        ("--engine sglang --no-chunked-prefill", "--chunked-prefill-size -1 --max-prefill-tokens 20480"),
    ],
)
def test_a_plan_prints_the_chunking_that_it_priced(cli, flags, words):
    plan = cli("plan serving Qwen3-8B --gpu h200 --max-gpus 1 --input-len 16000 --json", flags).json
    assert words in "\n".join([*plan["commands"], *plan["config_files"].values()])
    assert f" {flags.split()[2]} " in plan["checks"][1]


def test_chunking_is_read_from_a_table_and_from_an_engines_log(cli):
    Path("runs.csv").write_text("Enable_Chunked_Prefill;input_len\nTRUE;9000\nno;9000\n")
    table = cli("estimate serving Qwen3-8B --gpu h100 --engine trtllm --token-budget 4096 --runs runs.csv --json")
    chunked, whole = json.loads(table.out)["rows"]
    assert chunked["ttft_ms"] > 0
    assert "does not chunk prompts" in whole["error"]
    Path("server.log").write_text(
        "TensorRT LLM version: 1.3.0\nLLM Args: enable_chunked_prefill=True, max_num_tokens=512\n"
        "Allocated 50 GiB for max tokens in paged KV cache (400000)\n"
    )
    (row,) = cli("estimate serving Qwen3-8B --gpu h100 --runs server.log --json").json["rows"]
    assert (row["chunked_prefill"], row["token_budget"]) == (True, 512)
