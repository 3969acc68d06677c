"""The few operations that a device supplies. `reference.Ops` defines them; the others do the same, faster."""

import torch

from transom.config import require_positive
from transom.errors import TransomError
from transom.host import usable_cores
from transom.ops.reference import AttentionSpec, Ops

__all__ = ["AttentionSpec", "Ops", "select"]

MAX_THREADS = 1024


def select(kernels: str = "auto", device: str = "cpu", threads: int | None = None) -> Ops:
    """The operations to serve with."""
    require_positive(threads=threads)
    threads = threads or usable_cores()
    if threads > MAX_THREADS:
        raise TransomError(f"threads must be at most {MAX_THREADS}, not {threads}")
    if kernels not in ("auto", "numba", "reference"):
        raise TransomError(f"kernels must be auto, numba or reference, not {kernels!r}")
    if device not in ("auto", "cpu"):
        raise TransomError(f"device must be cpu, not {device!r}: this version has no GPU support")
    if kernels == "reference":
        torch.set_num_threads(threads)
        return Ops()
    from transom.ops.cpu import CpuOps  # Numba is slow to import, and `nn` alone does not need it

    return CpuOps(threads)
