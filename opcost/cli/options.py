"""Options about files and output that several commands share. Those of a question come from its specs."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(text: str, default: object = None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, show_default=False if default is None else str(default), **settings)


PredictorFolder = Annotated[str | None, option("An export folder.", "the shipped predictor", metavar="DIR")]
Json = Annotated[bool, option("Print one JSON object.", None, "--json")]
Runs = Annotated[Path | None, option("A table with one case per row; flags fill what it lacks.", metavar="FILE")]
Out = Annotated[Path | None, option("Write the rows to a .csv, .json or .parquet file.", metavar="FILE")]
OutFolder = Annotated[Path, option("The export folder to write.", metavar="DIR")]
Save = Annotated[Path | None, option("Write the winner and its workload, for --config.", metavar="FILE.yaml")]
Explain = Annotated[bool, option("Show the tables and terms behind the estimate.", None, "--explain")]
Report = Annotated[Path | None, option("Write a self-contained HTML page.", metavar="FILE.html")]
