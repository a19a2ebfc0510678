import io
import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opcost import InputError
from opcost.files import tabular, text
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import TableDefaults, read_op_table
from opcost.files.op_tables.tables import QualityReport, measured_parts

CLEAN = "m,n,k,latency\n16,2048,1024,0.0125\n4096,2048,1024,1.25\n"
ROWS = [[16, 2048, 1024, 0.0125], [4096, 2048, 1024, 1.25]]
DEFAULTS = TableDefaults(gpu=find_gpu("l4"), dtype="bf16")
NCCL = """job started
# nThread 1 nGpus 2 minBytes 1024 maxBytes 1048576
#  Rank  0 Group  0 Pid 7 on box device  0 [0x07] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid 7 on box device  1 [0x0a] NVIDIA H100 80GB HBM3
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
           0             0     float     sum      -1     0.20    0.00    0.00      0     0.20    0.00    0.00      0
     1048576        262144     float     sum      -1    20.00   52.43   52.43      0    19.00   55.19   55.19      0
"""
reuses_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(tmp_path, content, defaults=DEFAULTS):
    path = tmp_path / "table.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return measured_parts(read_op_table(path, defaults), QualityReport())


def numbers(parts):
    return parts[0].rows[["m", "n", "k", "latency_ms"]].to_numpy()


def binary(kind):
    buffer, frame = io.BytesIO(), pd.read_csv(io.StringIO(CLEAN))
    frame.to_parquet(buffer) if kind == "parquet" else frame.to_excel(buffer, index=False, startrow=2)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ";").replace(".", ","),
        'm,n,k,latency\n16,"2,048","1,024","0.0125"\n"4,096",2048,1024,1.25',
        "m;n;k;latency\n16;2.048;1.024;0,0125\n4.096;2.048;1.024;1,250\n",
        "GEMM on my GPU, run 2\n\n M , N , K ,Latency (µs),note\n16,2048,1024,12.5,a\n\n,,,,\n4096,2048,1024,1250,\n",
        CLEAN.replace("\n4096", "\nm,n,k,latency\n4096"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-8-sig"),
        "\n".join(json.dumps(dict(zip(["m", "n", "k", "latency"], row, strict=True))) for row in ROWS),
        binary("parquet"),
        binary("xlsx"),
    ],
    ids=range(13),
)
def test_ordinary_variants_read_as_the_clean_file(tmp_path, content):
    assert numbers(read(tmp_path, content)).tolist() == [pytest.approx(row) for row in ROWS]


@reuses_tmp_path
@given(
    rows=st.lists(st.tuples(st.integers(1, 512), st.integers(10_000, 99_999)), min_size=1, max_size=6),
    separator=st.sampled_from([",", ";", "\t", "|"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], ["Résultats, 2026"], ["", "# exported"]]),
    decimal_comma=st.booleans(),
    case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_any_mix_of_spellings_round_trips(tmp_path, rows, separator, encoding, newline, title, decimal_comma, case):
    mark = "," if decimal_comma and separator != "," else "."
    body = [separator.join([str(m), "1024", "1024", f"0{mark}0{digits}"]) for m, digits in rows]
    lines = [*title, case(separator.join(["m", "n", "k", "latency_ms"])), *body]
    parsed = numbers(read(tmp_path, (newline.join(lines) + newline).encode(encoding)))
    assert parsed.tolist() == [pytest.approx([m, 1024, 1024, digits / 1e6]) for m, digits in rows]


@reuses_tmp_path
@given(
    content=st.sampled_from(
        [CLEAN.encode(), NCCL.encode(), binary("xlsx"), b'{"m": 1, "n": 2, "k": 3, "latency": 0.01}']
    ),
    place=st.floats(0, 1),
    junk=st.binary(max_size=4),
    removed=st.integers(0, 5000),
)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, content, place, junk, removed):
    start = int(place * len(content))
    try:
        parts = read(tmp_path, content[:start] + junk + content[start + removed :])
    except InputError as error:
        assert "table.txt" in str(error)
    else:
        assert all((part.rows.latency_ms > 0).all() for part in parts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n1,2,3\n", "column 'latency'"),
        ("m,n,latency\n1,2,0.1\n", "needs the column 'k'"),
        (CLEAN.replace("1.25", "fast"), "row 3, column 'latency': 'fast' is not a number"),
        (CLEAN.replace("16,", "-16,"), "row 2, column 'm': '-16' is negative"),
        (CLEAN.replace("16,", "1.5,"), "row 2, column 'm': '1.5' is not a whole number"),
        (CLEAN.replace("16,", "0,"), "must be at least 1"),
        (CLEAN[:-11], "row 3: the file is cut short"),
        (CLEAN.replace("1.25", "1,25"), "row 3: 5 cells under a header of 4"),
        ("m;n;k;latency\n4096;2048;1024;1,250\n", "decimal comma or a thousands separator"),
        (CLEAN.replace("0.0125", "12.5").replace("1.25\n", "1250\n"), "unit mistake"),
        (CLEAN.replace("latency", "latency_us"), "unit mistake"),
        ("m,n,k,dtype,latency\n1,8,8,bfloat61,0.01\n", "row 2, column 'dtype': unknown dtype 'bfloat61'. Did you mean"),
        ("m,n,k,m,latency\n1,2,3,4,5\n", "appears twice"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (binary("parquet")[:-20], "damaged or cut short"),
        ('{"m": 1, "n": 2', "cut short"),
        ('{"m": ' * 5000, "nested deeper"),
        ('{"m": 1, "n": 2,}', "invalid JSON"),
        ("", "empty"),
    ],
    ids=range(19),
)
def test_bad_input_names_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=r"table\.txt") as refused:
        read(tmp_path, content)
    assert message in str(refused.value)


def test_an_unknown_gpu_gets_the_nearest_name(tmp_path):
    with pytest.raises(InputError, match=r"row 2, column 'gpu'.*Did you mean 'h100_sxm'"):
        read(tmp_path, "gpu,m,n,k,latency\nh100_sxn,1,8,8,0.01\n", TableDefaults(dtype="bf16"))


def test_nccl_tests_output_becomes_collective_rows(tmp_path):
    (part,) = read(tmp_path, NCCL, TableDefaults())
    row = part.rows.iloc[0]
    assert (part.op.name, len(part.rows), row.gpu, row.collective) == ("nccl", 1, "h100_sxm", "all_reduce")
    assert (row.num_gpus, row.message_size, row.latency_ms) == (2, 524288, pytest.approx(0.02))


def test_size_limits_refuse_before_reading(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(text.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 2,048 MiB"):
        read_op_table(tmp_path / "huge.csv", DEFAULTS)
    monkeypatch.setattr(tabular, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="limit of 2"):
        read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("mem_bw_gb_s", "mem_bw_gbs"), "Did you mean 'mem_bw_gb_s'"),
        (("2000", "-3"), "mem_bw_gb_s is -3; it must be a number above 0"),
        (("bf16_tflops: 150\n", ""), "lacks bf16_tflops"),
        (("toy", "[toy"), "invalid YAML"),
    ],
)
def test_a_bad_gpu_spec_is_refused(toy_gpu, change, message):
    toy_gpu.write_text(toy_gpu.read_text().replace(*change))
    with pytest.raises(InputError, match=message):
        find_gpu(toy_gpu)


def test_gpus_resolve_by_alias_and_by_spec_in_any_encoding(toy_gpu):
    assert {find_gpu(label).name for label in ("h200", "NVIDIA H200", "H200-SXM")} == {"h200_sxm"}
    clean = find_gpu(toy_gpu)
    toy_gpu.write_bytes(toy_gpu.read_text().replace("\n", "\r\n").replace("sm_count", "SM Count").encode("utf-16"))
    assert find_gpu(toy_gpu) == clean


NOTES = ["é", "µs", "naïve café", "5 €", "恩殆", "Жизнь", "\x1b[1mbold\x1b[0m", "✅", "a, b", "x;y;z", "it's"]


@given(
    notes=st.lists(st.sampled_from(NOTES), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    separator=st.sampled_from(",;\t|"),
)
def test_a_users_text_survives_any_encoding_and_separator(notes, encoding, separator):
    rows = pd.DataFrame({"m": 128, "k": 4096, "note": notes})
    content = rows.to_csv(index=False, sep=separator).encode(encoding, errors="replace")
    sheet = tabular.parse_sheet(content, Path("mine.csv"), {"m", "k"})
    assert sheet.cells.note.tolist() == [note.encode(encoding, errors="replace").decode(encoding) for note in notes]
