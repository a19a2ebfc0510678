"""Fail if a source that dvc.yaml names has changed since dvc.lock was written. It needs no outputs and no data."""

import sys
from collections.abc import Iterator

from dvc.repo import Repo


def stale_sources(changes: list[str | dict]) -> Iterator[str]:
    for change in changes:
        if isinstance(change, str):
            yield change
        else:
            yield from (path for path in change.get("changed deps", ()) if not path.startswith("outputs/"))


stale = {stage: list(stale_sources(changes)) for stage, changes in Repo().status().items()}
if lines := [f"  {stage}: {', '.join(sources)}" for stage, sources in stale.items() if sources]:
    sys.exit("\n".join(["dvc.lock is stale. Run `make`, and commit it with outputs/dvc/metrics.", *lines]))
