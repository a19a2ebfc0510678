"""A page as one HTML file, with no scripts and nothing to fetch. All text is escaped."""

from __future__ import annotations

import re
from html import escape
from pathlib import Path
from typing import assert_never

from opcost.report.chart import render_chart
from opcost.report.page import Block, Chart, Page, Script, Table
from opcost.report.terms import terms_on

STYLE_FILE = Path(__file__).with_name("report.css")
# Tables that need more characters than these show each row as a card: on a phone, and on a tablet too.
_PHONE_CHARACTERS = 44
_TABLET_CHARACTERS = 72
_PADDING_CHARACTERS = 2


def _longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)


def _width_class(table: Table) -> str:
    """Text and headers wrap between words; figures do not."""
    characters = len("share") + _PADDING_CHARACTERS if table.shares else 0
    for column, name in enumerate(table.header):
        width_of = _longest_word if column < table.text_columns else len
        cells = [width_of(row[column]) for row in table.rows]
        characters += max([_longest_word(name), *cells]) + _PADDING_CHARACTERS
    if characters > _TABLET_CHARACTERS:
        return "widest"
    return "wide" if characters > _PHONE_CHARACTERS else "narrow"


def _row(table: Table, position: int) -> str:
    cells = []
    for column, (name, cell) in enumerate(zip(table.header, table.rows[position], strict=True)):
        kind = ' class="text"' if column < table.text_columns else ""
        cells.append(f'<td{kind} data-label="{escape(name)}">{escape(cell)}</td>')
    if table.shares:
        share = table.shares[position]
        cells.append(
            f'<td data-label="share">{share:.0%}</td><td class="bar"><div style="width:{share:.1%}"></div></td>'
        )
    kind = ' class="failing"' if table.failing and table.failing[position] else ""
    return f"<tr{kind}>{''.join(cells)}</tr>"


def _table(table: Table) -> str:
    head = [
        f'<th class="text">{escape(name)}</th>' if column < table.text_columns else f"<th>{escape(name)}</th>"
        for column, name in enumerate(table.header)
    ]
    if table.shares:
        head.append('<th>share</th><th class="bar"></th>')
    body = "".join(_row(table, position) for position in range(len(table.rows)))
    return (
        f'<div class="scroll"><table class="{_width_class(table)}">'
        f"<thead><tr>{''.join(head)}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _text(text: str) -> str:
    """A browser would break a line at any of a flag's hyphens."""
    return re.sub(r"(?<![\w-])--[\w-]+", r'<span class="flag">\g<0></span>', escape(text))


def _paragraph(kind: str, text: str) -> str:
    return f'<p class="{kind}">{_text(text)}</p>' if text else ""


def _links(page: Page) -> str:
    """To the commands, which a reader comes back for."""
    scripts = [(place, block) for place, block in enumerate(page.blocks) if isinstance(block, Script)]
    links = [f'<a href="#part-{place}">{escape(block.title)}</a>' for place, block in scripts]
    return f"<nav>{''.join(links)}</nav>" if links else ""


def _block(place: int, block: Block) -> str:
    heading = f"<h2>{escape(block.title)}</h2>" if block.title else ""
    match block:
        case Table():
            return heading + _table(block) + _paragraph("soft", block.caption)
        case Chart():
            return heading + render_chart(block) + _paragraph("soft", block.caption)
        case Script():
            shown = (f"{_paragraph('comment', each.comment)}<pre>{_text(each.text)}</pre>" for each in block.commands)
            return f'<section id="part-{place}">{heading}{"".join(shown)}</section>'
        case _:
            assert_never(block)


def _list(title: str, items: list[str]) -> str:
    return f"<h2>{title}</h2><ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>" if items else ""


def render_body(page: Page) -> str:
    body = [
        _paragraph("lead", page.lead),
        _links(page),
        f"<h1>{escape(page.title)}</h1>",
        _paragraph("soft", page.subtitle),
        *(_block(*each) for each in enumerate(page.blocks)),
        _list("Notes", [_text(note) for note in page.notes]),
        _list("Terms", [f"<b>{term}</b>: {escape(meaning)}" for term, meaning in terms_on(page).items()]),
    ]
    return "\n".join(filter(None, body))


def render_html(page: Page) -> str:
    style = STYLE_FILE.read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>opcost: {escape(page.title)}</title><style>{style}</style></head>\n<body>\n"
        f"{render_body(page)}\n</body></html>\n"
    )
