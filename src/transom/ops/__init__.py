"""The few operations that a device supplies. `reference.Ops` defines them; the others do the same, faster."""

import torch

from transom.errors import TransomError
from transom.host import usable_cores
from transom.ops.reference import AttentionSpec, Ops

__all__ = ["AttentionSpec", "Ops", "select"]


def select(kernels: str = "auto", device: str = "cpu", threads: int | None = None) -> Ops:
    """The operations to serve with."""
    torch.set_num_threads(threads or usable_cores())
    if kernels not in ("auto", "reference"):
        raise TransomError(f"kernels must be auto, reference or numba, not {kernels!r}")
    return Ops(device)
