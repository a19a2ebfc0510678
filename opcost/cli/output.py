"""Where a command's result goes: the terminal, JSON, a file of rows, or an HTML report."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from opcost.answers.answer import Answer
from opcost.errors import InputError
from opcost.files.row_writing import check_not_an_input, write_output, write_rows
from opcost.report.page import Page
from opcost.report.terminal import print_json, print_page


@dataclass(frozen=True)
class Destination:
    as_json: bool
    out: Path | None
    report: Path | None
    input_file: Path | None = None
    # That of --requests-out or --save.
    extra_file: Path | None = None

    @property
    def _files(self) -> list[Path]:
        return [path for path in (self.out, self.report, self.extra_file) if path]

    def check_not_inputs(self) -> None:
        """Before the first is written, so that a refused command writes nothing."""
        for path in self._files:
            check_not_an_input(path)

    def __post_init__(self) -> None:
        for path in self._files:
            if path.is_dir():
                raise InputError(f"{path}: it is a folder; give a file name.")
            if self.input_file and path.resolve() == self.input_file.resolve():
                raise InputError(f"{path}: it is the input file, which is not overwritten. Choose another name.")
            if sum(path.resolve() == other.resolve() for other in self._files) > 1:
                raise InputError(f"{path}: two outputs name the same file; one would replace the other.")
            if path.suffix.lower() in (".xlsx", ".xls"):
                raise InputError(f"{path}: no workbook is written. Rows go to .csv, .tsv, .json, .jsonl or .parquet.")

    def write_report(self, page: Page) -> None:
        self.check_not_inputs()
        if self.report:
            from opcost.report.html import render_html

            write_output(self.report, lambda file: file.write_text(render_html(page), encoding="utf-8"))

    def show(self, answer: Answer) -> None:
        self.write_report(answer.page)
        if self.out:
            write_rows(answer.to_frame(), self.out)
        if self.as_json:
            print_json(answer.result)
        else:
            print_page(answer.page)

    def show_plan(self, answer: Answer, predictor: str | None) -> None:
        if path := self.extra_file:
            from opcost.files.config_file import PREDICTOR, config_text

            if not answer.config:
                raise InputError(
                    "no flags describe the winner's prefill workers, so it cannot be saved. Give --search simulate."
                )
            text = config_text({**answer.config, PREDICTOR: predictor}, path)
            self.check_not_inputs()
            write_output(path, lambda file: file.write_text(text, encoding="utf-8"))
        self.show(answer)
