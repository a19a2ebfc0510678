"""Explanations as tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from opcost.features.ops.attention import FULL_WINDOW
from opcost.models.explanation import Explanation
from opcost.report.page import Block, Page, Table, number, span
from opcost.serving.forward.explanation import ExplainedUse

if TYPE_CHECKING:
    from opcost.cases.op_rows import ExplainedRow

_LEAST_TERM_SHARE = 0.02


def _shape(numbers: Mapping[str, int]) -> str:
    shown = {name: value for name, value in numbers.items() if value not in (0, FULL_WINDOW)}
    return ", ".join(f"{name} {value:,}" for name, value in shown.items())


def _steps(kernel: Explanation) -> Table:
    rows = [
        [name.partition(".")[2].replace("_", " "), name.partition(".")[0], number(ms)]
        for name, ms in kernel.terms_ms.items()
        if ms >= _LEAST_TERM_SHARE * kernel.base_ms
    ]
    if kernel.terms_ms:
        rows.append(["physical base", "serial, plus compute and memory overlapped", number(kernel.base_ms)])
    if kernel.tables:
        learned_ms = kernel.base_ms * kernel.learned_factor
        change = f"{kernel.learned_factor - 1:+.0%}" if kernel.terms_ms else ""
        rows.append([f"after {kernel.learned_by}", change, number(learned_ms)])
    title = f"Terms in {kernel.tables[0].table}" if kernel.tables else "Terms from the data sheet"
    return Table(title, ["term", "", "ms"], rows, text_columns=2)


def kernel_blocks(kernel: Explanation) -> list[Block]:
    if not kernel.tables:
        return [_steps(kernel)]
    used = [
        [
            each.table,
            ", ".join(each.differs_in) or "-",
            f"{each.weight:.0%}",
            number(each.own_ms),
            number(each.carried_ms),
        ]
        for each in kernel.tables
    ]
    nearest = [[_shape(row.numbers), number(row.fitted_ms)] for row in kernel.nearest_rows]
    return [
        Table("Tables used", ["table", "differs in", "weight", "ms there", "ms here"], used, text_columns=2),
        _steps(kernel),
        Table("Nearest measured rows", ["shape", "fitted ms"], nearest),
    ]


def row_page(explained: ExplainedRow) -> Page:
    kernel = explained.kernel
    figures = [
        [f"predicted ({kernel.basis})", number(kernel.predicted_ms)],
        ["90% range", span(kernel.low_ms, kernel.high_ms)],
        ["the data sheet's bound", number(kernel.data_sheet_bound_ms)],
    ]
    if explained.measured_ms:
        figures.append(["in the file", number(explained.measured_ms)])
    return Page(
        f"Row {explained.row}: {kernel.op} on {explained.gpu}",
        [Table("", ["", "ms"], figures), *kernel_blocks(kernel)],
        subtitle=", ".join([*filter(None, kernel.labels.values()), _shape(kernel.numbers)]),
        notes=[*explained.notes, f"to narrow the range, measure {kernel.best_measurement}."],
    )


def _first_table(use: ExplainedUse) -> str:
    if not use.kernel.tables:
        return "the data sheet"
    first, *others = use.kernel.tables
    return first.table + (f" +{len(others)}" if others else "")


def least_sure(uses: Sequence[ExplainedUse]) -> ExplainedUse:
    """One table's rows narrow all its kernels, so this is the first kernel of the op that adds most to the ranges."""
    by_op: dict[str, float] = defaultdict(float)
    for use in uses:
        by_op[use.kernel.op] += use.share_of_range
    op = max(by_op, key=lambda name: by_op[name])
    return max((use for use in uses if use.kernel.op == op), key=lambda use: use.share_of_range)


def uses_blocks(uses: Sequence[ExplainedUse], phase_titles: Mapping[str, str]) -> list[Block]:
    """A table of kernels for each phase, then the least sure kernel in full."""
    blocks: list[Block] = []
    for phase, title in phase_titles.items():
        rows = [
            [
                use.name,
                _first_table(use),
                use.basis,
                number(use.ms),
                f"{use.share_of_time:.0%}",
                f"{use.share_of_range:.0%}",
            ]
            for use in uses
            if use.phase == phase
        ]
        header = ["kernel", "table", "basis", "ms", "of time", "of range"]
        blocks.append(Table(f"Kernels of {title}", header, rows, text_columns=3))
    worst = least_sure(uses)
    kernel = worst.kernel
    summary = [[_shape(kernel.numbers), number(kernel.predicted_ms), span(kernel.low_ms, kernel.high_ms)]]
    title = f"The least sure kernel: one run of {worst.name} in {worst.phase}"
    return [*blocks, Table(title, ["shape", "ms", "90% range"], summary), *kernel_blocks(kernel)]
