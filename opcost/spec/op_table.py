"""What a table of op timings may leave unsaid."""

from pathlib import Path
from typing import Any

from pydantic_core import core_schema

from opcost.spec.fields import Spec, flag, spec
from opcost.values import NAME_OR_FILE, Values

# Its reader judges it, as it does a cell.
_LABEL = Values(str, core_schema.str_schema(), "text")


@spec
class OpTableSpec(Spec):
    TOPIC = "Op table"

    gpu: str | Path | None = flag(NAME_OR_FILE, "A name or a spec file, if the table names no known GPU.", default=None)
    engine: str | None = flag(_LABEL, "The engine, if the table names none.", default=None)
    engine_version: str | None = flag(_LABEL, "The engine's version, if the table names none.", default=None)
    dtype: str | None = flag(_LABEL, "The dtype, if the table has none.", default=None)
    op: str | None = flag(_LABEL, "The op, if the columns do not tell.", default=None)
    column: str | None = flag(_LABEL, "The column of measurements, if its name does not tell.", default=None)
    unit: str | None = flag(_LABEL, "That column's unit: s, ms, us, ns, tflops or gflops.", default=None)


@spec
class OpsCase(OpTableSpec):
    rows: Any = flag(Values(object, core_schema.any_schema(), "a table"), "A DataFrame, or a file.", kw_only=False)
