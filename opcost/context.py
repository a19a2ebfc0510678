"""What all estimates from one export share: its op models, its fitted parameters and their caches."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from opcost.engines.resolve import Resolver
from opcost.models.bank import OpBank
from opcost.models.export import SHIPPED, Export, read_export
from opcost.serving.forward.curves import CurveCache


class Context(Resolver):
    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self.bank = OpBank(export)
        self.curve_cache = CurveCache(self.bank)

    def __reduce__(self) -> tuple[type[Context], tuple[Export]]:
        """The caches are left behind, and the tables go along, so that a pickle opens on any machine."""
        export = self.export
        return Context, (replace(export, contents={entry.sha256: export.read(entry) for entry in export.entries}),)


def open_context(path: str | Path | None = None) -> Context:
    return Context(read_export(SHIPPED if path is None or path == "default" else Path(path)))
