"""What a folder from `opcost collect` holds beside its tables."""

from __future__ import annotations

from pathlib import Path

from opcost.files.gpu_specs import find_gpu
from opcost.hardware.gpus import Gpu

SPEC_FILE = "gpu.yaml"
# The `framework` of rows that timed PyTorch's own kernel where the engines have a faster one.
PLAIN_PYTORCH = "pytorch"


def specs_beside(table: Path) -> tuple[Gpu, ...]:
    """The GPU that the table's folder describes, if any, so that its rows can name it."""
    spec = table.with_name(SPEC_FILE)
    return (find_gpu(spec),) if spec.is_file() else ()
