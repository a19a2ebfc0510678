"""Traces and tables of lengths, as traffic."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats, Ints
from opcost.files.reads import file_stamp
from opcost.files.tabular import parse_sheet
from opcost.files.text import read_bytes
from opcost.files.trace_times import describe_span
from opcost.serving.workloads.agent_traces import is_agent_trace, read_agent_trace
from opcost.serving.workloads.repeats import HashedRepeats, last_turns, likely_sessions, with_counted_repeats
from opcost.serving.workloads.session_pool import SessionPool
from opcost.serving.workloads.trace_columns import ALIASES, TraceColumns
from opcost.serving.workloads.traffic import Traffic
from opcost.serving.workloads.turns import USUAL_MS_PER_TOKEN, Turns
from opcost.spec.workload import MAX_REQUESTS


def read_trace(path: Path, first: int | None = None) -> Traffic:
    """The requests in order of arrival from time 0, or without times session by session. `first` keeps only so many."""
    traffic = _read(path, file_stamp(path), True)
    if first and first > len(traffic):
        traffic = replace(traffic, notes=(*traffic.notes, f"the trace has only {len(traffic):,} requests."))
    elif first:
        traffic = traffic.take(np.arange(first))
    if len(traffic) > MAX_REQUESTS:
        raise InputError(
            f"{path}: it has {len(traffic):,} requests; the limit is {MAX_REQUESTS:,}. Take fewer with --requests."
        )
    return traffic


def read_lengths(path: Path) -> Traffic:
    """The length pairs of a table or a trace, with no arrivals, sessions or hashes."""
    return _read(path, file_stamp(path), False)


def read_session_pool(path: Path) -> SessionPool | None:
    """The sessions of a trace that gives them no times."""
    return _session_pool(path, file_stamp(path))


@lru_cache(maxsize=2)
def _session_pool(path: Path, stamp: object) -> SessionPool | None:
    traffic = _read(path, stamp, True)
    return None if traffic.is_replay else SessionPool(traffic)


@lru_cache(maxsize=2)  # a search or a load curve replays one file many times
def _read(path: Path, _file_stamp: object, is_trace: bool) -> Traffic:
    content = read_bytes(path)
    if is_agent_trace(content):
        traffic, failures = read_agent_trace(content, path)
    else:
        traffic, failures = _from_table(TraceColumns.of(parse_sheet(content, path, set(ALIASES))), is_trace)
    notes = list(traffic.notes)
    if failures:
        notes.append(f"rows with no input or output tokens are failures, and left out ({failures:,}).")
    if is_trace:
        sessions = f" in {len(np.unique(traffic.turns.session)):,} sessions" if traffic.turns else ""
        span = f" that span {describe_span(traffic.arrival_ms[-1])}" if traffic.is_replay else ""
        notes.insert(0, f"read {len(traffic):,} requests{sessions}{span}.")
    else:
        traffic = replace(traffic, prefixes=(), turns=None)
    return replace(traffic, notes=tuple(f"{path.name}: {note}" for note in notes))


def _from_table(columns: TraceColumns, is_trace: bool) -> tuple[Traffic, int]:
    origin = columns.sheet.origin
    input_len, output_len = (columns.token_counts(name) for name in ("input_len", "output_len"))
    served = (input_len > 0) & (output_len > 0)
    if not served.any():
        raise InputError(f"{origin}: no row has both input and output tokens.")
    notes = [f"skipped: {reason} ({rows:,})." for reason, rows in columns.sheet.skipped.items()]
    if np.nansum(columns.numbers("num_images")):
        notes.append("images are not modelled; only each request's tokens count.")
    traffic = Traffic(arrival_ms=np.zeros(len(served)), input_len=input_len, output_len=output_len, notes=tuple(notes))
    traffic = traffic.take(np.flatnonzero(served))
    return (_linked(traffic, columns.select(served)) if is_trace else traffic), int(np.sum(~served))


def _sessions(columns: TraceColumns) -> tuple[Ints, list[str]] | None:
    """Each row's session, numbered as they first appear, and their names. A row that names none is one of its own."""
    labels = columns.labels("session")
    if columns.has("parent_chat_id") and not columns.has("session"):
        chats = columns.labels("chat_id")
        parents = dict(zip(chats, columns.labels("parent_chat_id"), strict=True))
        labels = chats.map(lambda chat: _first_chat(chat, parents))
    if (labels == "").all():
        return None
    session, names = pd.factorize(labels.mask(labels == "", "in row " + labels.index.astype("str")))
    return session.astype(np.int64), list(names)


def _first_chat(chat: str, parents: dict[str, str]) -> str:
    way = {chat: None}
    while parents[chat] in parents and parents[chat] not in way:
        way[chat := parents[chat]] = None
    parents.update(dict.fromkeys(way, chat))  # so that no way is walked twice
    return chat


def _arrivals_ms(traffic: Traffic, columns: TraceColumns, session: Ints) -> Floats:
    """A later turn needs no time of its own. It gets a guess, which only puts it in order."""
    times_ms = pd.Series(columns.arrivals_ms(pd.Series(session).duplicated()))
    if times_ms.notna().all():
        return np.asarray(times_ms - times_ms.min())
    answer_ms = pd.Series(USUAL_MS_PER_TOKEN * traffic.output_len).groupby(session).shift(fill_value=0)
    elapsed_ms = (answer_ms + np.nan_to_num(columns.think_ms())).groupby(session).cumsum()
    guessed_ms = times_ms.fillna((times_ms - elapsed_ms).groupby(session).ffill() + elapsed_ms)
    return np.asarray(guessed_ms.groupby(session).cummax() - times_ms.min())


def _linked(traffic: Traffic, columns: TraceColumns) -> Traffic:
    """The same requests in their order, with their times, their sessions, and what they repeat."""
    sessions = _sessions(columns)
    session, names = sessions or (np.arange(len(traffic)), [])
    if columns.time_header:
        traffic = replace(traffic, arrival_ms=_arrivals_ms(traffic, columns, session), is_replay=True)
    elif not sessions:
        raise InputError(
            f"{columns.sheet.origin}: no column gives arrival_s, or a session. To draw its lengths only, give it as"
            " --lengths."
        )
    order = np.argsort(traffic.arrival_ms if traffic.is_replay else session, kind="stable")
    traffic = traffic.take(order)
    counted = next((name for name in ("shared_len", "cached_tokens") if columns.has(name)), "")
    shared_lens = columns.numbers(counted, whole=True)
    if np.any(too_many := shared_lens > traffic.input_len[np.argsort(order)]):
        raise columns.sheet.error(too_many, columns.headers[counted], "{value} is more than the prompt's tokens")
    if sessions:
        think_ms = columns.think_ms()[order]
        turns = Turns.in_order(session[order], think_ms if traffic.is_replay else np.nan_to_num(think_ms), names)
        traffic = _with_whole_prompts(replace(traffic, turns=turns), columns)
    elif np.nansum(shared_lens):
        traffic = _with_likely_sessions(traffic, shared_lens[order])
    if traffic.is_replay and traffic.turns:
        traffic = replace(traffic, turns=traffic.turns.opening_on_time())
    if columns.has("hash_ids"):
        return _with_hashed_repeats(traffic, columns, order)
    return with_counted_repeats(traffic, shared_lens[order]) if traffic.turns or np.nansum(shared_lens) else traffic


def _with_likely_sessions(traffic: Traffic, cached_lens: Floats) -> Traffic:
    session = pd.factorize(np.array(likely_sessions(traffic, cached_lens)))[0].astype(np.int64)
    if session.max() + 1 == len(session):
        return traffic
    note = "it names no sessions, so they are inferred from where each request's cached tokens end."
    return replace(traffic, turns=Turns.in_order(session, np.full(len(session), np.nan)), notes=(*traffic.notes, note))


def _with_whole_prompts(traffic: Traffic, columns: TraceColumns) -> Traffic:
    """AIPerf puts the conversation so far before each row's `input_length`. Its files with hashes are not like that."""
    assert traffic.turns is not None
    if not {"session_id", "input_length"} <= columns.keys or columns.has("hash_ids"):
        return traffic
    ends = traffic.input_len + traffic.output_len
    is_too_short = (traffic.input_len < ends[last_turns(traffic)])[traffic.turns.waits]
    if 2 * is_too_short.sum() <= len(is_too_short):
        return traffic
    note = "most later prompts are too short to hold the turn before, so input_length is read as a turn's new tokens."
    input_len = pd.Series(ends).groupby(traffic.turns.session).cumsum().to_numpy() - traffic.output_len
    return replace(traffic, input_len=input_len, notes=(*traffic.notes, note))


def _with_hashed_repeats(traffic: Traffic, columns: TraceColumns, order: Ints) -> Traffic:
    cells = columns.sheet.cells[columns.headers["hash_ids"]].tolist()
    repeats = HashedRepeats()
    lengths = zip(traffic.input_len.tolist(), traffic.output_len.tolist(), strict=True)
    for row, (input_len, output_len), last in zip(order.tolist(), lengths, last_turns(traffic), strict=True):
        repeats.add(input_len, output_len, columns.hashes(row, cells[row], input_len), columns.hashed_tokens, last)
    return replace(traffic, prefixes=repeats.prefixes())
