"""An answer in each of its forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opcost.report.estimate_pages import estimate_page
from opcost.report.page import Page
from opcost.results import Estimate, flat_result

if TYPE_CHECKING:
    import pandas as pd

    from opcost.plan.result import Plan


@dataclass(frozen=True)
class Answer:
    page: Page
    # The JSON object, and what goes to a file of rows.
    result: Mapping[str, Any]
    rows: Sequence[Mapping[str, Any]] | Plan
    # The flat result that it is about, if there is one such.
    figures: Mapping[str, Any] | None = None
    # Of a plan: its winner as flags. Empty if none describe it.
    config: Mapping[str, Any] | None = None

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows) if isinstance(self.rows, Sequence) else self.rows.to_frame()


def estimate_answer(estimate: Estimate) -> Answer:
    row = {**estimate.inputs, **flat_result(estimate)}
    return Answer(estimate_page(estimate), estimate.to_dict(), [row], row)
