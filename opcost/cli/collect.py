"""`opcost collect`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.context import open_context
from opcost.errors import InputError
from opcost.files.op_tables.collected import PLAIN_PYTORCH, SPEC_FILE
from opcost.hardware.platforms import CPU
from opcost.report.page import Page, Table
from opcost.report.terminal import print_json, print_page

_FILED_AS = {"": "every engine", PLAIN_PYTORCH: "no engine"}
_FALLBACK_NOTE = (
    "Rows filed for no engine timed a kernel that the engines do not run here, so the public tables still answer for"
    " those. With vLLM installed beside opcost, a new folder gets its kernels wherever collect can call them."
)


def _fit_command(out: Path) -> str:
    predictor = out.parent / f"{out.resolve().name}_predictor" if out.name else Path("../predictor")
    return shlex.join(
        map(str, ["opcost", "fit", out, "--gpu", out / SPEC_FILE, "--base", "default", "--out", predictor])
    )


def collect(
    out: Annotated[Path, typer.Option(help="The folder for the tables and gpu.yaml. A rerun resumes.", metavar="DIR")],
    device: Annotated[str | None, o.option("cuda, cuda:1, xpu, mps or cpu.", "the machine's accelerator")] = None,
    minutes: Annotated[float, typer.Option(help="How long to measure.")] = 10,
    model: Annotated[list[str] | None, o.option("Time this model's shapes first. Repeatable.", "a general set")] = None,
    dtype: Annotated[list[str] | None, o.option("A weight format to time. Repeatable.", "bf16 and fp8")] = None,
    gpu: Annotated[str | None, o.option("The device's name or spec file.", "what it reports")] = None,
    dry_run: Annotated[bool, o.option("Only write the shapes, for your own harness.", None, "--dry-run")] = False,
    predictor: o.PredictorFolder = None,
    as_json: o.Json = False,
) -> None:
    """Time kernels on this machine's device, and write tables for `opcost fit`."""
    from opcost.collect import session

    dtypes = [name for listed in dtype or () for name in listed.split(",")]
    request = session.CollectRequest(
        out=out, minutes=minutes, device=device, gpu=gpu, models=model or (), dtypes=dtypes
    )
    context = open_context(predictor)
    summary: dict[str, object] = {"out": str(out), "next": _fit_command(out)}
    if dry_run:
        spec, planned, paths = session.write_dry_run(context, request)
        summary |= {"gpu": spec.name, "shapes": len(planned), "files": [str(path) for path in paths]}
        files = Table("", ["shapes, the most valuable first"], [[str(path)] for path in paths])
        page = Page(f"Wrote {len(planned):,} shapes for {spec.name}", [files])
    else:
        spec, tally = session.collect(context, request)
        skipped = +tally.skipped
        if not any(out.glob("*.csv")):
            causes = "; ".join(f"{count:,} {reason}" for reason, count in skipped.most_common(3))
            raise InputError(f"no shape was timed ({causes}). Give more --minutes.")
        timed = sorted((+tally.timed).items())
        tables = [{"op": op, "kernel": kernel, "framework": name, "rows": rows} for (op, kernel, name), rows in timed]
        summary |= {"gpu": spec.name, "timed": tables, "skipped": skipped, "warnings": tally.warnings}
        cells = [[op, kernel, _FILED_AS.get(name, name), f"{rows:,}"] for (op, kernel, name), rows in timed]
        blocks = [
            Table("", ["op", "kernel", "filed for", "rows"], cells, text_columns=3),
            Table("", ["not timed", "shapes"], [[reason, f"{count:,}"] for reason, count in skipped.most_common()]),
        ]
        has_fallback = spec.platform is not CPU and any(name == PLAIN_PYTORCH for _, _, name in tally.timed)
        notes = [_FALLBACK_NOTE] if has_fallback else []
        page = Page(f"Timed {tally.timed.total():,} shapes on {spec.name}", blocks, notes=notes)
    if as_json:
        print_json(summary)
        return
    print_page(page)
    print("\nFill in latency_ms, the time of one call. Then run:" if dry_run else "\nNext, run:")
    print(_fit_command(out))
