"""Pages and JSON on stdout."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from opcost.cli.page import Page, Table

_BAR_CELLS = 10
_PIPED_WIDTH = 200


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, default=str, allow_nan=False))


def _printable(text: str) -> str:
    """Cells can hold a file's text, which must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _draw(table: Table) -> Any:
    from rich import box
    from rich.table import Table as RichTable

    drawn = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), show_header=any(table.header)
    )
    for position, name in enumerate(table.header):
        drawn.add_column(
            _printable(name), justify="left" if position < table.text_columns else "right", overflow="fold"
        )
    if table.shares:
        drawn.add_column("share", no_wrap=True)
    for position, row in enumerate(table.rows):
        bar = (
            [f"{table.shares[position]:4.0%} {'#' * round(_BAR_CELLS * table.shares[position])}"]
            if table.shares
            else []
        )
        drawn.add_row(*map(_printable, row), *bar)
    return drawn


def print_page(page: Page, *, stderr: bool = False) -> None:
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPED_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr, width=width)
    for text, style in ((page.title, "bold"), (page.subtitle, "dim")):
        if text:
            console.print(_printable(text), style=style)
    for table in (block for block in page.blocks if isinstance(block, Table)):
        console.print()
        if table.title:
            console.print(_printable(table.title), style="bold")
        console.print(_draw(table))
    if page.commands or page.notes:
        console.print()
    for line in (*page.commands, *(f"note: {note}" for note in page.notes)):
        console.print(_printable(line), soft_wrap=True)
