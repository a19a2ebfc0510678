"""Stage `featurize`: each table's rows with their FLOPs, bytes, intensity, op features and GPU figures."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from opcost.features.matrix import work_features
from opcost.features.op_rows import label_groups
from opcost.features.progress import progress
from opcost.features.tables import Table
from opcost.pipeline.config import Config
from opcost.pipeline.workspace import Workspace, read_index, save_table, write_index

_GPU_FIGURES = ("mem_bw_gb_s", "bf16_tflops", "fp8_tflops", "sm_count", "l2_mb")


def with_features(table: Table) -> pd.DataFrame:
    op, gpu = table.op, table.gpu
    parts = [
        pd.DataFrame(work_features(op, shape, gpu) | op.features(shape, gpu), index=table.rows.index[positions])
        for positions, shape in label_groups(op, table.rows)
    ]
    figures = {name: getattr(gpu, name) for name in _GPU_FIGURES}
    return table.rows.join(pd.concat(parts).astype("float32")).assign(**figures)


def run(config: Config, workspace: Workspace) -> None:
    files, folder = read_index(workspace.folder("tables")), workspace.fresh_folder("features")
    written = []
    for number, file in enumerate(progress(files, len(files), "Computing features")):
        table = file.load()
        written.append(save_table(replace(table, rows=with_features(table)), folder, number))
    write_index(written, folder)
