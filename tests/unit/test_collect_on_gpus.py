"""What `opcost collect` chooses on a GPU. The GPU's facts are pretended, and its tensors live on the CPU."""

import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pandas as pd
import pytest

from opcost.collect import session
from opcost.collect.shapes import Job, PlannedJob
from opcost.collect.store import RowStore
from opcost.context import open_context
from opcost.features.ops.attention import FULL_WINDOW
from opcost.files.gpu_specs import find_gpu

torch = pytest.importorskip("torch")

from opcost.collect import attention, collectives, kernels, run, spec, timing  # noqa: E402
from opcost.collect.device import Device, open_device  # noqa: E402

MIB = 2**20
VLLM_FLASH = "vllm.vllm_flash_attn"


@dataclass(frozen=True)
class Pretend(Device):
    sm_version: int = 0  # 0 is an MI300X
    kind = "cuda"
    usable_bytes = 150e9
    _properties = SimpleNamespace(L2_cache_size=4 * MIB)

    @property
    def is_rocm(self):
        return not self.sm_version

    def synchronize(self):
        pass


def gpu(sm_version=0):
    return Pretend(torch.device("cpu"), sm_version=sm_version)


def job(op, labels, **numbers):
    return Job(op, tuple(labels.items()), tuple(numbers.items()))


def gemm(m, n, k, dtype="bf16"):
    return job("gemm", {"gemm_dtype": dtype, "launch": "graph"}, m=m, n=n, k=k)


HEADS = {"num_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def prefill(new, cached=0, window=FULL_WINDOW):
    labels = {"kv_cache_dtype": "bf16", "attn_dtype": "bf16"}
    return job("context_attention", labels, batch_size=2, isl=new, **HEADS, window=int(window), prefix=cached)


def decode(length, window=FULL_WINDOW, dtype="bf16"):
    labels = {"kv_cache_dtype": dtype}
    return job("generation_attention", labels, batch_size=2, kv_len=length, **HEADS, window=int(window))


def experts():
    sizes = {"num_tokens": 1, "hidden_size": 2048, "inter_size": 768, "topk": 8, "num_experts": 128}
    labels = {"moe_dtype": "bf16", "distribution": "power_law_1.01"}
    return job("moe", labels, **sizes, moe_tp_size=1, moe_ep_size=1, matrices=3)


def collector(device, folder):
    described = find_gpu("mi300x")
    return run.Collector(device, described, RowStore(folder, described), 600, time.monotonic() + 600)


@pytest.fixture
def cuda(monkeypatch):
    """Graphs and events. A replay takes 1 ms, and `wait_for_device` fails where a copy to the host would."""
    state = SimpleNamespace(is_capturing=False, sync_mode="default")

    def wait_for_device():
        assert not state.is_capturing
        if state.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    @contextmanager
    def capture(*_, **__):
        state.is_capturing = True
        yield
        state.is_capturing = False

    def nothing(*_):
        return None

    stream = SimpleNamespace(wait_stream=nothing)
    event = SimpleNamespace(record=nothing, synchronize=nothing, elapsed_time=lambda _: 1.0)
    for name, stand_in in {
        "set_sync_debug_mode": lambda mode: setattr(state, "sync_mode", mode),
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": contextmanager(lambda _: (yield)),
        "CUDAGraph": lambda: SimpleNamespace(replay=nothing),
        "graph": capture,
        "Event": lambda **_: event,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    state.wait_for_device = wait_for_device
    return state


@pytest.mark.parametrize(
    ("shape", "read_bytes"),
    [
        (gemm(1, 4096, 4096), 2 * 4096**2),
        (gemm(1, 512, 1024), MIB),
        (experts(), 8 * 3 * 2 * 2048 * 768),
        (decode(2**16, window=2**13), 2 * 2**13 * 2 * 2 * 16 * 2),
    ],
)
def test_what_a_call_reads_is_rotated_past_the_infinity_cache(monkeypatch, tmp_path, shape, read_bytes):
    counted = []
    monkeypatch.setattr(
        run.Collector, "_time", lambda _, __, ___, copies: counted.append(copies) or timing.Timing(1, 0, "graph")
    )
    collector(gpu(), tmp_path)._attempt(PlannedJob(shape, 0.01))
    assert 0.99 * 512 * MIB < counted[0] * read_bytes < 512 * MIB + read_bytes


def test_the_bandwidth_probe_outgrows_the_infinity_cache(monkeypatch):
    monkeypatch.setattr(Pretend, "random", lambda _, count: torch.empty(count, device="meta"))
    monkeypatch.setattr(spec, "time_runs", lambda *_: timing.Timing(1, 0, "graph"))
    # A GiB is read and written in the millisecond.
    assert spec._streamed_gb_s(gpu()) == 2 * 1024 * MIB / 1e6
    assert gpu(90).cache_bytes == 4 * MIB


@pytest.mark.parametrize(
    ("sm_version", "installed", "shape", "expected"),
    [
        (75, (VLLM_FLASH,), prefill(8), ("torch_sdpa", "pytorch")),
        (89, (), prefill(8), ("torch_sdpa_flash", "")),
        (89, (), decode(8), ("torch_sdpa", "pytorch")),
        (89, ("flash_attn",), decode(8), ("flash_attn_2", "")),
        (89, (VLLM_FLASH, "flashinfer"), decode(8), ("vllm_flash_attn_2", "")),
        (89, (VLLM_FLASH, "flashinfer"), decode(8, dtype="fp8"), ("flashinfer", "")),
        (90, ("flash_attn",), prefill(8), ("torch_sdpa", "pytorch")),
        (90, (VLLM_FLASH, "flashinfer"), decode(8), ("vllm_flash_attn_3", "")),
        (90, ("flash_attn_interface", "flashinfer"), decode(8), ("flash_attn_3", "")),
        (90, ("flashinfer",), decode(8), ("flashinfer", "pytorch")),
        (90, (VLLM_FLASH, "flashinfer"), decode(8, dtype="fp8"), ("flashinfer", "pytorch")),
        (103, (VLLM_FLASH, "flashinfer"), decode(8), ("flashinfer", "pytorch")),
        (120, ("flashinfer",), decode(8), ("flashinfer", "")),
        (0, (VLLM_FLASH, "flash_attn"), prefill(8), ("torch_sdpa", "pytorch")),
    ],
)
def test_only_attention_that_engines_run_is_filed_for_them(monkeypatch, sm_version, installed, shape, expected):
    monkeypatch.setattr(attention, "optional_module", lambda name: name in installed)
    best = next(attention.attention_kernels(shape, gpu(sm_version)))
    assert (best.name, best.framework) == expected


@pytest.mark.parametrize(
    ("shape", "new", "every", "window"), [(prefill(5, 30), 5, 35, (-1, -1)), (decode(40, window=8), 1, 40, (7, 0))]
)
def test_vllms_attention_gets_the_shape_in_pages_of_its_own(monkeypatch, shape, new, every, window):
    module = SimpleNamespace(get_scheduler_metadata=dict, flash_attn_varlen_func=lambda *qkv, **named: (*qkv, named))
    monkeypatch.setitem(sys.modules, VLLM_FLASH, module)
    queries, keys, values, named = attention._vllm_flash(3, shape, gpu(90))()
    assert queries.shape == (2 * new, 4, 16)
    assert keys.shape == values.shape == (6, 16, 2, 16)
    assert named["block_table"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (named["cu_seqlens_q"].tolist(), named["seqused_k"].tolist()) == ([0, new, 2 * new], [every, every])
    assert (named["fa_version"], named["causal"], named["window_size"]) == (3, True, window)
    # The kernel trusts that its schedule was made for the same call.
    assert all(named["scheduler_metadata"][key] == named[key] for key in ("num_splits", "window_size", "max_seqlen_k"))


def test_a_kernel_that_waits_for_the_device_is_timed_by_the_clock(cuda):
    assert timing.time_runs([cuda.wait_for_device], gpu(89), time.monotonic()).timer == "clock"
    assert cuda.sync_mode == "default"
    assert timing.time_runs([list], gpu(89), time.monotonic()).timer == "graph"
    assert timing.time_runs([list], gpu(89), time.monotonic(), eager=True).timer == "clock"


@pytest.mark.parametrize(
    ("sm_version", "uses_aiter", "is_vllms"),
    [(80, 0, True), (89, 0, True), (90, 0, False), (100, 0, False), (120, 0, False), (0, 0, True), (0, 1, False)],
)
def test_tritons_experts_are_filed_for_vllm_only_where_it_runs_them(monkeypatch, sm_version, uses_aiter, is_vllms):
    monkeypatch.setattr(kernels, "optional_module", lambda _: SimpleNamespace(__version__="0.36.0"))
    settings = SimpleNamespace(VLLM_ROCM_USE_AITER=uses_aiter, VLLM_ROCM_USE_AITER_MOE=True)
    monkeypatch.setitem(sys.modules, "vllm.envs", settings)
    best = next(kernels.expert_kernels(experts(), gpu(sm_version)))
    assert best.name == "vllm_triton_experts"
    assert (best.framework, best.version) == (("vllm", "0.36.0") if is_vllms else ("pytorch", ""))


def test_by_default_only_gemms_that_answer_for_an_engine_are_planned(monkeypatch, tmp_path):
    planned = []
    monkeypatch.setattr(session, "_open_device", lambda _: gpu(100))
    monkeypatch.setattr(session, "GENERAL_MODELS", ["Qwen/Qwen3-0.6B"])
    monkeypatch.setattr(Pretend, "other_work", lambda _: None)
    monkeypatch.setattr(spec, "runs_dtype", lambda *_: True)
    monkeypatch.setattr(run.Collector, "run", lambda _, jobs: planned.extend(jobs))
    request = session.CollectRequest(out=tmp_path, minutes=10, gpu="b200")
    session.collect(open_context(), request)
    assert {each.job.dtype for each in planned if each.job.op == "gemm"} == {"bf16", "fp8"}
    session.write_dry_run(open_context(), request)
    assert set(pd.read_csv(tmp_path / "gemm_shapes.csv").gemm_dtype) == {"bf16", "fp8"}


@pytest.mark.parametrize(("name", "groups"), [(None, [2, 4]), ("cuda", [2, 4]), ("cuda:0", []), ("cuda:1", [])])
def test_a_numbered_device_leaves_the_others_alone(monkeypatch, tmp_path, name, groups):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    started = []
    monkeypatch.setattr(run, "time_collectives", lambda jobs, *_: started.append(jobs[0]["num_gpus"]))
    collector(open_device(name), tmp_path)._time_collectives()
    assert started == groups


def test_collectives_replay_in_a_graph_without_python(cuda, monkeypatch):
    captured = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: captured.append(cuda.is_capturing))
    measured = collectives._measure(collectives.collective_jobs(2)[0], gpu(90), "nccl")
    assert (measured.timer, measured.latency_ms) == ("graph", pytest.approx(1 / sum(captured)))


@pytest.mark.parametrize(("k", "k_blocks", "read_blocks"), [(11008, 86, 88), (4096, 32, 32)])
def test_block_scales_have_the_strides_that_cuda_checks_and_the_room_that_cublas_reads(
    monkeypatch, k, k_blocks, read_blocks
):
    monkeypatch.setattr(kernels, "_scaled_fp8", lambda _, __, *scales: scales)
    input_scales, weight_scales = kernels._fp8_block(gemm(8, 384, k, "fp8_block"), gpu(90))
    assert (input_scales.shape, input_scales.stride()) == ((8, k_blocks), (1, 8))
    assert (weight_scales.shape, weight_scales.stride()) == ((k_blocks, 3), (1, k_blocks))
    assert weight_scales.untyped_storage().nbytes() == 4 * 3 * read_blocks
