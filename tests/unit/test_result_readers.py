"""Each tool's results, in each layout that it has had, give the same runs."""

import json
import math
import random
import re
from pathlib import Path

import pytest

from opcost import InputError
from opcost.cases.kinds import KINDS
from opcost.cases.tables import measured_columns, parse_cases, read_runs
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import TableDefaults, read_op_table
from opcost.serving.workloads.traces import read_trace

RESULTS = Path(__file__).parents[1] / "fixtures" / "results"
FLAGS = {"model": "Qwen3-8B", "gpu": "h100"}
CLOSED_LOOP = (None, 1, 8)
# (request_rate, burstiness, concurrency)
LOADS = {
    "vllm_console.txt": (3, 0.5, None),
    "sglang_console.txt": CLOSED_LOOP,
    "sglang_1_0.jsonl": CLOSED_LOOP,
    "guidellm_0_3.json": (3, math.inf, None),
    "guidellm_0_8.json": CLOSED_LOOP,
    "guidellm_0_3.csv": (3, 1, None),
    "guidellm_0_8.csv": CLOSED_LOOP,
    "aiperf_0_13.json": (3, 2, None),
    "aiperf_0_2.json": CLOSED_LOOP,
    "aiperf.csv": CLOSED_LOOP,
    "genai_perf.json": (3, math.inf, None),
    "genai_perf.csv": CLOSED_LOOP,
    "llmperf_summary.json": CLOSED_LOOP,
}
TRACES = {
    "own.csv": "arrival_s,input_len,output_len\n0,100,10\n0.5,200,20\n",
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6,90,9\n2023-11-16 18:15:47,80,8\n",
    "mooncake.jsonl": '{"timestamp": 0, "input_length": 600, "output_length": 10, "hash_ids": [0, 1]}\n' * 2,
}


def text_of(name):
    return (RESULTS / name).read_text()


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="simulate", flags=FLAGS):
        kind = KINDS[name]
        path = tmp_path / "result.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        sheet = read_runs(path, flags, kind)
        measured = {name: values.tolist() for name, values in measured_columns(kind, sheet).items()}
        return parse_cases(kind, sheet, flags), measured

    return read_content


@pytest.mark.parametrize("name", LOADS)
def test_each_tool_gives_its_load_and_our_tpot(read, name):
    (case,), measured = read(text_of(name))
    assert (case.request_rate, case.burstiness, case.concurrency) == LOADS[name]
    assert (case.input_len, case.output_len) == (1200, 201)
    figures = [measured[metric][0] for metric in ("ttft_ms", "ttft_p99_ms", "tpot_ms")]
    assert figures == pytest.approx([120.5, 410.7, 12.25])
    # At 3 requests a second, each 2.57 s long, about 8 are in flight too.
    (steady,), measured = read(text_of(name), "serving")
    assert (steady.concurrency, measured["tpot_ms"]) == (8, pytest.approx([12.25]))


def as_markdown(text):
    return re.sub(r"(?m)^(.*): +(\S+)$", r"| **\1** | \2 |", text)


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: f"Here is what I get:\n\n```text\n{text}```\nAny ideas?\n",
        lambda text: "".join(f"2026-03-02T10:00:01Z > \x1b[32m{line}\x1b[0m\n" for line in text.splitlines()),
        lambda text: " ".join(text.split()),
        lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text).replace("1200000", "1.200.000"),
        lambda text: text.replace("1000", "1,000").replace("1200000", "1,200,000"),
        lambda text: text.upper().replace("\n", "\r\n\r\n").encode("utf-16"),
        as_markdown,
    ],
    ids=["fenced", "logged", "one line", "decimal commas", "thousands", "utf-16", "markdown"],
)
def test_a_console_table_reads_however_it_was_pasted(read, paste):
    assert read(paste(text_of("vllm_console.txt"))) == read(text_of("vllm_console.txt"))


def test_each_pasted_table_keeps_its_own_load(read):
    cases, _ = read(text_of("vllm_console.txt") + text_of("sglang_console.txt") + text_of("vllm_console.txt"))
    assert [(case.request_rate, case.concurrency) for case in cases] == [(3, None), (None, 8), (3, None)]


def test_flags_or_the_folder_give_a_load_that_the_file_omits(read, tmp_path):
    (case,), _ = read(text_of("aiperf.csv"), flags=FLAGS | {"request_rate": 3.2})
    assert (case.request_rate, case.concurrency) == (3.2, None)
    path = tmp_path / "qwen-openai-chat-concurrency9" / "profile_export_aiperf.csv"
    path.parent.mkdir()
    path.write_text(text_of("aiperf.csv"))
    assert read_runs(path, FLAGS, KINDS["serving"]).cells.concurrency.tolist() == [9]


def test_aiperfs_printed_table_reads_as_its_csv(read):
    rows = [line.split(",") for line in text_of("aiperf.csv").splitlines()[:10] if line and line != "Metric,Value"]
    printed = "".join("\u2502 " + " \u2502 ".join(row) + " \u2502\n" for row in rows)
    assert read(f"NVIDIA AIPerf | LLM Metrics\n{printed}") == read(text_of("aiperf.csv"))


def test_json_reads_inside_a_markdown_fence(read):
    assert read(f"Results:\n```json\n{text_of('aiperf_0_2.json')}```\n") == read(text_of("aiperf_0_2.json"))


def sglang_result(**server_changes):
    result = json.loads(text_of("sglang_1_0.jsonl"))
    result["server_info"] |= server_changes
    return result


def test_sglang_settings_are_restated_per_dp_rank(read):
    (case,), _ = read(text_of("sglang_1_0.jsonl"), flags={"gpu": "h200"})
    assert (case.engine, case.tp, case.attention_dp, case.ep) == ("sglang", 2, 4, 8)
    assert (case.token_budget, case.max_seqs, case.weights, case.kv_cache) == (2048, 128, "fp8_block", None)
    assert case.input_len_std == pytest.approx(800 / math.sqrt(12))
    (older,), _ = read(json.dumps(sglang_result(attn_dp_size=None, dp_size=4, quantization="awq_marlin")))
    assert (older.tp, older.attention_dp, older.replicas, older.weights) == (2, 4, 1, "int4")


def test_speculation_is_simulated_and_refused_by_the_closed_form(read):
    result = sglang_result(speculative_algorithm="NEXTN", speculative_num_draft_tokens=4) | {"accept_length": 2.6}
    (case,), _ = read(json.dumps(result))
    assert (case.draft_method, case.draft_tokens, case.accepted_length) == ("mtp", 3, 2.6)
    console = text_of("vllm_console.txt") + "Acceptance length: 2.40\nDrafts: 100\nDraft tokens: 500\n"
    (case,), _ = read(console, flags=FLAGS | {"draft_method": "eagle"})
    assert (case.draft_tokens, case.accepted_length) == (5, 2.4)
    with pytest.raises(InputError, match="speculative decoding"):
        read(console, "serving")


@pytest.mark.parametrize("name", ["vllm_startup.log", "sglang_startup.log"])
def test_a_start_up_log_gives_the_settings_and_the_cache(name):
    row = read_runs(RESULTS / name, {"gpu": "h100"}, KINDS["serving"]).cells.iloc[0]
    assert (row.model, row.engine, row.tp, row.memory_fraction) == ("Qwen/Qwen3-8B", name.split("_")[0], 2, 0.85)
    assert row.measured_kv_cache_tokens == 750_000


@pytest.mark.parametrize(
    ("log", "engine", "tokens"),
    [
        ("INFO gpu_executor.py:122] # GPU blocks: 27000, # CPU blocks: 2048\n", "vllm", 432_000),
        (
            "[MemUsageChange] Allocated 1.13 GiB for max tokens in paged KV cache (8256).\n"
            "[MemUsageChange] Allocated 55.00 GiB for max tokens in paged KV cache (400480).\n",
            "trtllm",
            400_480,
        ),
        (text_of("vllm_startup.log") + text_of("vllm_startup.log").replace("750,000", "700,000"), "vllm", 700_000),
    ],
    ids=["blocks", "after profiling", "restarted"],
)
def test_the_cache_that_was_allocated_last_counts(tmp_path, log, engine, tokens):
    (tmp_path / "server.log").write_text(log)
    row = read_runs(tmp_path / "server.log", FLAGS, KINDS["serving"]).cells.iloc[0]
    assert (row.engine, row.measured_kv_cache_tokens) == (engine, tokens)


def test_results_collected_into_a_table_keep_their_added_columns(read):
    header = "model_id;gpu;tp_size;max_concurrency;completed;total_input_tokens;total_output_tokens;mean_tpot_ms"
    (case,), measured = read(f"{header}\nQwen3-8B;h200;2;8;10;12000;2010;12,25\n", flags={})
    assert (case.gpu, case.tp, case.concurrency, case.input_len, measured["tpot_ms"]) == ("h200", 2, 8, 1200, [12.25])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text_of("vllm_console.txt").replace("Total input", "Total"), "client, but it lacks the total of input tokens"),
        (re.sub(r"(Failed requests: +)0", r"\g<1>9000", text_of("vllm_console.txt")), "90% of the requests failed"),
        (text_of("vllm_console.txt").replace("12.25", "12.25    13.50"), "side by side"),
        (text_of("vllm_console.txt").replace("12.25", "12,250"), "decimal comma or a thousands separator"),
        (re.sub(r"(?m)^(Time to|Inter).*\n", "", text_of("aiperf.csv")), "GenAI-Perf, but it lacks .* streaming"),
        (text_of("guidellm_0_8.json").replace("prompt_token", "p"), "GuideLLM, but it lacks the mean prompt_token"),
        (json.dumps(sglang_result(disaggregation_mode="decode")), "disaggregated"),
        ('[{"ttft_s": 0.1, "end_to_end_latency_s": 2}]', "llmperf's list of single requests"),
        ('{"elapsed_time": 9, "total_num_tokens": 10}', "vllm bench throughput"),
        ('{"colour": "red"}', "neither a table of cases nor a result"),
        (text_of("vllm_startup.log").replace("KV cache", ""), "start-up log of vllm, but it lacks"),
    ],
    ids=range(11),
)
def test_an_unusable_file_says_what_it_is_and_what_it_lacks(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def op_rows(tmp_path, text, **defaults):
    (tmp_path / "table.txt").write_text(text)
    return read_op_table(tmp_path / "table.txt", TableDefaults(**defaults)).parts[0].rows


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: re.sub(r"(?m)^0: ", "[1,0]<stdout>:", text),
        lambda text: re.sub(r"(?m)^0: ", "2026-03-02T10:00:01.5Z [0] ", text),
        lambda text: text.replace("   time", "cputime").replace("20.00", " 3.10").replace("80.00", " 3.20"),
        lambda text: text.replace("    root", "").replace("      -1", "").replace("#wrong", "error"),
        lambda text: text.replace("      -1", "      -1box:7:7 [0] NCCL INFO Connected all rings\n0: "),
    ],
    ids=["srun", "mpirun", "timed", "cputime", "no root", "debug"],
)
def test_nccl_tests_reads_under_any_launcher_and_columns(tmp_path, change):
    rows = op_rows(tmp_path, change(text_of("nccl_srun.txt")))
    assert (set(rows.collective), set(rows.num_gpus), rows.message_size.tolist()) == (
        {"all_reduce"},
        {2},
        [2**19, 2**23],
    )
    assert rows.latency_ms.tolist() == pytest.approx([0.02, 0.08], rel=1e-3)


def test_a_table_of_tflops_gives_gemm_times(tmp_path):
    gpu = find_gpu("a100")
    rows = op_rows(tmp_path, text_of("triton_matmul.txt"), gpu=gpu, column="cuBLAS")
    assert (rows.latency_ms.tolist(), set(rows.gemm_dtype)) == (pytest.approx([0.02, 0.08]), {"bf16"})
    bare = text_of("triton_matmul.txt").replace(" (TFLOPS)", "")
    assert op_rows(tmp_path, bare, gpu=gpu, column="triton", unit="TFLOP/s").latency_ms.iloc[0] == pytest.approx(0.025)
    with pytest.raises(InputError, match="does not name its unit; give --unit"):
        op_rows(tmp_path, bare, gpu=gpu, column="cuBLAS")


def damaged(text, chance):
    pieces = re.findall(r"[\d.]+|\w+|\s+|.", text)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(pieces))
        junk = ["", "0", "-1", "1e999", "9" * 400, "null", "[]", "{}", '"x"', "true", "\n", ",", '"', "nan", "\u0663"]
        pieces[place : place + chance.choice([1, 1, 1, 20])] = [chance.choice([*junk, chance.choice(pieces)])]
    return "".join(pieces)


def read_as_users_would(path):
    if path.name in TRACES:
        return read_trace(path)
    if path.name.startswith(("nccl", "triton")):
        column = "cuBLAS" if path.name.startswith("triton") else None
        return read_op_table(path, TableDefaults(gpu=find_gpu("h100"), column=column))
    return [read_runs(path, FLAGS, kind) for kind in (KINDS["serving"], KINDS["simulate"])]


@pytest.mark.parametrize("name", [*sorted(path.name for path in RESULTS.iterdir() if path.suffix != ".md"), *TRACES])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name, rounds=15):
    chance = random.Random(name)
    for attempt in range(rounds):
        path = tmp_path / str(attempt) / name
        path.parent.mkdir()
        path.write_text(damaged(TRACES.get(name) or text_of(name), chance))
        try:
            read_as_users_would(path)
        except InputError as error:
            assert name in str(error)
