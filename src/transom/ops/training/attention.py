"""Attention over packed documents, forward and backward, in float32.

A block is COLUMNS queries of one key/value head: some tokens, times the heads that share it. It visits only the keys
that it can see. Scores are held as [keys, queries], so a lane is a query and the softmax needs no sum across lanes.
Only each query's peak and total are kept for the backward pass, which computes the scores again.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from transom.batch import Batch
from transom.ops.cpu import vector as v
from transom.ops.cpu.compiler import Native, helper, kernel
from transom.ops.cpu.isa import LANES
from transom.ops.cpu.memory import round_up
from transom.ops.cpu.tracing import traced
from transom.ops.reference import AttentionSpec
from transom.ops.training.kernels import get, launch, launch_rows, put, transposed
from transom.ops.training.memory import empty

TILE_ROWS, STRIP = 6, 2 * LANES  # of a product
COLUMNS, KEYS = 32, 96  # of the scores that are held at once
LINE, REGISTERS = 4 * COLUMNS, COLUMNS // LANES  # one value for each query of a block, in bytes and in registers
HIDDEN, LOG2_E = -1e30, math.log2(math.e)

# A thread's scratch: the first and last key that each query sees, two sets of scores, then matrices of a head's size.
FIRST, LAST, SCORES, SLOPES, MATRICES = 0, LINE, 2 * LINE, (2 + KEYS) * LINE, (2 + 2 * KEYS) * LINE


class Layout(NamedTuple):
    firsts: int  # int64 [tokens]: the first row of keys that each query sees; the last is its own
    columns: int  # tokens * group
    group: int  # query heads for each key/value head
    kv_heads: int
    dim: int
    padded: int  # the width of keys and values
    head_bytes: int  # of one head's keys or values
    scale: float

    @property
    def blocks(self) -> int:
        return -(-self.columns // COLUMNS)

    @property
    def scratch(self) -> int:
        return MATRICES + 5 * (self.padded + TILE_ROWS) * LINE


def attend(q: Tensor, k: Tensor, values: Tensor, spec: AttentionSpec, batch: Batch, waves: Tensor) -> Tensor:
    """`waves` is [tokens, head_dim]: each token's cosines, then its sines."""
    firsts = batch.starts[:-1].repeat_interleave(batch.starts.diff(), output_size=len(k))
    if spec.window is not None:
        firsts = firsts.maximum(torch.arange(len(k)) - min(spec.window, len(k)) + 1)
    padded = round_up(spec.head_dim, STRIP)

    def by_head(x: Tensor) -> Tensor:
        heads = x.unflatten(1, (spec.kv_heads, spec.head_dim)).transpose(0, 1)
        return F.pad(heads, (0, padded - spec.head_dim, 0, TILE_ROWS + 1)).contiguous()  # tiles run past the last key

    q, k = (_Rotate.apply(x.float(), waves) for x in (q, k))
    k, values, group = by_head(k), by_head(values.float()), spec.heads // spec.kv_heads
    sizes = len(q) * group, group, spec.kv_heads, spec.head_dim, padded, 4 * k.stride(0)
    return _Attend.apply(q, k, values, firsts, Layout(firsts.data_ptr(), *sizes, float(spec.scale)))


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, waves: Tensor) -> Tensor:
        ctx.waves = waves
        return _rotated(x, waves, 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _rotated(dy, ctx.waves, -1.0), None


def _rotated(x: Tensor, waves: Tensor, direction: float) -> Tensor:
    y = empty(x)
    launch_rows(_rotate, x.shape, x.contiguous(), waves, waves.shape[1] // 2, direction, y)
    return y


@kernel(int, int, int, int, int, int, float, int)
def _rotate(arguments: Any, task: int, scratch: int) -> None:
    rows, width, grain, x, waves, half, direction, y = arguments[0]
    for row in range(task * grain, min((task + 1) * grain, rows)):
        for head in range(4 * row * width, 4 * (row + 1) * width, 8 * half):
            for column in range(0, half, LANES):
                _turn(x + head, waves + 8 * half * row, direction, y + head, column, half)


@traced
def _turn(x: Any, waves: Any, direction: Any, y: Any, column: Any, half: Any) -> None:
    first, second, cos, sin = (get("float32", at, column, half) for at in (x, x + 4 * half, waves, waves + 4 * half))
    put("float32", y, column, half, first * cos - second * (sin * direction))
    put("float32", y + 4 * half, column, half, second * cos + first * (sin * direction))


class _Attend(torch.autograd.Function):
    """q is [tokens, heads * dim]; keys and values are [kv_heads, tokens, dim], padded."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, values: Tensor, firsts: Tensor, layout: Layout) -> Tensor:
        tasks = layout.kv_heads * layout.blocks
        out, softmax = empty(q), empty(q, tasks, 2, COLUMNS)
        launch(_forward, *layout, _product.address, q, k, values, out, softmax, tasks=tasks, scratch=layout.scratch)
        ctx.firsts, ctx.layout = firsts, layout
        ctx.save_for_backward(q, k, values, out, softmax)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        layout, saved = ctx.layout, ctx.saved_tensors
        dq, dk, dv = empty(saved[0]), torch.zeros_like(saved[1]), torch.zeros_like(saved[2])
        # A task is a run of blocks longer than any query's view. Even runs go first and odd ones after, so no two
        # threads add to one key's gradient, and the order of additions is fixed.
        reach = int((np.arange(len(dq)) - ctx.firsts.numpy()).max(initial=0)) + TILE_ROWS + 1
        run = -(-reach * layout.group // COLUMNS)
        arguments = *layout, _product.address, *saved, dout.contiguous(), dq, dk, dv, run
        for parity in range(2):
            tasks = layout.kv_heads * len(range(parity * run, layout.blocks, 2 * run))
            launch(_backward, *arguments, parity, tasks=tasks, scratch=layout.scratch)
        return dq, dk, dv, None, None


@Native
def _product(
    out: int, left: int, down: int, along: int, right: int, rows: int, depth: int, width: int, add: int
) -> None:
    """out [rows, width] = left [rows, depth] @ right [depth, width]. `down` and `along` are left's strides."""
    for row in range(0, rows, TILE_ROWS):
        for column in range(0, 4 * width, 4 * STRIP):
            target = v.strided_rows(out + 4 * row * width + column, 4 * width, TILE_ROWS)
            sums = v.load("float32", target, 2) if add else v.zeros("float32", TILE_ROWS, 2)
            for index in range(depth):
                sums = _add_step(sums, left + row * down + index * along, down, right + column + 4 * index * width)
            v.store("float32", target, sums)


@traced
def _add_step(sums: Any, left: Any, down: Any, right: Any) -> Any:
    return v.fma(v.load("float32", right, 2), v.broadcast("float32", v.strided_rows(left, down, TILE_ROWS)), sums)


@helper
def _query_at(layout: Layout, head: int, column: int) -> int:
    token, member = divmod(column, layout.group)
    return 4 * layout.dim * ((token * layout.kv_heads + head) * layout.group + member)


@helper
def _gather(layout: Layout, head: int, block: int, source: int, factor: float, lines: int, rows: int) -> None:
    """Copy a block's part of `source`, times a factor, as rows [COLUMNS, padded] and as lines [padded, COLUMNS]."""
    for column in range(COLUMNS):
        at = source + _query_at(layout, head, min(block * COLUMNS + column, layout.columns - 1))
        width, row = layout.dim if block * COLUMNS + column < layout.columns else 0, rows + 4 * column * layout.padded
        for index in range(0, layout.padded, LANES):
            v.store("float32", row + 4 * index, _times(get("float32", at, index, width), factor))
    _transpose(rows, COLUMNS, layout.padded, lines)


@helper
def _scatter(layout: Layout, head: int, block: int, lines: int, rows: int, target: int) -> None:
    _transpose(lines, layout.padded, COLUMNS, rows)
    for column in range(min(COLUMNS, layout.columns - block * COLUMNS)):
        at, row = target + _query_at(layout, head, block * COLUMNS + column), rows + 4 * column * layout.padded
        for index in range(0, layout.dim, LANES):
            put("float32", at, index, layout.dim, v.load("float32", row + 4 * index))


@helper
def _transpose(source: int, rows: int, width: int, target: int) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, width, LANES):
            square = v.load("float32", v.strided_rows(source + 4 * (row * width + column), 4 * width, LANES))
            v.store("float32", v.strided_rows(target + 4 * (column * rows + row), 4 * rows, LANES), transposed(square))


@helper
def _scale_lines(lines: int, count: int, factors: Any) -> None:
    for line in range(lines, lines + count * LINE, LINE):
        v.store("float32", line, _times(v.load("float32", line, REGISTERS), factors))


@helper
def _view(layout: Layout, block: int, scratch: int) -> tuple[int, int]:
    """Note what each query sees, and return the range of keys that any does, in whole tiles."""
    for column in range(COLUMNS):
        token = min(block * COLUMNS + column, layout.columns - 1) // layout.group
        v.write("int32", scratch + FIRST, column, v.read("int64", layout.firsts, token))
        v.write("int32", scratch + LAST, column, token)
    first, last = v.read("int32", scratch + FIRST), v.read("int32", scratch + LAST, COLUMNS - 1)
    return first, first + ((last - first) // TILE_ROWS + 1) * TILE_ROWS


@helper
def _score(layout: Layout, product: int, keys: int, queries: int, first: int, count: int, scratch: int) -> None:
    v.invoke(product, scratch + SCORES, keys, 4 * layout.padded, 4, queries, count, layout.dim, COLUMNS, 0)
    for key in range(first, first + count):
        if key < v.read("int32", scratch + FIRST, COLUMNS - 1) or key > v.read("int32", scratch + LAST):
            _hide(scratch + SCORES + (key - first) * LINE, key, scratch)


@traced
def _hide(line: Any, key: Any, scratch: Any) -> None:
    first, last = (v.load("int32", scratch + at, REGISTERS) for at in (FIRST, LAST))
    v.store("float32", line, v.where((first > key) | (last < key), HIDDEN, v.load("float32", line, REGISTERS)))


@kernel(Layout, int, int, int, int, int, int)
def _forward(arguments: Any, task: int, scratch: int) -> None:
    layout, product, q, k, values, out, softmax = arguments[0]
    head, block = divmod(task, -(-layout.columns // COLUMNS))
    size, stride, scores = (layout.padded + TILE_ROWS) * LINE, 4 * layout.padded, scratch + SCORES
    queries, sums = scratch + MATRICES, scratch + MATRICES + size
    _gather(layout, head, block, q, layout.scale, queries, sums)
    start, end = _view(layout, block, scratch)
    peak, total = _line_of(np.float32(HIDDEN / 2)), _line_of(np.float32(0))
    for first in range(start, end, KEYS):
        count, at, old = min(KEYS, end - first), head * layout.head_bytes + first * stride, peak
        _score(layout, product, k + at, queries, first, count, scratch)
        for line in range(scores, scores + count * LINE, LINE):
            peak = _higher(peak, line)
        kept = _weight(old, peak)
        total = _times(total, kept)
        for line in range(scores, scores + count * LINE, LINE):
            total = _weigh(line, peak, total)
        if first > start:
            _scale_lines(sums, layout.dim, kept)
        v.invoke(product, sums, values + at, 4, stride, scores, layout.dim, count, COLUMNS, first - start)
    v.store("float32", softmax + 2 * task * LINE, peak)
    v.store("float32", softmax + (2 * task + 1) * LINE, _reciprocal(total))
    _scale_lines(sums, layout.dim, _reciprocal(total))
    _scatter(layout, head, block, sums, queries, out)


@kernel(Layout, int, int, int, int, int, int, int, int, int, int, int, int)
def _backward(arguments: Any, task: int, scratch: int) -> None:
    layout, product, q, k, values, out, softmax, dout, dq, dk, dv, run, parity = arguments[0]
    pair, head = divmod(task, layout.kv_heads)
    blocks, first_block = -(-layout.columns // COLUMNS), (2 * pair + parity) * run
    size, stride, dim = (layout.padded + TILE_ROWS) * LINE, 4 * layout.padded, layout.dim
    scores, slopes, queries = scratch + SCORES, scratch + SLOPES, scratch + MATRICES
    query_rows, douts, dout_rows, sums = queries + size, queries + 2 * size, queries + 3 * size, queries + 4 * size
    for block in range(first_block, min(first_block + run, blocks)):
        _gather(layout, head, block, out, 1.0, sums, dout_rows)
        _gather(layout, head, block, dout, 1.0, douts, dout_rows)
        _gather(layout, head, block, q, layout.scale, queries, query_rows)
        mean = _line_of(np.float32(0))  # of a query's slopes, under its weights
        for line in range(0, dim * LINE, LINE):
            mean = _add_lines(mean, sums + line, douts + line)
        start, end = _view(layout, block, scratch)
        for first in range(start, end, KEYS):
            count, at = min(KEYS, end - first), head * layout.head_bytes + first * stride
            _score(layout, product, k + at, queries, first, count, scratch)
            v.invoke(product, slopes, values + at, stride, 4, douts, count, dim, COLUMNS, 0)
            for line in range(0, count * LINE, LINE):
                _weigh_slopes(scores + line, slopes + line, softmax + 2 * (head * blocks + block) * LINE, mean)
            v.invoke(product, dv + at, scores, LINE, 4, dout_rows, count, COLUMNS, layout.padded, 1)
            v.invoke(product, dk + at, slopes, LINE, 4, query_rows, count, COLUMNS, layout.padded, 1)
            v.invoke(product, sums, k + at, 4, stride, slopes, dim, count, COLUMNS, first - start)
        _scale_lines(sums, dim, _line_of(layout.scale))
        _scatter(layout, head, block, sums, queries, dq)


@traced
def _line_of(value: Any) -> Any:
    return v.zeros("float32", 1, REGISTERS) + value


@traced
def _times(a: Any, b: Any) -> Any:
    return a * b


@traced
def _reciprocal(a: Any) -> Any:
    return 1.0 / a


@traced
def _add_lines(total: Any, a: Any, b: Any) -> Any:
    return v.fma(v.load("float32", a, REGISTERS), v.load("float32", b, REGISTERS), total)


@traced
def _higher(peak: Any, line: Any) -> Any:
    return v.maximum(peak, v.load("float32", line, REGISTERS))


@traced
def _weight(score: Any, peak: Any) -> Any:
    return v.exp2((score - peak) * LOG2_E)


@traced
def _weigh(line: Any, peak: Any, total: Any) -> Any:
    weights = _weight(v.load("float32", line, REGISTERS), peak)
    v.store("float32", line, weights)
    return total + weights


@traced
def _weigh_slopes(scores: Any, slopes: Any, softmax: Any, mean: Any) -> None:
    """Scores become weights, and the weights' gradients become the scores'."""
    score, slope, peak, share = (v.load("float32", at, REGISTERS) for at in (scores, slopes, softmax, softmax + LINE))
    weights = _weight(score, peak) * share
    v.store("float32", scores, weights)
    v.store("float32", slopes, weights * (slope - mean))
