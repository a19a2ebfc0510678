"""Stage `featurize`: each table's rows with the chosen features, which `train` reads."""

from __future__ import annotations

from dataclasses import replace

from opcost.errors import InputError
from opcost.features.matrix import BASE_FEATURES, FeatureSet
from opcost.files.op_tables.tables import OpTable
from opcost.models.estimators import table_features
from opcost.pipeline.config import Config
from opcost.pipeline.workspace import Workspace, read_index, save_table, write_index
from opcost.progress import progress


def with_features(table: OpTable, features: FeatureSet) -> OpTable:
    """The sizes are columns already, and the base's features exist only once it is fitted."""
    names = features.names(table.op, table.gpu)
    if not names:
        raise InputError(f"the feature set '{features.name}' leaves {table.op.name} no feature.")
    added = [name for name in names if name not in (*table.rows.columns, *BASE_FEATURES)]
    return replace(table, rows=table.rows.join(table_features(table.op, table.rows, table.gpu)[added]))


def run(config: Config, workspace: Workspace) -> None:
    files = read_index(workspace.folder("tables"))
    folder = workspace.fresh_folder("features")
    written = []
    for number, file in enumerate(progress(files, len(files), "Computing features")):
        written.append(save_table(with_features(file.load(), config.features), folder, number))
    write_index(written, folder)
