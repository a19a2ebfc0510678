"""The shorthand that pages use, each with its meaning. A page explains the terms that occur on it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from opcost.report.page import Chart, Page, Table

# Pattern, term, meaning.
_TERMS = (
    (r"\bttft", "TTFT", "time to first token"),
    (r"\btpot", "TPOT", "time per output token, after the first"),
    (r"\bitl(\b|_)", "ITL", "gap between two outputs of a request"),
    (r"(\b|_)p9\d", "p99", "99% of requests are faster, and likewise p50 to p95"),
    (r"\btp\b", "tp", "GPUs that split each layer (tensor parallel)"),
    (r"\bpp\b", "pp", "pipeline stages"),
    (r"\bep\b", "ep", "GPUs that the experts are spread over"),
    (r"\bcp\b", "cp", "GPUs that split each sequence"),
    (r"attention.dp\b", "attention-dp", "DP attention ranks, which each attend to their own requests"),
    (r"\bkv[ _]", "KV cache", "attention's stored keys and values"),
    (r"\boffload", "offload", "host memory that keeps KV cache for which the GPUs have no room"),
    (r"\bhit rate\b", "hit rate", "share of the prompt tokens that need no computing, since they are cached"),
    (r"\bmfu\b", "MFU", "share of the GPUs' peak arithmetic that is put to use"),
    (r"\bdisaggregated\b", "disaggregated", "prefill and decode run on different workers"),
    (
        r"\bbasis\b",
        "basis",
        "where single kernels' times come from, since the whole was not benchmarked: measured on this GPU, extrapolated"
        " past the measured sizes, transferred from other tables, or analytic, from the data sheet",
    ),
    (r"90% range", "90% range", "a measurement should fall in it nine times out of ten"),
)


def _texts(page: Page) -> Iterator[str]:
    yield from (page.lead, page.subtitle)
    for block in page.blocks:
        yield block.title
        if isinstance(block, Table):
            yield from block.header
            yield from {cell for row in block.rows for cell in row[: block.text_columns]}
        elif isinstance(block, Chart):
            yield from (block.x_label, block.y_label)


def terms_on(page: Page) -> dict[str, str]:
    text = "\n".join(_texts(page)).lower()
    return {term: meaning for pattern, term, meaning in _TERMS if re.search(pattern, text)}
