"""`python -m opcost.pipeline.shipped_ops FOLDER`: the shipped op models, as if `train` and `evaluate` had made them."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from opcost.models.export import SHIPPED, read_export, write_export
from opcost.models.transfer import SECTION as TRANSFER
from opcost.pipeline.workspace import Workspace, read_json, write_json


def keep_shipped_ops(workspace: Workspace) -> None:
    shipped = read_export(SHIPPED)
    sections = shipped.sections
    if read_json(workspace.folder("tables") / "fingerprint.json") != sections["data_fingerprint"]:
        sys.exit("The tables are not those that the shipped op models were fitted to. Run `make shipped`.")
    folder = workspace.fresh_folder("model")
    write_export(replace(shipped, sections={TRANSFER: sections[TRANSFER]}), folder / "ops")
    write_json(folder / "tuning.json", {"settings": sections["config"]["model"]["settings"]})
    workspace.write_metrics("ops", sections["errors"]["ops"])


if __name__ == "__main__":
    keep_shipped_ops(Workspace(Path(sys.argv[1])))
