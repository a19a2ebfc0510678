"""How the time to fit one table grows with its rows.

python benchmarks/fit_scaling.py TABLE_FILE
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from opcost.files.op_tables.rows import TableDefaults
from opcost.files.op_tables.tables import QualityReport, build_tables
from opcost.models.training import Recipe, train_table
from opcost.pipeline.ops.reading import read_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    report = QualityReport()
    table = build_tables(read_files([parser.parse_args().table], TableDefaults(), report), report)[0]
    previous_s = None
    for rows in (len(table.rows) // 100, len(table.rows) // 10, len(table.rows)):
        started = time.perf_counter()
        train_table(replace(table, rows=table.rows.sample(rows, random_state=0).reset_index(drop=True)), Recipe())
        seconds = time.perf_counter() - started
        print(
            f"{rows:>9,} rows: {seconds:6.2f} s"
            + (f", {seconds / previous_s:.1f} times the last" if previous_s else "")
        )
        previous_s = seconds


if __name__ == "__main__":
    main()
