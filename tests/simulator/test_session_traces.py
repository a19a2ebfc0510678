"""Traces of sessions, and what their requests wait for and repeat."""

import json
import random

import numpy as np
import pytest

from opcost import InputError
from opcost.serving.workloads.drawing import make_traffic
from opcost.serving.workloads.prefixes import NO_SOURCE, prefixes_from, spans_of
from opcost.serving.workloads.summary import shared_lens
from opcost.spec.workload import WorkloadSpec


@pytest.fixture
def read(tmp_path):
    def traffic(content, **flags):
        path = tmp_path / "trace"
        path.write_text(content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content))
        return make_traffic(WorkloadSpec(trace=path, **flags))

    return traffic


def links(traffic):
    return [sorted(rows) for rows in traffic.turns.waits_for], shared_lens(traffic).tolist()


def test_strands_give_every_pair_of_texts_their_true_common_length():
    for seed in range(50):
        rng = random.Random(seed)
        texts, sources, shared = [], [], []
        for row in range(14):
            sources.append(rng.choice([NO_SOURCE, *range(row)]))
            earlier = [] if sources[-1] == NO_SOURCE else texts[sources[-1]]
            shared.append(rng.choice([len(earlier), rng.randint(0, len(earlier))]))
            texts.append(earlier[: shared[-1]] + [row] * rng.randint(0, 6))
        keys = [
            [key for key, start, end in spans_of(prefix, -1 - row, len(text), 1) for _ in range(start, end)]
            for row, (prefix, text) in enumerate(zip(prefixes_from(sources, shared), texts, strict=True))
        ]
        for a, b in np.ndindex(14, 14):
            same = [[x == y for x, y in zip(each[a], each[b], strict=False)] for each in (keys, texts)]
            assert same[0] == same[1], seed


def test_a_long_conversation_that_rewrites_its_tail_stays_one_strand():
    assert max(map(len, prefixes_from(range(-1, 999), [100 * row for row in range(1000)]))) == 1


def test_our_own_sessions_run_in_order_and_repeat_what_fits(read):
    traffic = read(
        "session,input_len,output_len,think_s,shared_len\nb,100,20,,\na,50,5,,\nb,130,9,2.5,\nb,90,4,,\na,70,1,4,30\n"
    )
    assert links(traffic) == ([[], [0], [1], [], [3]], [0, 120, 90, 0, 30])
    assert (traffic.turns.think_ms.tolist(), traffic.turns.names) == ([0, 2500, 0, 0, 4000], ["b", "a"])


def test_later_turns_need_no_time(read):
    traffic = read(
        "session,arrival_s,input_len,output_len,think_s\n1,10,100,20,\n1,,130,9,60\n2,12,50,5,\n2,15,60,5,\n"
    )
    assert traffic.input_len.tolist() == [100, 50, 60, 130]
    assert links(traffic)[0] == [[], [], [1], [0]]
    assert traffic.turns.think_ms.tolist() == pytest.approx([0, 0, np.nan, 60_000], nan_ok=True)


def test_bailian_follows_parents_with_hashes_of_16_tokens(read):
    def chat(chat_id, parent, second, input_length, hash_ids):
        lengths = {"input_length": input_length, "output_length": 10, "hash_ids": hash_ids}
        return {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": second, **lengths}

    traffic = read(
        [chat(0, -1, 0.0, 40, [0, 1, 2]), chat(1, 77, 1.5, 33, [0, 3, 4]), chat(2, 0, 9.0, 70, [0, 1, 5, 6, 7])]
    )
    assert links(traffic) == ([[], [], [0]], [0, 16, 50])
    assert traffic.arrival_ms.tolist() == [0, 1500, 9000]


def test_mooncake_with_session_ids(read):
    first = {"session_id": "s", "timestamp": 0, "input_length": 600, "output_length": 40, "hash_ids": [1, 2]}
    later = {"session_id": "s", "delay": 1500, "input_length": 1100, "output_length": 5, "hash_ids": [1, 3, 4]}
    traffic = read([first, later])
    assert (links(traffic), traffic.turns.think_ms[1]) == (([[], [0]], [0, 640]), 1500)
    assert links(read([first, later | {"hash_ids": [9, 3, 4]}]))[1] == [0, 0]


def test_aiperf_gives_only_each_turns_new_tokens(read):
    rows = [{"session_id": 1, "input_length": tokens, "output_length": 40, "delay": 2} for tokens in (300, 150, 100)]
    assert read(rows).input_len.tolist() == [300, 490, 630]


def test_an_agent_waits_for_the_sub_agents_that_had_ended(read):
    def call(t, hash_ids, **more):
        return {"t": t, "type": "n", "in": 4 * len(hash_ids), "out": 4, "hash_ids": hash_ids, "api_time": 1, **more}

    quick = {"type": "subagent", "t": 2, "requests": [call(2, [1, 7]), call(5, [1, 7, 8, 9], think_time=0.5)]}
    slow = {"type": "subagent", "t": 3, "requests": [call(0, [5], api_time=99)]}
    agent = {"id": "x", "block_size": 4, "requests": [call(0, [1, 2]), quick, slow, call(10, [1, 2, 3, 4])]}
    traffic = read([agent, {"id": "y", "block_size": 4, "requests": [call(0, [1, 2])]}])
    assert links(traffic) == ([[], [0], [1], [0], [0, 2], []], [0, 4, 12, 0, 12, 0])
    assert traffic.turns.think_ms.tolist() == [0, 1000, 500, 2000, 4000, 0]


def usage(second, prompt, completion, cached):
    counts = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return {"created": 1_760_000_000 + second, "model": "m", "usage": counts}


def test_a_usage_log_keeps_its_cached_tokens_and_shows_its_sessions(read):
    rows = [usage(0, 1100, 50, 1024), usage(1, 1180, 300, 1024), {"created": 1_760_000_002}, usage(9, 1600, 9, 1408)]
    traffic = read(rows)
    assert links(traffic) == ([[], [], [1]], [1024, 1024, 1408])
    assert traffic.arrival_ms.tolist() == [0, 1000, 9000]


def test_anthropics_input_tokens_lack_the_cached_ones(read):
    counts = {"input_tokens": 5, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 95, "output_tokens": 7}
    traffic = read([{"created_at": "2026-01-05T10:00:00Z", "usage": counts}])
    assert (traffic.input_len.tolist(), shared_lens(traffic).tolist()) == ([1000], [900])


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("session,input_len,output_len,shared_len\n1,9,9,0\n1,20,9,21\n", {}, "row 3.*more than the prompt"),
        ("session,input_len,output_len,think_s\n1,9,9,0\n1,20,9,-2\n", {}, "row 3.*negative"),
        ("session,arrival_s,input_len,output_len\n1,0,9,9\n2,,20,9\n", {}, "row 3.*not a time"),
        ("arrival_s,input_len,output_len\n0,9,9\n", {"request_rate": 2}, "speed_up"),
        ([{"id": "x", "requests": [{"t": 0, "out": 4}]}], {}, "line 1: in is blank"),
        ([{"id": "x", "requests": [3]}], {}, "list of objects"),
    ],
)
def test_a_bad_trace_gets_one_message(read, content, flags, cause):
    with pytest.raises(InputError, match=cause):
        read(content, **flags)
