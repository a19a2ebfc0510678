"""The steps that vLLM logs with `--enable-logging-iteration-details`."""

from __future__ import annotations

import re
from pathlib import Path

import pandas as pd

from opcost.files.sheet import Sheet

_STEP = re.compile(
    r"Iteration\((?P<number>\d+)\): (?P<prompts>\d+) context requests, (?P<prompt_tokens>\d+) context tokens,"
    r" (?P<decoding>\d+) generation requests, (?P<generated>\d+) generation tokens,"
    r" iteration elapsed time: (?P<measured_step_ms>\d+(?:\.\d+)?) ms(?! \(dummy)"
    r"(?:, \w+ KV cache usage: (?P<cache_use_pct>\d+(?:\.\d+)?)%)?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(\d\d:\d\d:\d\d)")
# In a second with fewer steps, the one that straddles its end hides the little time between them.
_LEAST_STEPS_A_SECOND = 10


def _unlogged_ms(steps: pd.DataFrame, clock: pd.Series) -> float:
    """Before 0.36, vLLM times only its wait for a step's result. Seconds without a pause show what each step adds."""
    following = steps.shift(-1)
    is_busy = (steps.decoding > 0) & (following.decoding > 0) & (following.number == steps.number + 1)
    seconds = steps.assign(is_busy=is_busy & clock.notna()).groupby(clock.ne(clock.shift()).cumsum())
    whole = seconds.is_busy.all() & (seconds.size() >= _LEAST_STEPS_A_SECOND)
    # A second is whole only if the one before it ended busy.
    whole &= seconds.is_busy.last().shift(fill_value=False)
    if not whole.any():
        return 0.0
    return max(0.0, (1000 - seconds.measured_step_ms.sum()[whole]).sum() / seconds.size()[whole].sum())


def read_iterations(text: str, path: Path) -> Sheet | None:
    """One row for each step that has a time, or None for any other text."""
    if not _STEP.search(text):
        return None
    lines = pd.Series(text.split("\n")).str.normalize("NFKC")
    lines.index += 1
    steps = lines.str.extract(_STEP).dropna(subset="number").astype(float)
    steps["measured_step_ms"] += _unlogged_ms(steps, lines[steps.index].str.extract(_CLOCK, expand=False))
    sheet = Sheet(str(path), steps)
    faults = {
        "the step verified drafts": steps.generated > steps.decoding,
        "the step is empty": (steps.prompts + steps.decoding == 0) | (steps.measured_step_ms == 0),
    }
    for fault, rows in faults.items():
        sheet.skipped.update({fault: int(rows.sum())} if rows.any() else {})
    return sheet.select(~pd.concat(faults, axis=1).any(axis=1))
