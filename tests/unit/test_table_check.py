"""Tables that contradict their neighbours."""

from dataclasses import replace

import numpy as np
import pytest

from opcost.features.ops import OPS
from opcost.files.gpu_specs import find_gpu
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime, StoredTable
from opcost.models.export import SHIPPED, Export, read_export
from opcost.models.model_files import table_model_to_bytes
from opcost.models.ranges import Basis
from opcost.models.table_check import with_table_check

H100 = find_gpu("h100")
OP = OPS["generation_attention"]
SIZES = {"batch_size": 8, "kv_len": 4096, "num_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "window": 2**26}


def ask(export, dtype="fp8", gpu=H100, engine="vllm", version=""):
    shape = {"kv_cache_dtype": dtype, **{name: np.array([float(size)]) for name, size in SIZES.items()}}
    bank = OpBank(export)
    runtime = Runtime(gpu, engine, version)
    return bank.predict(OP, runtime, shape), bank.notes(OP, runtime, shape)


@pytest.fixture(scope="module")
def versions():
    """Copies of one real table as several versions, with their fp8 rows scaled as asked."""
    shipped = read_export(SHIPPED)
    entries = [e for e in shipped.entries if (e.op, e.gpu, e.engine) == (OP.name, H100.name, "vllm")]
    entry = max(entries, key=lambda entry: entry.rows)
    model = OpBank(shipped).model(entry)
    is_fp8 = np.array([regime.labels["kv_cache_dtype"] == "fp8" for regime in model.coverage.regimes])

    def build(*factors):
        tables = []
        for number, factor in enumerate(factors, start=1):
            parameters = model.base_parameters.copy()
            parameters[is_fp8, :-1] += np.log(factor)
            content = table_model_to_bytes(replace(model, base_parameters=parameters, trees=None))
            tables.append(StoredTable(replace(entry, version=f"{number}.0"), H100, content))
        return with_table_check(Export().with_tables(tables))

    return build


def flagged(export):
    return {entry.version: entry.far_out for entry in export.entries if entry.far_out}


def test_honest_differences_and_lone_tables_are_not_flagged(versions):
    assert flagged(versions(1, 1.2, 1.9)) == flagged(versions(5)) == {}


def test_a_defect_that_most_versions_share_is_caught_by_their_own_bf16_rows(versions):
    slow = {"fp8": pytest.approx(6, rel=0.1)}
    assert flagged(versions(1, 6, 6, 6)) == {"2.0": slow, "3.0": slow, "4.0": slow}


def test_a_far_out_table_answers_only_for_itself_and_says_so(versions):
    export = versions(1, 1, 5)
    sound, no_notes = ask(export, version="1.0")
    own, notes = ask(export, version="3.0")
    assert own.ms == pytest.approx(5 * sound.ms, rel=0.05)
    assert own.ms * np.exp(-own.log_width) < sound.ms
    assert (no_notes, len(notes)) == ([], 1)
    assert "fp8 rows of the table 'h100_sxm vllm 3.0 generation_attention'" in notes[0]

    for other in ({}, {"version": "4.0"}, {"engine": "sglang", "version": "3.0"}):
        assert ask(export, **other)[0].ms == pytest.approx(sound.ms)
    assert ask(export, version="4.0")[0].basis == Basis.TRANSFERRED
    assert ask(export, gpu=find_gpu("h800"), version="3.0")[0].ms == pytest.approx(sound.ms, rel=0.05)
    assert ask(export, "bf16", version="3.0")[1] == []


def test_mixtral_in_fp8_is_faster_than_in_bf16_unless_the_slow_version_is_named(shipped):
    case = {"gpu": "h200", "tp": 2, "concurrency": 32}
    plain = shipped.serving("mistralai/Mixtral-8x7B-v0.1", **case)
    narrow = shipped.serving("mistralai/Mixtral-8x7B-v0.1", weights="fp8", **case)
    named = shipped.serving("mistralai/Mixtral-8x7B-v0.1", weights="fp8", engine_version="0.24.0", **case)
    assert narrow.tpot_ms < plain.tpot_ms < named.tpot_ms
    assert any("times slower than those of other versions" in note for note in named.notes)


def test_coverage_shows_what_is_far_out(cli):
    tables = cli("list coverage --gpu h200 --engine vllm --op moe --json").json["coverage"]
    assert {table["version"]: table["far_out"].get("fp8", 1) > 2.5 for table in tables}.items() >= {
        ("0.19.0", False),
        ("0.24.0", True),
    }
    assert any(each["slow_geometries"] for each in cli("list coverage --gpu h100 --op moe --json").json["coverage"])
    assert "fp8 x" in cli("list coverage --gpu h200 --op moe").out


@pytest.mark.parametrize(
    ("model", "engine", "flags"),
    [
        ("mistralai/Mixtral-8x22B-v0.1", "trtllm", {"gpu": "h100", "tp": 8, "concurrency": 32}),
        ("mistralai/Mixtral-8x22B-v0.1", "trtllm", {"gpu": "h100", "tp": 4, "concurrency": 32}),
        ("deepseek-ai/DeepSeek-V2-Lite", "sglang", {"gpu": "h200", "concurrency": 17}),
    ],
)
def test_a_table_that_is_slow_at_one_geometry_gives_way_there(shipped, model, engine, flags):
    ratio = shipped.serving(model, engine=engine, **flags).tpot_ms / shipped.serving(model, **flags).tpot_ms
    assert 0.6 < ratio < 1.4


def test_one_more_client_does_not_triple_the_time(shipped):
    fewer, more = (
        shipped.serving("gpt-oss-20b", gpu="rtx_5090", engine="sglang", concurrency=each) for each in (24, 25)
    )
    assert more.tpot_ms < 1.3 * fewer.tpot_ms
