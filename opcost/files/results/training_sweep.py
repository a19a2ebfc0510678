"""A training sweep like the sample's: one GPU, and a list of results by micro-batch and length."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping

import pandas as pd

from opcost.errors import InputError
from opcost.files.results.record import Record, flatten
from opcost.files.sheet import Sheet

TOOL = "a training sweep"
_NOT_COMPILED = (None, "false", "eager", "off", "no")
_logger = logging.getLogger(__name__)


def is_sweep(values: Mapping[str, object]) -> bool:
    return isinstance(values.get("results"), list)


def read_sweep(sweep: Record) -> Sheet:
    listed_gpus = sweep.values.get("gpu")
    if isinstance(listed_gpus, list) and len(listed_gpus) > 1:
        _logger.warning(
            "%s: it lists %d GPUs. Each run counts as one GPU's, unless --gpus says otherwise.",
            sweep.path,
            len(listed_gpus),
        )
    results = sweep.values["results"]
    assert isinstance(results, list)
    rows = {}
    skipped = Counter[str]()
    for number, values in enumerate(results, start=1):
        result = Record(TOOL, sweep.path, number, flatten(values) if isinstance(values, dict) else {})
        if result.text("tok_s") is None and result.values.keys() & {"error", "oom"}:
            skipped["run that failed"] += 1
            continue
        compile_mode = result.text("compile")
        rows[number] = {
            "gpu": sweep.text("gpu"),
            "micro_batch": result.require("the key 'mb'", "mb", whole=True),
            "seq_len": result.require("the key 'ctx'", "ctx", whole=True),
            "compile": (compile_mode and compile_mode.lower()) not in _NOT_COMPILED,
            "measured_tokens_per_s": result.require("the key 'tok_s'", "tok_s"),
            "measured_peak_memory_gb": result.number("peak_gb") or None,
        }
    if not rows:
        raise InputError(f"{sweep.path}: the sweep holds no finished run.")
    return Sheet(str(sweep.path), pd.DataFrame.from_dict(rows, orient="index"), skipped)
