"""Kernels in which each row stands alone."""

import math
from functools import cache
from typing import Any

import numpy as np

from transom.ops.cpu import vector as v
from transom.ops.cpu.compiler import Native, Rows, helper, kernel
from transom.ops.cpu.isa import LANES
from transom.ops.cpu.tracing import Tile, traced

ROWS_PER_TASK = 8


@helper
def task_rows(x: Rows, task: int) -> tuple[int, int]:
    return task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, v.read("int64", x.counter))


@helper
def row_at(x: Rows, row: int) -> int:
    return x.address + row * x.stride


@helper
def claim(address: int, size: int) -> None:
    """Ask for memory that is about to be written. Stores alone would take it from other cores one line at a time."""
    for at in range(address, address + size, 64):
        v.prefetch(at, "write")


@cache
def gather(kind: str, scaled: bool) -> Native:
    """out[i] = table[rows[i]] * scale. A scaled table has a float32 multiplier at the end of each row."""

    @kernel(Rows, int, float, Rows)
    def gather_rows(arguments: Any, task: int, scratch: int) -> None:
        table, rows, scale, out = arguments[0]
        for row in range(*task_rows(out, task)):
            source = row_at(table, v.read("int64", rows, row))
            factor = scale * v.read("float32", source + table.stride - 4) if scaled else scale
            for column in range(0, out.width, LANES):
                _copy_scaled(kind, source, column, factor, row_at(out, row))

    return gather_rows


@traced
def _copy_scaled(kind: str, source: Any, column: Any, factor: Any, target: Any) -> None:
    v.store("float32", target + 4 * column, v.to_float(v.load(kind, source + column * v.BYTES[kind])) * factor)


@kernel(Rows, int, int, float, Rows)
def rms_norm(arguments: Any, task: int, scratch: int) -> None:
    x, weight, run, eps, out = arguments[0]
    for row in range(*task_rows(x, task)):
        claim(row_at(out, row), 4 * x.width)
        for start in range(0, 4 * x.width, 4 * run):  # in rising order, so each run mends what the last overran
            source, target = row_at(x, row) + start, row_at(out, row) + start
            squares = v.zeros("float32")
            for column in range(0, run, LANES):
                squares = add_squares(squares, load_part(source, column, run))
            factor = 1 / math.sqrt(total(squares) / run + eps)
            for column in range(0, 4 * run, v.REGISTER):
                _normalise(source + column, factor, weight + column, target + column)


@traced
def load_part(source: Any, column: Any, width: Any) -> Any:
    """One register of a run of floats, with zeros past its width."""
    return v.where(v.lane_numbers() < width - column, v.load("float32", source + 4 * column), 0.0)


@traced
def add_squares(squares: Any, x: Any) -> Any:
    return v.fma(x, x, squares)


@traced
def total(tile: Any) -> Any:
    return v.lane(v.across(Tile.__add__, tile))


@traced
def _normalise(source: Any, factor: Any, weight: Any, target: Any) -> None:
    v.store("float32", target, v.load("float32", source) * factor * v.load("float32", weight))


@kernel(Rows, Rows, float, float, Rows)
def add_and_clamp(arguments: Any, task: int, scratch: int) -> None:
    x, branch, scale, limit, out = arguments[0]
    for row in range(*task_rows(x, task)):
        claim(row_at(out, row), 4 * x.width)
        for column in range(0, 4 * x.width, v.REGISTER):
            _add(row_at(x, row) + column, row_at(branch, row) + column, scale, limit, row_at(out, row) + column)


@traced
def _add(x: Any, branch: Any, scale: Any, limit: Any, target: Any) -> None:
    value, bound = v.fma(v.load("float32", branch), scale, v.load("float32", x)), v.zeros("float32") + limit
    v.store("float32", target, v.maximum(v.minimum(value, bound), 0.0 - bound))


@kernel(Rows, int, int, Rows, Rows)
def choose_experts(arguments: Any, task: int, scratch: int) -> None:
    """Keep the best by insertion. The choice is distinct and in range even when scores are NaN."""
    logits, bias, renormalise, experts, gates = arguments[0]
    top_k = experts.width
    for row in range(*task_rows(logits, task)):
        scores, chosen, weights = row_at(logits, row), row_at(experts, row), row_at(gates, row)
        for expert in range(logits.width):
            score, place = v.read("float32", scores, expert) + v.read("float32", bias, expert), min(expert, top_k)
            while place > 0 and score > v.read("float32", weights, place - 1):
                if place < top_k:
                    v.write("float32", weights, place, v.read("float32", weights, place - 1))
                    v.write("int64", chosen, place, v.read("int64", chosen, place - 1))
                place -= 1
            if place < top_k:
                v.write("float32", weights, place, score)
                v.write("int64", chosen, place, expert)
        for place in range(top_k):  # gates take no bias
            v.write("float32", weights, place, v.read("float32", scores, v.read("int64", chosen, place)))
        rivals, count = (weights, top_k) if renormalise else (scores, logits.width)
        best, sum_ = v.read("float32", weights), np.float32(0)
        for index in range(count):
            best = max(best, v.read("float32", rivals, index))
        for index in range(count):
            sum_ += math.exp(v.read("float32", rivals, index) - best)
        for place in range(top_k):
            v.write("float32", weights, place, math.exp(v.read("float32", weights, place) - best) / sum_)
