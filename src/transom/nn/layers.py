"""The plain layers, and the way in which every layer finds its kernels."""

from typing import Self

import torch
from torch import Tensor, nn

from transom.ops import Ops


class Layer(nn.Module):
    """A module that computes only through `self.ops`."""

    ops: Ops = Ops()

    def use(self, ops: Ops) -> Self:
        """Compute with `ops`, here and in every layer inside."""
        for module in self.modules():
            if isinstance(module, Layer):
                module.ops = ops
        return self


def initial_weight(*shape: int) -> nn.Parameter:
    weight = torch.empty(shape)
    # A model about to be loaded is built on the meta device, where random numbers are slow and of no use.
    return nn.Parameter(weight if weight.is_meta else weight.normal_(std=0.02))


class LoRA(nn.Module):
    """A low-rank change, scale * b @ a, to a matrix or to each in a stack. It starts as no change."""

    def __init__(self, *shape: int, rank: int, alpha: float) -> None:
        super().__init__()
        *stack, outputs, inputs = shape
        self.a = nn.Parameter(torch.empty(*stack, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.b = nn.Parameter(torch.zeros(*stack, outputs, rank))
        self.scale = alpha / rank


class Linear(Layer):
    """A matrix [out, in], or a stack of them [experts, out, in]. A loader may put a packed weight in its place."""

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.weight = initial_weight(*shape)
        self.bias = nn.Parameter(torch.zeros(shape[:-1])) if bias else None
        self.lora: LoRA | None = None

    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return self.ops.linear(x, self, scale)


class RMSNorm(Layer):
    """Normalises each run of `width` columns, so one module serves a whole row or each head in it."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)
