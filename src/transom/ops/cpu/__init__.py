"""The operations on a CPU, in Numba."""

from transom.ops.cpu.backend import CpuOps

__all__ = ["CpuOps"]
