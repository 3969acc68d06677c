"""RMS normalisation in one pass each way, keeping only its input."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from transom.ops.cpu import vector as v
from transom.ops.cpu.compiler import kernel
from transom.ops.cpu.isa import LANES
from transom.ops.cpu.rowwise import total
from transom.ops.cpu.tracing import traced
from transom.ops.training.kernels import add_product, get, launch_rows, put, rows_per_task
from transom.ops.training.memory import empty


class Normalise(torch.autograd.Function):
    """x [rows, width] and weight [width] are contiguous float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, factors = empty(x), empty(x, len(x))
        launch_rows(_normalise, x.shape, x, weight, float(eps), y, factors)
        ctx.save_for_backward(x, weight, factors)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, factors = ctx.saved_tensors
        # Each task sums its own share of the weight's gradient, so the order of additions is fixed.
        dx, shares = empty(x), x.new_zeros(-(-len(x) // rows_per_task(len(weight))), len(weight))
        launch_rows(_normalise_back, x.shape, x, weight, factors, dy.contiguous(), dx, shares)
        return dx, shares.sum(0), None


@kernel(int, int, int, int, int, float, int, int)
def _normalise(arguments: Any, task: int, scratch: int) -> None:
    rows, width, grain, x, weight, eps, y, factors = arguments[0]
    for row in range(task * grain, min((task + 1) * grain, rows)):
        at, squares = 4 * row * width, v.zeros("float32")
        for column in range(0, width, LANES):
            values = get("float32", x + at, column, width)
            squares = add_product(squares, values, values)
        factor = 1 / math.sqrt(total(squares) / width + eps)
        v.write("float32", factors, row, factor)
        for column in range(0, width, LANES):
            put("float32", y + at, column, width, _scaled(x + at, weight, factor, column, width))


@traced
def _scaled(x: Any, weight: Any, factor: Any, column: Any, width: Any) -> Any:
    return get("float32", x, column, width) * factor * get("float32", weight, column, width)


@kernel(int, int, int, int, int, int, int, int, int)
def _normalise_back(arguments: Any, task: int, scratch: int) -> None:
    rows, width, grain, x, weight, factors, dy, dx, shares = arguments[0]
    for row in range(task * grain, min((task + 1) * grain, rows)):
        at, factor, along = 4 * row * width, v.read("float32", factors, row), v.zeros("float32")
        for column in range(0, width, LANES):
            y = _scaled(x + at, weight, factor, column, width)
            along = add_product(along, y, get("float32", dy + at, column, width))
        mean, share = total(along) / width, shares + 4 * task * width
        for column in range(0, width, LANES):
            _gradients(x + at, weight, dy + at, factor, mean, dx + at, share, column, width)


@traced
def _gradients(
    x: Any, weight: Any, dy: Any, factor: Any, mean: Any, dx: Any, share: Any, column: Any, width: Any
) -> None:
    place = column, width
    normal, slope = get("float32", x, *place) * factor, get("float32", dy, *place)
    put("float32", dx, *place, (slope * get("float32", weight, *place) - normal * mean) * factor)
    put("float32", share, *place, v.fma(slope, normal, get("float32", share, *place)))
