"""`opcost calibrate`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opcost.cli import options as o
from opcost.cli.flags import with_flags
from opcost.context import open_context
from opcost.errors import InputError
from opcost.models.export import MANIFEST, is_export
from opcost.models.export_writing import check_destination, save_export
from opcost.report.page import Page, Table
from opcost.report.terminal import print_json, print_page
from opcost.spec.cases import SimulationCase, TrainingCase
from opcost.spec.question import GivenFlags, Question
from opcost.spec.workload import RECORDED_FLAGS

if TYPE_CHECKING:
    from opcost.pipeline.runs.calibrate import Calibration

_logger = logging.getLogger(__name__)


def _of_the_tested_server(from_file: GivenFlags, typed: GivenFlags) -> GivenFlags:
    """Each run has its own load, and a plan's check tests one replica unless the fleet is disaggregated."""
    flags = {name: value for name, value in from_file.items() if name not in RECORDED_FLAGS}
    if flags.get("replicas", 1) > 1 and not flags.get("prefill_workers") and "replicas" not in typed:
        _logger.info(
            "The runs are taken to be of one replica. If they cover all, give --replicas %d.", flags.pop("replicas")
        )
    return flags


@with_flags(Question([SimulationCase, TrainingCase]), model_is_argument=False, adapt_config=_of_the_tested_server)
def calibrate(
    flags: GivenFlags,
    files: Annotated[
        list[Path],
        typer.Argument(help="Results, start-up logs, tables of runs, exports, or folders."),
    ],
    out: o.OutFolder,
    predictor: Annotated[
        str | None,
        o.option("The export to start from.", "--out's, else the shipped one", "--predictor", "--base"),
    ] = None,
    overwrite: Annotated[
        bool,
        o.option("Replace the export in --out, even if its tables or calibrations are lost.", None, "--overwrite"),
    ] = False,
    force: Annotated[bool, o.option("Write it even if it fails its checks.", None, "--force")] = False,
    as_json: o.Json = False,
) -> None:
    """Adjust a predictor to measured runs and start-up logs. Flags supply what the files omit."""
    from opcost.pipeline.runs.calibrate import calibrate
    from opcost.pipeline.runs.calibration_runs import read_measured_runs
    from opcost.pipeline.runs.kept_runs import runs_of_exports

    check_destination(out)
    if predictor is None and not overwrite and (out / MANIFEST).exists():
        predictor = str(out)
    exports = [path for path in files if is_export(path)]
    context = open_context(predictor)
    check_destination(out, base=context.export, overwrite=overwrite)
    context, runs = runs_of_exports(context, exports)
    if others := [path for path in files if path not in exports]:
        for purpose, found in read_measured_runs(others, flags).items():
            runs[purpose] += found
    calibration = calibrate(context, runs)
    is_written = force or not calibration.doubts
    if is_written:
        save_export(calibration.export, out, overwrite=overwrite)
    for doubt in calibration.doubts:
        _logger.warning("%s", doubt)
    if as_json:
        print_json(_summary(calibration, out if is_written else None))
    else:
        print_page(_page(calibration, out if is_written else None))
    if not is_written:
        raise InputError("the calibration failed its checks, so nothing was written. To have it anyway, give --force.")


def _summary(calibration: "Calibration", out: Path | None) -> dict[str, object]:
    return {
        "out": out and str(out),
        "errors": [asdict(outcome) for outcome in calibration.outcomes],
        "caches": [asdict(cache) for cache in calibration.caches],
        "recommended": not calibration.doubts,
        "warnings": calibration.doubts,
    }


def _page(calibration: "Calibration", out: Path | None) -> Page:
    tables = []
    notes = []
    if calibration.caches:
        rows = [
            [each.scope, f"{each.estimated_tokens:,}", f"{each.logged_tokens:,}", f"{each.correction_gb:+.1f}"]
            for each in calibration.caches
        ]
        tables.append(Table("Tokens in the KV cache", ["for", "before", "as logged", "correction (GB)"], rows))
    if calibration.outcomes:
        rows = [
            [each.scope, each.metric, str(each.runs), _percent(each.before_pct), _percent(each.after_pct)]
            for each in calibration.outcomes
        ]
        header = ["for", "metric", "runs", "before", "after (leave-one-out)"]
        tables.append(Table("Mean error", header, rows, text_columns=2))
    if any(each.after_pct is None for each in calibration.outcomes):
        notes.append("one run cannot be left out; give at least three.")
    if out is None:
        return Page("This calibration is not to be relied on: see the warnings.", tables, notes=notes)
    if calibration.doubts:
        return Page(f"Wrote {out}, but do not rely on it: see the warnings.", tables, notes=notes)
    return Page(f"Wrote {out}. Use it with --predictor {out}", tables, notes=notes)


def _percent(error_pct: float | None) -> str:
    return "-" if error_pct is None else f"{error_pct:.1f}%"
