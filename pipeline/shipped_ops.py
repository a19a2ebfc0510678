"""`python -m opcost.pipeline.shipped_ops FOLDER`: keep the shipped op models, and fit only the new tables."""

from __future__ import annotations

import sys
from pathlib import Path

from opcost.models.catalog import Entry, StoredTable
from opcost.models.export import SHIPPED, Export, read_export, write_export
from opcost.models.survey import with_survey
from opcost.pipeline.backends import joblib_backend
from opcost.pipeline.config import load_config
from opcost.pipeline.ops.reading import combine_fingerprints, fingerprint
from opcost.pipeline.ops.recipes import recipe_from
from opcost.pipeline.stages.featurize import with_features
from opcost.pipeline.stages.train import fit_tables, stored_table
from opcost.pipeline.workspace import Workspace, read_index, save_table, write_json


def _table_name(entry: Entry) -> str:
    return "/".join(filter(None, (entry.op, entry.gpu, entry.engine, entry.version)))


def keep_shipped_ops(workspace: Workspace) -> None:
    """The metrics of `evaluate` stay those of the shipped predictor."""
    config = load_config(workspace.config_file)
    shipped = read_export(SHIPPED)
    sections = shipped.sections
    tables = {
        _table_name(each): StoredTable(each, shipped.gpus[each.gpu], shipped.read(each)) for each in shipped.entries
    }
    files = read_index(workspace.folder("tables"))
    kept = [fingerprint(file.load()) for file in files if file.name in tables]
    if combine_fingerprints(kept) != sections["data_fingerprint"]:
        sys.exit("The tables are not those that the shipped op models were fitted to. Run `make shipped`.")
    folder = workspace.fresh_folder("features")
    new = [file.load() for file in files if file.name not in tables]
    featured = [save_table(with_features(table, config.features), folder, number) for number, table in enumerate(new)]
    with joblib_backend(config.parallel):
        fits = fit_tables(featured, recipe_from(config), config)
    tables |= {file.name: stored_table(file, fits[file.name]) for file in featured}
    folder = workspace.fresh_folder("model")
    write_export(with_survey(Export().with_tables(tables[file.name] for file in files)), folder / "ops")
    write_json(folder / "tuning.json", {"settings": sections["config"]["model"]["settings"]})
    workspace.write_metrics("ops", sections["errors"]["ops"])


if __name__ == "__main__":
    keep_shipped_ops(Workspace(Path(sys.argv[1])))
