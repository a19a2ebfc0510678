import json
import math

import numpy as np
import pytest

from opcost import InputError
from opcost.serving.workloads.drawing import make_traffic
from opcost.spec.cases import SimulationCase

TRACES = {
    "own.csv": "arrival_s,input_len,output_len\n0,600,20\n2.5,30,4\n1.25,700,8\n",
    "azure_2023.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.0000000,600,20\n"
    "2023-11-17 00:00:00.2500000,700,8\n2023-11-17 00:00:01.5000000,30,4\n",
    "azure_2024.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-12 00:00:00+00:00,600,20\n"
    "2024-05-12 00:00:01.250000+00:00,700,8\n2024-05-12 00:00:02.500000+00:00,30,4\n",
    "day_first.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n12.03.2024 23:59:59,600,20\n"
    "13.03.2024 00:00:00.25,700,8\n13.03.2024 00:00:01.5,30,4\n",
    "month_first.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n3/12/2024 11:59:59 PM,600,20\n"
    "3/13/2024 12:00:00.25 AM,700,8\n3/13/2024 12:00:01.5 AM,30,4\n",
    "burst.txt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,A,600,20,620,API log\n"
    "6,A,90,0,90,API log\n6.25,B,700,8,708,API log\n7.5,A,30,4,34,API log\n",
    "mooncake.log": "".join(
        json.dumps({"timestamp": ms, "input_length": prompt, "output_length": output, "hash_ids": hashes}) + "\n"
        for ms, prompt, output, hashes in [(0, 600, 20, [0, 1]), (1250, 700, 8, [0, 2]), (2500, 30, 4, [3])]
    ),
}


def traffic(**flags):
    return make_traffic(SimulationCase(model="any", gpu="any", **flags))


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_gaps_have_the_rate_and_the_spread_of_their_gamma_distribution(burstiness, spread):
    arrival_ms = traffic(request_rate=20, requests=20_000, burstiness=burstiness).arrival_ms
    assert arrival_ms[-1] == pytest.approx(1_000_000)
    assert np.diff(arrival_ms).std() / 50 == pytest.approx(spread, abs=0.06)


def test_lengths_have_their_mean_and_spread_and_include_the_prefix():
    drawn = traffic(
        requests=50_000, input_len=2500, input_len_std=1000, output_len_std=200, prefix_len=1500, prefix_count=3
    )
    assert (drawn.input_len.mean(), drawn.input_len.std()) == pytest.approx((2500, 1000), rel=0.02)
    assert (drawn.output_len.mean(), drawn.output_len.std()) == pytest.approx((256, 200), rel=0.02)
    assert drawn.input_len.min() >= 1500
    assert set(drawn.prefixes) == {((2**31 + key, 1500),) for key in range(3)}
    assert not drawn.arrival_ms.any()


def test_another_rate_keeps_the_lengths_and_another_seed_does_not():
    slow, fast, other = (traffic(input_len_std=99, **flags) for flags in ({"request_rate": 1}, {}, {"seed": 1}))
    assert slow.input_len.tolist() == fast.input_len.tolist() != other.input_len.tolist()


@pytest.mark.parametrize("name", TRACES)
def test_every_trace_format_gives_the_same_requests(tmp_path, name):
    (tmp_path / name).write_text(TRACES[name])
    replayed = traffic(trace=tmp_path / name, speed_up=2.5)
    assert replayed.arrival_ms.tolist() == pytest.approx([0, 500, 1000])
    assert (replayed.input_len.tolist(), replayed.output_len.tolist()) == ([600, 700, 30], [20, 8, 4])
    drawn = traffic(lengths=tmp_path / name, requests=30)
    assert sorted(zip(drawn.input_len, drawn.output_len, strict=True))[::10] == [(30, 4), (600, 20), (700, 8)]


def test_a_traces_hashes_give_its_hits(shipped, tmp_path):
    (tmp_path / "trace").write_text(TRACES["mooncake.log"])
    flags = {"model": "Llama-3.1-8B", "gpu": "h100", "trace": tmp_path / "trace"}
    assert shipped.simulate(**flags).prefix_hit_rate == 512 / 1330
    assert shipped.simulate(**flags, prefix_cache=False).prefix_hit_rate == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input_len,output_len\n5,5\n", "give it as --lengths"),
        ("arrival_s,input_len\n0,5\n", "no column gives output_len"),
        ("arrival_s,input_len,output_len\n0,5,5\n1,,5\n", "row 3"),
        ("arrival_s,input_len,output_len\n0,5,0\n", "no row has"),
        ("timestamp,prompt_tokens,completion_tokens\n0,5,5\n20000,5,5\n", "could span 20,000 s .* or 20 s"),
        ("timestamp,input_length,output_length\n0,5,5\n19.5,5,5\n", "states no unit"),
        ("arrival_time,input_len,output_len\n0,5,5\n20,5,5\n", "Name it arrival_s or arrival_ms"),
        ("timestamp,isl,osl\n1740000000,5,5\n0,5,5\n1740000020,5,5\n", "row 3.*over a year from the other"),
        ("timestamp,isl,osl\n2025-01-01 10:00,5,5\n1970-01-01 00:00,5,5\n2025-01-01 10:01,5,5\n", "row 3.*a year"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 23:59:00,5,5\n02/02/2024 00:01:00,5,5\n", "month"),
    ],
)
def test_an_unusable_trace_names_its_cause(tmp_path, text, cause):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        traffic(trace=tmp_path / "trace.csv")


@pytest.mark.parametrize(
    ("header", "first", "last"),
    [
        ("arrival_s", 7, 27),
        ("Timestamp (ms)", 0, 20_000),
        ("arrival_time_us", 0, 20_000_000),
        ("timestamp", 1_740_000_000, 1_740_000_020),
        ("timestamp", 1_740_000_000_000, 1_740_000_020_000),
    ],
)
def test_a_unit_comes_from_the_header_or_from_unix_times_and_the_span_is_told(shipped, tmp_path, header, first, last):
    (tmp_path / "t.csv").write_text(f"{header},input_length,output_length\n{first},5,5\n{last},5,5\n")
    result = shipped.simulate("Llama-3.1-8B", gpu="h100", trace=tmp_path / "t.csv")
    assert "t.csv: read 2 requests that span 20 s." in result.notes
