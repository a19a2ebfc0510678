"""Earlier revisions of ops, frozen so that the models fitted with them keep their answers.

To change or remove a term or a feature, or to change an op's work, sizes, geometry or variant:

1. Add a subclass of the op here that keeps the old formula and the old `revision`, and list it in `RETIRED`.
2. Make the change in the op's own file, and raise its `revision` by one.

`tests/unit/test_op_revisions.py` pins the values of every revision, so it fails if the first step is forgotten.
"""

from __future__ import annotations

from opcost.features.ops import OPS
from opcost.features.ops.declaration import Op

RETIRED: tuple[Op, ...] = ()


def op_at(name: str, revision: int) -> Op | None:
    """None if this release does not have that revision."""
    for op in (*OPS.values(), *RETIRED):
        if op.name == name and op.revision == revision:
            return op
    return None
