"""Tell by its content which tool wrote a file, and read it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opcost.errors import InputError
from opcost.files.results import (
    aiperf,
    engine_clients,
    guidellm,
    inference_perf,
    inferencex,
    llmperf,
    offline_batches,
    one_batch,
    training_sweep,
)
from opcost.files.results.console import console_records, is_console
from opcost.files.results.load_test import LoadTest
from opcost.files.results.record import Record, UnusableFileError, flatten
from opcost.files.results.server import Server
from opcost.files.results.startup_log import read_startup_log
from opcost.files.rows import NumberedRow, cell_text, split_rows
from opcost.files.sheet import Sheet, header_key
from opcost.files.tabular import PARQUET_MARK, XLSX_MARK, workbook_tabs
from opcost.files.text import MAX_DOCUMENT_BYTES, decode, json_text, json_values, parse_yaml

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TABLE_SIGNS = re.compile(r"request.latency|time.to.first.token|error.request.count", re.IGNORECASE)
_GUIDELLM_DISPLAY = re.compile(r"Benchmarks Stats:|Request Latency Statistics|<title>GuideLLM")
_SEPARATORS = (",", ";", "\t", "|")
_LATENCY_BENCHMARK = (
    "a result of `vllm bench latency`, a whole batch's time without its size or lengths",
    "a result of `vllm bench serve`",
)
# Files that lie beside the useful ones, by keys that only they have.
_UNUSABLE = (
    ({"ttft_s", "end_to_end_latency_s"}, "llmperf's list of single requests", "its *_summary.json"),
    ({"metadata_x_request_id"}, "AIPerf's list of single requests", "its profile_export_aiperf.json"),
    ({"experiments"}, "Perf Analyzer's raw timestamps", "GenAI-Perf's *_genai_perf.json or .csv"),
    ({"avg_latency", "latencies"}, *_LATENCY_BENCHMARK),
)


@dataclass(frozen=True)
class _Tool:
    name: str
    is_result: Callable[[Collection[str]], bool]
    read_result: Callable[[Record], LoadTest]


# The engines' clients come last, since their keys are the least telling.
_TOOLS = tuple(
    _Tool(tool.TOOL, tool.is_result, tool.read_result)
    for tool in (aiperf, llmperf, inferencex, inference_perf, offline_batches, engine_clients)
)


@dataclass(frozen=True, kw_only=True)
class Results:
    """What one file holds: load tests, a start-up log, both, single steps, or a training sweep."""

    tests: Sequence[LoadTest] = field(default_factory=list)
    log: Server | None = None
    steps: Sheet | None = None
    sweep: Sheet | None = None


def _unusable(path: Path, what: str, instead: str) -> UnusableFileError:
    return UnusableFileError(
        f"{path}: this is {what}, which has no mean time to first token or per output token. Give {instead}."
    )


def _from_records(records: list[Record]) -> Results | None:
    first = records[0]
    if len(records) == 1 and training_sweep.is_sweep(first.values):
        return Results(sweep=training_sweep.read_sweep(first))
    for keys, what, instead in _UNUSABLE:
        if keys <= first.values.keys():
            raise _unusable(first.path, what, instead)
    if one_batch.is_result(first.values):
        return Results(steps=one_batch.read_steps(records))
    for tool in _TOOLS:
        if tool.is_result(first.values):
            return Results(tests=[tool.read_result(replace(record, tool=tool.name)) for record in records])
    return None


def _from_documents(documents: list[tuple[int, object]], path: Path) -> Results | None:
    if len(documents) == 1 and isinstance(documents[0][1], list):
        documents = list(enumerate(documents[0][1], start=1))
    objects = [(row, value) for row, value in documents if isinstance(value, Mapping)]
    if not objects or len(objects) < len(documents):
        return None
    if benchmarks := [record for _, report in objects for record in guidellm.report_records(report, path)]:
        return Results(tests=[guidellm.read_result(record) for record in benchmarks])
    # A long table of cases is told from its first row, before the rest are flattened.
    first = flatten(objects[0][1])
    if len(objects) > 1 and not one_batch.is_result(first) and not any(tool.is_result(first) for tool in _TOOLS):
        objects = objects[:2]
    return _from_records([Record("", path, row, flatten(value)) for row, value in objects])


def _from_rows(rows: list[NumberedRow], path: Path) -> Results | None:
    if records := guidellm.table_records(rows, path):
        return Results(tests=[guidellm.read_result(record) for record in records])
    if records := aiperf.table_records(rows, path):
        return Results(tests=[aiperf.read_result(record) for record in records])
    return _from_collected_rows(rows, path)


def _from_collected_rows(rows: list[NumberedRow], path: Path) -> Results | None:
    """JSON results that someone collected into a table, with a column per key."""
    for position, (_, header) in enumerate(rows[:50]):
        keys = [header_key(cell) for cell in header]
        has_totals = {"completed", "total_input_tokens"} <= set(keys) and not {"input_len", "isl"} & set(keys)
        if has_totals or "results_ttft_s_mean" in keys or inferencex.is_result(keys) or one_batch.is_result(keys):
            body = [(number, cells) for number, cells in rows[position + 1 :] if any(cells) and cells != header]
            records = [Record("", path, number, dict(zip(keys, cells, strict=False))) for number, cells in body]
            return _from_records(records) if records else None
    return None


def _readings(text: str, path: Path) -> Iterator[list[NumberedRow]]:
    """The text's rows under each separator that splits it."""
    text = re.sub("[\u2502\u2503]", "|", text)  # the rules of a printed table
    text = re.sub(r"(?m)^[^\S\n]*\|", "", text)
    for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
        if separator in text:
            try:
                yield [(number, [cell.strip() for cell in row]) for number, row in split_rows(text, separator, path)]
            except InputError:
                continue


def _from_text(text: str, path: Path) -> Results | None:
    if (json_part := json_text(text)) is not None:
        return _from_documents(list(json_values(json_part, path)), path)
    text = _COLOUR_CODE.sub("", text).replace("\u00a0", " ")
    if re.search(r"(?m)^benchmarks:", text):
        return _from_documents([(1, document) for document in parse_yaml(text, path)], path)
    if len(text) < MAX_DOCUMENT_BYTES and (
        _TABLE_SIGNS.search(text) or re.search("total_input|results_ttft|mean_tpot|prefill_latency", text)
    ):
        for rows in _readings(text, path):
            if results := _from_rows(rows, path):
                return results
    log = read_startup_log(text, path)
    if is_console(text):
        return Results(tests=[engine_clients.read_result(record) for record in console_records(text, path)], log=log)
    if records := offline_batches.console_records(text, path):
        return Results(tests=[offline_batches.read_result(record) for record in records], log=log)
    if records := one_batch.console_records(text, path):
        return Results(steps=one_batch.read_steps(records))
    if log is None and re.search(r"Avg latency: [\d.]+ seconds", text):
        raise _unusable(path, *_LATENCY_BENCHMARK)
    if log is None and _GUIDELLM_DISPLAY.search(text):
        raise UnusableFileError(
            f"{path}: this is GuideLLM's page or printed summary, which lacks the load and the mean latencies of each"
            " run. Give its benchmarks.json or benchmarks.csv."
        )
    return None if log is None else Results(log=log)


def read_results(content: bytes, path: Path) -> Results | None:
    """None for a file that no known tool wrote, such as a table of cases."""
    if content.startswith(PARQUET_MARK):
        return None
    if not content.startswith(XLSX_MARK):
        return _from_text(decode(content, path), path)
    for rows in workbook_tabs(content, path).values():
        if results := _from_rows([(number, [cell_text(cell) for cell in row]) for number, row in rows], path):
            return results
    return None
