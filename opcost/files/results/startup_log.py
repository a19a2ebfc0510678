"""What an engine logs as it starts: its settings, and the size of the cache that it allocated."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from opcost.files.results.record import Record
from opcost.files.results.server import Server, read_server

_GB_PER_GIB = 2**30 / 1e9
_DEFAULT_BLOCK_TOKENS = 16
# `name=value` and `'name': value`. A nested setting is read as its first characters, which is enough to see it.
_OPTION = re.compile(r"""\b(\w+)(?:=|['"]: )['"]?([^,'"()\s}]*)""")
_COUNT = r"(\d(?:[\d,.]*\d)?)"


@dataclass(frozen=True, kw_only=True)
class _LogFormat:
    engine: str
    # A line that comes once in each start, and the lines that list settings.
    opening: str
    options: str
    tokens: str
    pool_gib: str | None = None
    blocks: str | None = None
    version: str | None = None


_FORMATS = (
    _LogFormat(
        engine="vllm",
        opening=r"non-default args: ",
        options=r"(?:non-default args: |LLM engine \(v[^)]*\) with config: |Chunked prefill is enabled with )(.*)",
        # A server that refuses its context length gives the cache's size as the reason.
        tokens=rf"(?:KV cache size: |can be stored in KV cache \(){_COUNT}(?: tokens|\))",
        pool_gib=rf"(?:Available KV cache memory(?:: | \()|memory reserved for KV Cache is ){_COUNT} ?GiB",
        blocks=rf"# (?:GPU|cuda) blocks: {_COUNT}",
        version=r"(?:LLM engine \(v|vLLM API server version )(\d[\w.+]*)",
    ),
    _LogFormat(
        engine="sglang",
        opening=r"server_args=",
        options=r"server_args=(.*)",
        tokens=rf"(?:max_total_num_tokens=|KV Cache is allocated\.[^#\n]{{0,80}}#tokens: ){_COUNT}",
    ),
    _LogFormat(
        engine="trtllm",
        opening=r"TensorRT.LLM version: ",
        options=r"(?:LLM Args:|LlmArgs\()(.*)",
        tokens=rf"for max tokens in paged KV cache \({_COUNT}\)",
        version=r"TensorRT.LLM version: (\d[\w.+]*)",
    ),
)


def _last(pattern: str | None, text: str) -> str | None:
    """TensorRT-LLM allocates a small cache to profile with first, so the last figure is the one that holds."""
    found = re.findall(pattern, text, re.IGNORECASE) if pattern else []
    return str(found[-1]) if found else None


def _read(text: str, path: Path, form: _LogFormat) -> Server:
    starts = [opening.start() for opening in re.finditer(form.opening, text, re.IGNORECASE)]
    if starts and _last(form.tokens, text[starts[-1] :]):
        text = text[starts[-1] :]
    values: dict[str, object] = {}
    for line in re.findall(form.options, text, re.IGNORECASE):
        # A name's first mention is the engine's own; later ones belong to nested settings.
        values |= {name.lower(): value for name, value in reversed(_OPTION.findall(line))}
    values["model_path"] = values.get("model_path") or values.get("model") or values.get("model_tag")
    values["version"] = _last(form.version, text)
    values["max_total_num_tokens"] = _last(form.tokens, text)
    values["blocks"] = _last(form.blocks, text)
    values["pool_gib"] = _last(form.pool_gib, text)
    options = Record(form.engine, path, 1, values)
    server = read_server(options, form.engine)
    if "tp_size" not in values and form.engine == "sglang":  # an excerpt without the settings
        server = replace(server, flags={"engine": form.engine})
    blocks = options.number("blocks", whole=True)
    if blocks and server.kv_cache_tokens is None:  # vLLM before its V1 engine
        server = replace(server, kv_cache_tokens=blocks * (options.number("block_size") or _DEFAULT_BLOCK_TOKENS))
    pool_gib = options.number("pool_gib")
    return replace(server, cache_pool_gb=pool_gib * _GB_PER_GIB if pool_gib else None)


def read_startup_log(text: str, path: Path) -> Server | None:
    """The last start in a log, or None for any other text."""
    for form in _FORMATS:
        signs = filter(None, (form.options, form.tokens, form.pool_gib, form.blocks, form.version))
        if re.search("|".join(signs), text, re.IGNORECASE):
            return _read(text, path, form)
    return None
