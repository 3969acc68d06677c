"""Fast, differentiable operations for training on a CPU. PyTorch does the large products, and Numba the rest."""

from transom.ops.training.backend import TrainingOps, compute_precision

__all__ = ["TrainingOps", "compute_precision"]
