"""The layout of a cache page, and the kernels that rotate keys and write it.

Attention is two products, and a page holds the right-hand side of each: keys [head_dim, PAGE] and values
[PAGE, head_dim]. Each is cut into strips of STRIP columns and read a step at a time. A step is two rows, half the
depth apart, whose values share a lane where the CPU multiplies 16-bit pairs. Every key and value has its own scale.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from transom.ops.cpu import vector as v
from transom.ops.cpu.compiler import Native, Rows, helper, kernel
from transom.ops.cpu.isa import ISA, LANES
from transom.ops.cpu.memory import round_up
from transom.ops.cpu.rowwise import add_squares, load_part, row_at, task_rows, total
from transom.ops.cpu.tracing import traced

PAGE = 64
STRIP_ROWS, STRIP_REGISTERS = ISA.attention_tile
STRIP = STRIP_REGISTERS * LANES
STEP_RUN = 4  # steps taken at once
PRECISIONS = ("float32", "int16", "int8")

# Sums must fit 32 bits. Queries and keys have a length of at most NORM; a page has PAGE weights and values.
NORM, WEIGHT_PEAK = 32700.0, 16383.0
VALUE_PEAKS = {"float32": 1.0, "int16": 2047.0, "int8": 127.0}
# After the values: float32 [PAGE] for the keys' scales, and for the logarithms and reciprocals of the values' scales.
KEY_SCALES, VALUE_LOGS, VALUE_RECIPROCALS, SCALES_BYTES = 0, 4 * PAGE, 8 * PAGE, 12 * PAGE


def multiplies_pairs(precision: str) -> bool:
    return precision != "float32" and bool(ISA.word_dot)


class Cache(NamedTuple):
    """One layer's pages. Each has a part of `part_bytes` for every key/value head."""

    address: int
    kv_heads: int
    head_dim: int
    key_steps: int  # head_dim / 2, in whole runs
    padded_dim: int  # the values' columns, in whole strips
    values_at: int
    scales_at: int
    part_bytes: int

    @classmethod
    def layout(cls, kv_heads: int, head_dim: int, precision: str) -> "Cache":
        key_steps, padded_dim = round_up(head_dim // 2, STEP_RUN), round_up(head_dim, STRIP)
        values_at = 2 * key_steps * PAGE * v.BYTES[precision]
        scales_at = values_at + padded_dim * PAGE * v.BYTES[precision]
        return cls(0, kv_heads, head_dim, key_steps, padded_dim, values_at, scales_at, scales_at + SCALES_BYTES)


class Sequences(NamedTuple):
    """The batch, for the layers with one window. Each field is the address of int64 values."""

    positions: int  # [tokens]
    owners: int  # [tokens]: the sequence of each
    table: int  # [3]: the address of the page numbers, their row length, and the address of `skipped`
    sink_pages: int  # a number


@helper
def part_at(cache: Cache, sequences: Sequences, sequence: int, page: int, head: int) -> int:
    table = sequences.table
    if page >= sequences.sink_pages:
        page -= v.read("int64", v.read("int64", table, 2), sequence)
    number = v.read("int64", v.read("int64", table, 0), sequence * v.read("int64", table, 1) + page)
    return cache.address + (number * cache.kv_heads + head) * cache.part_bytes


@kernel(int, int, int, float, Rows)
def rotation(arguments: Any, task: int, scratch: int) -> None:
    """Each token's cosines, then its sines, at its position or at `limit`."""
    positions, limit, frequencies, amplitude, out = arguments[0]
    half = out.width // 2
    for row in range(*task_rows(out, task)):
        for pair in range(half):
            angle = min(v.read("int64", positions, row), limit) * v.read("float64", frequencies, pair)
            v.write("float32", row_at(out, row), pair, math.cos(angle) * amplitude)
            v.write("float32", row_at(out, row), half + pair, math.sin(angle) * amplitude)


@helper
def rotate(source: int, waves: int, half: int, target: int, apart: int) -> float:
    """Write the turned head's halves `apart` bytes from each other, with zeros after each. Return its length."""
    squares = v.zeros("float32")
    for column in range(0, half, LANES):
        squares = _rotate_part(squares, source, waves, column, half, target + 4 * column, apart)
    return math.sqrt(total(squares))


@traced
def _rotate_part(squares: Any, source: Any, waves: Any, column: Any, half: Any, target: Any, apart: Any) -> Any:
    first, second, cos, sin = (load_part(at + 4 * half * i, column, half) for at in (source, waves) for i in (0, 1))
    for index, turned in enumerate((first * cos - second * sin, second * cos + first * sin)):
        v.store("float32", target + apart * index, turned)
        squares = add_squares(squares, turned)
    return squares


@helper
def _peak(source: int, width: int) -> float:
    peak = v.zeros("float32")
    for column in range(0, width, LANES):
        peak = _raise_peak(peak, load_part(source, column, width))
    return _largest(peak)


@traced
def _raise_peak(peak: Any, x: Any) -> Any:
    return v.as_floats(v.maximum(v.as_ints(peak), v.as_ints(v.absolute(x))))  # as integers, NaN is the largest


@traced
def _largest(peak: Any) -> Any:
    return v.lane(v.as_floats(v.across(v.maximum, v.as_ints(peak))))


@traced
def _encode(precision: str, source: Any, scale: Any, target: Any) -> None:
    """A NaN is kept only where it spoils a score, since the page's next owner multiplies the rest by zero."""
    x = v.load("float32", source) / scale
    x = v.where(v.absolute(x) < 1e30, x, 0.0)
    v.store(precision, target, x if precision == "float32" else v.to_int(x))


@cache
def store_keys(precision: str) -> Native:
    """A task writes one head of PAGE tokens."""
    size, value_peak = v.BYTES[precision], int(VALUE_PEAKS[precision])
    column_bytes, second_row = (2 * size, size) if multiplies_pairs(precision) else (size, STRIP * size)
    step_bytes = 2 * STRIP * size

    @kernel(Rows, Rows, Rows, Sequences, Cache)
    def store(arguments: Any, task: int, scratch: int) -> None:
        keys, values, waves, sequences, cache = arguments[0]
        head, block = divmod(task, -(-v.read("int64", keys.counter) // PAGE))
        dim, half = cache.head_dim, cache.head_dim // 2
        padded_half = -(-half // LANES) * LANES
        codes = scratch + 8 * padded_half
        for row in range(block * PAGE, min((block + 1) * PAGE, v.read("int64", keys.counter))):
            page, slot = divmod(v.read("int64", sequences.positions, row), PAGE)
            part = part_at(cache, sequences, v.read("int64", sequences.owners, row), page, head)
            scales = part + cache.scales_at

            length = rotate(row_at(keys, row) + 4 * dim * head, row_at(waves, row), half, scratch, 4 * padded_half)
            scale = np.float32((_peak(scratch, 2 * padded_half) / 127 if size == 1 else length / NORM) + 1e-30)
            v.write("float32", scales + KEY_SCALES, slot, scale)
            for column in range(0, 2 * padded_half, LANES):
                _encode(precision, scratch + 4 * column, scale, codes + size * column)
            target = part + slot // STRIP * cache.key_steps * step_bytes + slot % STRIP * column_bytes
            for step in range(half):
                v.write(precision, target + step * step_bytes, 0, v.read(precision, codes, step))
                v.write(
                    precision, target + step * step_bytes + second_row, 0, v.read(precision, codes, padded_half + step)
                )

            source = row_at(values, row) + 4 * dim * head
            scale = np.float32(_peak(source, dim) / value_peak + 1e-12)
            v.write("float32", scales + VALUE_LOGS, slot, math.log2(scale))
            v.write("float32", scales + VALUE_RECIPROCALS, slot, 1 / scale if scale > 0 else np.float32(0))
            for column in range(0, dim, LANES):
                _encode(precision, source + 4 * column, scale, codes + size * column)
            target = part + cache.values_at + slot % (PAGE // 2) * step_bytes + slot // (PAGE // 2) * second_row
            for first in range(0, dim, STRIP):
                for column in range(min(STRIP, dim - first)):
                    at = target + first * PAGE * size + column * column_bytes
                    v.write(precision, at, 0, v.read(precision, codes, first + column))

    return store
