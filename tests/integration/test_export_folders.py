"""Whatever happens while an export is written, nothing that a user made is lost."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from opcost.errors import InputError
from opcost.models import export as export_module
from opcost.models.export import SHIPPED, Export, read_export, write_export
from opcost.models.export_writing import save_export

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "export_format_1"
FIT = "fit --dtype bf16 --gpu l4 --model roofline --out own"
# For each n, a child process is killed, with no clean-up, at its n-th call that changes the disk.
KILLED_WRITES = """
import itertools, os, signal, sys
from dataclasses import replace
from pathlib import Path
from opcost.models.export import read_export, write_export
whole, folder = read_export(Path(sys.argv[1])), Path(sys.argv[2])
for survived in itertools.count():
    write_export(replace(whole, entries=whole.entries[:1]), folder)
    if (child := os.fork()) == 0:
        calls = itertools.count()
        def count(event, arguments):
            changes = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and "w" in str(arguments[1]))
            if changes and next(calls) == survived:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        write_export(replace(whole, entries=whole.entries[1:3]), folder)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    print(len(read_export(folder).entries), flush=True)
    if not os.WIFSIGNALED(status):
        break
"""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "stored")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def calibrated(base, scope, value):
    earlier = base.sections.get("serving_calibrations", {})
    return base.with_sections(serving_calibrations={**earlier, scope: {"costs": {"step_host_ms": value}, "widths": {}}})


def test_fit_drops_no_other_table_unless_asked(cli, toy_gemm):
    for version in ("1.0", "2.0"):
        toy_gemm.assign(version=version).to_csv(f"{version}.csv", index=False)

    def versions():
        return [entry.version for entry in read_export(Path("own")).entries]

    assert cli(FIT, "1.0.csv").code == 0
    cli(FIT, "2.0.csv").assert_refused("would lose the table 'l4 1.0 gemm'", "--base own", "--overwrite")
    cli(FIT, "1.0.csv --dtype fp8").assert_refused("would lose the table 'l4 1.0 gemm'")
    toy_gemm.assign(version="1.0").head(24).to_csv("fewer.csv", index=False)
    toy_gemm.assign(version="1.0", latency=2 * toy_gemm.latency).to_csv("other.csv", index=False)
    for name in ("fewer.csv", "other.csv"):
        cli(FIT, name).assert_refused("would lose the table 'l4 1.0 gemm' (168 rows)")
    assert (cli(FIT, "1.0.csv").code, versions()) == (0, ["1.0"])
    assert (cli(FIT, "2.0.csv --base own").code, versions()) == (0, ["1.0", "2.0"])
    assert (cli(FIT, "2.0.csv --overwrite").code, versions()) == (0, ["2.0"])


def test_the_shipped_table_of_the_same_name_does_not_stand_in_for_a_users_fit(cli, toy_gemm):
    shipped = read_export(SHIPPED)
    twin = next(entry for entry in shipped.entries if entry.op == "gemm" and entry.gpu == "l40s")
    toy_gemm.assign(device=twin.gpu, engine=twin.engine, version=twin.version).to_csv("gemm.csv", index=False)
    assert cli("fit gemm.csv --dtype bf16 --model roofline --out own").code == 0
    with pytest.raises(InputError, match=f"would lose the table '{twin.name}'"):
        save_export(calibrated(shipped, "l4/vllm", 1), Path("own"))


def test_neither_fit_nor_the_pipeline_drops_a_calibration(cli, toy_gemm):
    toy_gemm.to_csv("gemm.csv", index=False)
    assert cli(FIT, "gemm.csv").code == 0
    fitted = read_export(Path("own"))
    save_export(calibrated(fitted, "l4/vllm", 1), Path("own"))
    cli(FIT, "gemm.csv").assert_refused("would lose the serving calibration of l4/vllm")
    shutil.copytree("own", "out/export")
    cli("pipeline data=sample output_dir=out").assert_refused("opcost calibrate", "another output_dir")


def test_a_damaged_or_newer_export_is_not_replaced_unless_asked(cli, toy_gemm):
    toy_gemm.to_csv("gemm.csv", index=False)
    Path("own").mkdir()
    Path("own/manifest.json").write_text('{"format": "opcost-export", "format_version": 99}')
    cli(FIT, "gemm.csv").assert_refused("a newer release", "--overwrite")
    assert cli(FIT, "gemm.csv --overwrite").code == 0


def test_of_two_writers_one_wins_and_the_other_is_told(stored):
    base = read_export(stored)
    start = threading.Barrier(2)

    def write(scope):
        start.wait()
        save_export(calibrated(base, scope, 1), stored)
        return scope

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, scope) for scope in ("first", "second")]
    (winner,) = [writer.result() for writer in writers if not writer.exception()]
    (refusal,) = [writer.exception() for writer in writers if writer.exception()]
    assert f"would lose the serving calibration of {winner}" in str(refusal)
    assert read_export(stored).sections["serving_calibrations"].keys() & {"first", "second"} == {winner}


def test_a_writer_with_a_stale_base_does_not_undo_a_recalibration(tmp_path):
    base = calibrated(Export(), "a", 1)
    write_export(base, tmp_path / "out")
    save_export(calibrated(base, "a", 2), tmp_path / "out", overwrite=True)
    with pytest.raises(InputError, match="would lose the serving calibration of a"):
        save_export(calibrated(base, "b", 1), tmp_path / "out")


def test_a_reader_that_a_writer_overtakes_gets_the_new_export(stored, monkeypatch):
    whole = read_export(stored)
    read_manifest = export_module.read_manifest

    def overtaken(folder):
        export = read_manifest(folder)
        write_export(replace(whole, entries=whole.entries[:2]), stored)
        return export

    monkeypatch.setattr(export_module, "read_manifest", overtaken)
    assert len(read_export(stored).entries) == 2


@pytest.mark.parametrize("files_that_fit", [0, 1, 2])
@pytest.mark.parametrize("first_write", [True, False])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, files_that_fit, first_write):
    whole = read_export(FORMAT_1)
    folder = tmp_path / "out"
    if not first_write:
        write_export(replace(whole, entries=whole.entries[:1]), folder)
    before = files_in(folder)
    room = iter(range(files_that_fit))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match="no space left"):
        write_export(replace(whole, entries=whole.entries[1:3]), folder)
    assert (files_in(folder), folder.exists()) == (before, not first_write)


def test_a_kill_at_any_point_of_a_write_leaves_the_old_or_the_new_export(tmp_path):
    command = [sys.executable, "-c", KILLED_WRITES, FORMAT_1, tmp_path / "out"]
    tables_seen = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert (len(tables_seen) > 6, set(tables_seen), tables_seen[-1]) == (True, {"1", "2"}, "2")
    assert not list((tmp_path / "out").rglob("*.partial"))
