"""What an export's fitted tables say about each other."""

from __future__ import annotations

from opcost.models.export import Export
from opcost.models.table_check import with_table_check


def with_survey(export: Export) -> Export:
    """Compare the tables, and store the findings in the export. No table is refitted."""
    return with_table_check(export)
