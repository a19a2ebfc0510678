"""The table that vLLM's and SGLang's clients print, as people paste it, under the keys of their JSON results.

Labels are searched for in the whole text, so log prefixes, quoting, Markdown and lost line ends do no harm.
"""

from __future__ import annotations

import re
from pathlib import Path

from opcost.errors import InputError
from opcost.files.results.engine_clients import TOOL
from opcost.files.results.record import Record
from opcost.files.sheet import header_key

# These come before a run's figures, in its table or above it.
_OPENING_KEYS = {
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "traffic ramp-up strategy": "ramp_up_strategy",
    "burstiness factor": "burstiness",
    "maximum request concurrency": "max_concurrency",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",  # as SGLang 0.4 spelt it
    "successful requests": "completed",
    "failed requests": "failed",
}
_FIGURE_KEYS = {
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "request throughput (req/s)": "request_throughput",
    "output token throughput (tok/s)": "output_throughput",
    "peak concurrent requests": "max_concurrent_requests",
    "acceptance length": "spec_decode_acceptance_length",
    "accept length": "accept_length",
    "drafts": "spec_decode_num_drafts",
    "draft tokens": "spec_decode_draft_tokens",
}
_KEYS = {header_key(label): key for label, key in (_OPENING_KEYS | _FIGURE_KEYS).items()}
_LABELS = "|".join(re.escape(label).replace(r"\ ", r"[^\S\n]{1,3}") for label in _OPENING_KEYS | _FIGURE_KEYS)
_LATENCY_LABEL = r"(?:mean|median|p\d\d)[^\S\n]{1,3}(?:ttft|tpot|itl|e2el|e2e[^\S\n]latency)[^\S\n]{0,3}\(ms\)"
_GAP = r"(?:[^\S\n]|[:|*`\"=;,\u2502])"
_NUMBER = r"-?\d+(?:[.,'\u00a0\u202f]\d+| \d{3}\b)*(?:e[+-]?\d+)?"
_VALUE = rf"{_NUMBER}|inf\b|nan\b|none\b|not set|trace\b|linear\b|exponential\b"
_FIELD = re.compile(
    rf"(?<![a-z])(?<!peak )(?P<label>{_LABELS}|{_LATENCY_LABEL}){_GAP}{{1,80}}(?P<value>{_VALUE})"
    rf"(?P<another>{_GAP}{{1,80}}{_NUMBER}(?=[^\S\n]*(?:\||$)))?"
    r"|namespace\((?P<arguments>[^\n]*)\)",
    re.IGNORECASE | re.MULTILINE,
)
_SIGNS = re.compile(r"serving\s+benchmark\s+result|successful\s+requests\W{1,80}\d", re.IGNORECASE)


def is_console(text: str) -> bool:
    return _SIGNS.search(text) is not None


def _arguments(namespace: str) -> dict[str, object]:
    """What the client's echo of its own arguments adds to the table."""
    arguments = dict(re.findall(r"\b(\w+)='?([^,']*)", namespace))
    # Other datasets may send another number of requests than was asked for.
    sends_all = arguments.get("dataset_name") in ("random", "sharegpt")
    return {"model_id": arguments.get("model"), "num_prompts": arguments.get("num_prompts") if sends_all else None}


def _with_default_rate(values: dict[str, object]) -> dict[str, object]:
    """Releases that print these lines also print any finite rate. Older ones leave the rate unknown."""
    if "failed" in values or "max_concurrent_requests" in values:
        return {"request_rate": "inf"} | values
    return values


def console_records(text: str, path: Path) -> list[Record]:
    """One record for each table."""
    tables: list[tuple[int, dict[str, object]]] = []
    has_figures = False
    for field in _FIELD.finditer(text):
        label = header_key((field["label"] or "").lower())
        key = _KEYS.get(label, label)
        opens = field["arguments"] is not None or key in _OPENING_KEYS.values()
        if not tables or (has_figures and (opens or key in tables[-1][1])):
            tables.append((text.count("\n", 0, field.start()) + 1, {}))
            has_figures = False
        if field["another"]:
            line = text.count("\n", 0, field.start()) + 1
            raise InputError(f"{path}, row {line}: several runs stand side by side; paste one table below another.")
        if field["arguments"] is not None:
            tables[-1][1].update(_arguments(field["arguments"]))
        else:
            tables[-1][1][key] = field["value"].lower()
        has_figures = has_figures or not opens
    records = [Record(TOOL, path, line, _with_default_rate(values)) for line, values in tables]
    # A client that was stopped leaves its opening lines and no table.
    finished = [record for record in records if record.values.keys() & {"completed", *_FIGURE_KEYS.values()}]
    return finished or records[:1] or [Record(TOOL, path, 1, {})]
