"""`opcost collect`: really on the CPU, and against PyTorch's own shape checks for what needs a GPU."""

import json
import signal
import time
from datetime import timedelta

import pandas as pd
import pytest

from opcost.collect.shapes import Job, plan_jobs
from opcost.collect.store import Measurement, RowStore
from opcost.context import open_context
from opcost.errors import InputError
from opcost.features.ops.attention import FULL_WINDOW
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import TableDefaults, read_op_table

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402

from opcost.collect import attention, collectives, kernels  # noqa: E402
from opcost.collect.collectives import collective_jobs, time_collectives  # noqa: E402
from opcost.collect.device import Device  # noqa: E402
from opcost.collect.run import Collector  # noqa: E402
from opcost.collect.shapes import PlannedJob  # noqa: E402
from opcost.collect.spec import above_measurement  # noqa: E402
from opcost.collect.timing import copies_past_cache, sample_until_stable  # noqa: E402

CPU = Device(torch.device("cpu"))
TINY = {
    "model_type": "mixtral",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
}


def gemm(m, n, k, dtype="bf16"):
    return Job("gemm", (("gemm_dtype", dtype), ("launch", "graph")), (("m", m), ("n", n), ("k", k)))


def heads(window=FULL_WINDOW):
    return ("num_heads", 4), ("num_key_value_heads", 2), ("head_dim", 16), ("window", int(window))


def prefill(new, cached, window=FULL_WINDOW):
    labels = (("kv_cache_dtype", "bf16"), ("attn_dtype", "bf16"))
    return Job("context_attention", labels, (("batch_size", 1), ("isl", new), *heads(window), ("prefix", cached)))


def decode(length, window=FULL_WINDOW):
    labels = (("kv_cache_dtype", "bf16"),)
    return Job("generation_attention", labels, (("batch_size", 1), ("kv_len", length), *heads(window)))


@pytest.fixture
def one_thread():
    """On a busy machine, threads wait for one another at every op."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_a_short_collection_is_fitted_as_it_is_and_resumes(cli, tmp_path, one_thread):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    command = "collect --device cpu --model tiny.json --out rows --json --minutes"
    first = cli(command, "0.06").json
    before = {path.name: path.read_text() for path in (tmp_path / "rows").glob("*.csv")}
    assert sum(table["rows"] for table in first["timed"]) == sum(text.count("\n") - 1 for text in before.values()) > 0

    second = cli(command, "0.02").json
    assert second["skipped"]["timed by an earlier run"] == sum(table["rows"] for table in first["timed"])
    for name, text in before.items():
        assert (tmp_path / "rows" / name).read_text().startswith(text)
        assert not pd.read_csv(tmp_path / "rows" / name).iloc[:, 4:-3].duplicated().any()

    fitted = cli(first["next"].removeprefix("opcost "), "--json").json
    assert {table["gpu"] for table in fitted["tables"]} == {"cpu"}
    step = cli("estimate step tiny.json --gpu cpu --input-len 64 --predictor rows_predictor --json").json
    assert step["prefill_ms"] > 0


def test_a_dry_run_writes_shapes_that_estimate_ops_reads_and_never_replaces_filled_ones(cli, tmp_path):
    command = "collect --gpu h100 --model Qwen/Qwen3-8B --dtype bf16 --minutes 0.1 --dry-run --out plan"
    assert 30 < cli(command, "--json").json["shapes"] < 120
    shapes = pd.read_csv(tmp_path / "plan" / "gemm_shapes.csv")
    assert set(zip(shapes.n, shapes.k, strict=True)) == {
        *((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (151936, 4096)),
        *set(zip(shapes.n, shapes.k, strict=True)) & {(12288, 4096), (4096, 6144), (75968, 4096), (3072, 4096)},
    }
    assert cli("estimate ops plan/generation_attention_shapes.csv").code == 0
    assert find_gpu(tmp_path / "plan" / "gpu.yaml") == find_gpu("h100")
    shapes.assign(latency_ms=0.1).to_csv(tmp_path / "plan" / "gemm_shapes.csv", index=False)
    cli(command).assert_refused("has been filled in")
    cli(command.replace("h100", "l4")).assert_refused("holds rows of h100_sxm")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device banana", "unknown device 'banana'"),
        ("--device cpu --minutes 0", "minutes"),
        ("--device cpu --dtype fp9", "fp9"),
        ("--device cpu --dtype mxfp4", "no mxfp4 GEMM"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(cli, tmp_path, flags, message):
    cli("collect --out rows", flags).assert_refused(message)
    assert not (tmp_path / "rows").exists()


def test_shapes_come_by_their_share_of_a_step_and_spread_out_before_they_fill_in():
    context = open_context()
    planned = plan_jobs(context.bank, find_gpu("h100"), [context.architecture("Qwen/Qwen3-8B")], [], ["bf16"])
    gemms = [each.job for each in planned if each.job.op == "gemm"]
    geometries = [(job["n"], job["k"]) for job in gemms]
    assert geometries.index((24576, 4096)) < geometries.index((4096, 4096))
    first_sizes = sorted([job["m"] for job in gemms if job["n"] == 24576][:3])
    assert first_sizes[1] >= 4 * first_sizes[0]
    assert first_sizes[2] >= 4 * first_sizes[1]
    assert any(each.job.op == "context_attention" and each.job["prefix"] for each in planned)


def test_rows_read_back_as_the_shapes_that_were_timed_even_after_a_kill(tmp_path):
    jobs = [decode(100, window=32), prefill(8, 24), gemm(3, 64, 128)]
    store = RowStore(tmp_path, find_gpu("l4"))
    for job in jobs:
        store.add(job, Measurement(latency_ms=0.5, spread_pct=1, timer="clock", kernel="any"))
    with (tmp_path / "gemm.csv").open("a") as file:
        file.write("l4,,,any,gemm,bf16,graph,5,64,128,0.")
    resumed = RowStore(tmp_path, find_gpu("l4"))
    assert [job in resumed for job in (*jobs, gemm(5, 64, 128))] == [True, True, True, False]
    for job in jobs:
        rows = read_op_table(tmp_path / f"{job.op}.csv", TableDefaults()).parts[0].rows
        assert rows[[name for name, _ in job.numbers]].to_dict("records") == [dict(job.numbers)]


def test_someone_elses_table_is_left_alone(tmp_path):
    (tmp_path / "gemm.csv").write_text("m,n,k,latency\n1,2,3,4")
    with pytest.raises(InputError, match="did not write this table"):
        assert gemm(1, 2, 3) in RowStore(tmp_path, find_gpu("l4"))
    assert (tmp_path / "gemm.csv").read_text() == "m,n,k,latency\n1,2,3,4"


def test_shapes_beyond_the_memory_or_the_budget_are_skipped(tmp_path):
    gpu = find_gpu("l4")
    collector = Collector(CPU, gpu, RowStore(tmp_path, gpu), 600, time.monotonic() + 600)
    collector.run(
        [PlannedJob(gemm(1, 2**20, 2**20), 1), PlannedJob(gemm(64, 64, 64), 1e6), PlannedJob(gemm(2, 64, 64), 1)]
    )
    assert +collector.tally.skipped == {"too large for the memory": 1, "too slow for the budget": 1}
    assert pd.read_csv(tmp_path / "gemm.csv").m.tolist() == [2]


def test_a_probed_peak_rises_above_a_row_that_beat_it():
    gpu = find_gpu("l4")
    # 2 x 1000^3 FLOPs in 0.01 ms are 200 TFLOP/s.
    assert above_measurement(gpu, gemm(1000, 1000, 1000), 0.01).bf16_tflops == 1.2 * 200
    assert above_measurement(gpu, gemm(1000, 1000, 1000), 1.0) == gpu


def test_samples_repeat_until_they_agree_and_operands_outgrow_the_cache():
    never = time.monotonic() + 1000
    assert len(sample_until_stable(iter([1.0] * 9).__next__, never)) == 3
    assert len(sample_until_stable(iter([3.0, 2.0, *[1.0] * 20]).__next__, never)) == 9
    assert len(sample_until_stable(iter([3.0, 2.0]).__next__, time.monotonic() - 1)) == 1
    assert copies_past_cache(CPU.cache_bytes / 4, CPU) == 8


@pytest.mark.parametrize(
    ("job", "seen_keys"),
    [(prefill(3, 0), [(0, 1), (0, 2), (0, 3)]), (prefill(2, 4), [(0, 5), (0, 6)]), (decode(9, window=4), [(5, 9)])],
)
def test_attention_reads_the_keys_that_the_row_claims(monkeypatch, job, seen_keys):
    (kernel,) = attention.attention_kernels(job, CPU)
    operands = attention._heads(job, CPU)
    operands.queries.mul_(0.1)  # so that every visible key counts
    monkeypatch.setattr(attention, "_heads", lambda *_: operands)
    output = kernel.prepare(job, CPU)()
    for position, (start, end) in enumerate(seen_keys):
        query = operands.queries[0, position, 3].float()
        keys, values = (part[0, start:end, 1].float() for part in (operands.keys, operands.values))
        assert output[0, 3, position].tolist() == pytest.approx(
            ((keys @ query / 4).softmax(0) @ values).tolist(), abs=0.03
        )


def test_the_grouped_experts_equal_a_loop_over_tokens():
    sizes = {"num_tokens": 5, "hidden_size": 32, "inter_size": 32, "topk": 2, "num_experts": 4, "moe_tp_size": 2}
    job = Job("moe", (("moe_dtype", "bf16"),), (*sizes.items(), ("matrices", 3)))
    (kernel,) = kernels.expert_kernels(job, CPU)
    layer = kernels._experts(job, CPU)
    expected = torch.zeros(5, 32)
    for token, (weights, experts) in enumerate(zip(*layer.route(), strict=True)):
        for weight, expert in zip(weights, experts, strict=True):
            gate, up = (layer.up[expert].float() @ layer.tokens[token].float()).chunk(2)
            expected[token] += weight * (layer.down[expert].float() @ (torch.nn.functional.silu(gate) * up))
    assert (kernel.prepare(job, CPU)() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("dtype", kernels.GEMM_KERNELS)
def test_pytorchs_own_checks_for_cuda_accept_each_gemm(dtype):
    """Fake tensors run the checks of shapes and dtypes, and no kernel."""
    with FakeTensorMode():
        output = kernels.GEMM_KERNELS[dtype].prepare(gemm(48, 256, 640, dtype), Device(torch.device("meta")))()
    assert output.shape == (48, 256)


def test_fallback_rows_do_not_answer_for_an_engine(cli, tmp_path):
    slow = pd.DataFrame({"m": [1, 8, 64, 512], "n": 4096, "k": 4096, "latency": [0.3, 0.3, 0.3, 0.6]})
    slow.to_csv(tmp_path / "gemm.csv", index=False)
    flags = "--gpu rtx_5090 --dtype bf16"
    assert cli("fit gemm.csv --base default --engine pytorch --out mine", flags).code == 0
    cli("estimate ops gemm.csv --engine vllm --out before.csv", flags)
    cli("estimate ops gemm.csv --engine vllm --out after.csv --predictor mine", flags)
    assert (tmp_path / "before.csv").read_text() == (tmp_path / "after.csv").read_text()


def test_two_processes_time_every_collective_with_no_deprecated_call(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error:`torch.distributed:FutureWarning")
    jobs = [job for job in collective_jobs(2) if job["message_size"] == 2**12]
    time_collectives(jobs, "cpu", RowStore(tmp_path, find_gpu("l4")), seconds=600)
    rows = read_op_table(tmp_path / "nccl.csv", TableDefaults()).parts[0].rows
    assert rows.collective.tolist() == ["all_reduce", "all_gather", "reduce_scatter", "alltoall"]
    assert (rows.latency_ms > 0).all()


def test_collectives_that_never_end_are_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(collectives, "_STALL", timedelta(0))
    store = RowStore(tmp_path, find_gpu("l4"))
    processes = set()
    monkeypatch.setattr(
        torch.multiprocessing.ProcessContext, "join", lambda group, **_: processes.update(group.processes)
    )
    with pytest.raises(TimeoutError):
        time_collectives(collective_jobs(2), "cpu", store, seconds=0)
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 2
