"""From a form's flags to its reply."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from opcost.context import Context
from opcost.errors import DoesNotFitError, InputError
from opcost.files.config_file import PREDICTOR, config_text
from opcost.files.row_writing import delimited_chunks
from opcost.report.html import render_body, render_html
from opcost.report.labels import is_unused, metric_label
from opcost.report.load_curve import estimate_cells
from opcost.spec.fields import as_options, as_text, plain_values
from opcost.spec.question import GivenFlags
from opcost.web.asking import refusal_of
from opcost.web.forms import Form
from opcost.web.replies import Figure, Refusal, Reply
from opcost.web.uploads import without_folders

_KERNEL_TIMES = {
    "measured": "were measured on this GPU",
    "extrapolated": "were measured on this GPU, but in part at other sizes",
    "transferred": "are in part carried over from other GPUs, engines or formats",
    "analytic": "come in part from the GPU's data sheet",
}


def _figures(names: Sequence[str], row: Mapping[str, Any]) -> list[Figure]:
    shown = [name for name in names if row.get(name) and not is_unused(name, row)]
    cells = {name: estimate_cells(row, name) for name in shown}
    return [Figure(label=metric_label(name), value=value, range=bounds) for name, (value, bounds) in cells.items()]


def _rests_on(basis: str) -> str:
    return f"The answer rests on kernel times that {_KERNEL_TIMES[basis]}. This very setup was not benchmarked."


def _link(form: Form, flags: GivenFlags) -> str:
    texts = {name: value if isinstance(value, tuple) else as_text(value) for name, value in flags.items()}
    return "/?" + urlencode({"ask": form.name, **texts}, doseq=True, safe=",/")


def _command(form: Form, flags: GivenFlags) -> str:
    """The model goes first, as an argument."""
    options = as_options({"model": flags["model"], **flags}).removeprefix("--model ")
    return f"opcost {form.command} {options}"


def reply_to(form: Form, flags: GivenFlags, context: Context, predictor: str | None) -> Reply | Refusal:
    try:
        answer = form.answer(context, flags)
    except (InputError, DoesNotFitError) as error:
        return refusal_of(error, form.question, flags)
    page = answer.page
    own = {PREDICTOR: predictor} if predictor else {}
    reply = {
        "result": answer.result,
        "title": page.title,
        "lead": page.lead,
        "html": render_body(replace(page, lead="", notes=())),
        "notes": page.notes,
        "command": _command(form, flags | own),
        "files": {
            f"{form.name}.yaml": config_text({**(answer.config or plain_values(flags)), **own}),
            f"{form.name}.csv": "".join(delimited_chunks(answer.to_frame())),
            f"{form.name}.html": render_html(page),
        },
    }
    return Reply(
        **json.loads(without_folders(json.dumps(reply, default=str), str(flags))),
        figures=_figures(form.headline, answer.figures) if answer.figures else [],
        rests_on=_rests_on((answer.figures or answer.result["rows"][0])["basis"]),
        link=_link(form, flags),
    )
