"""Widening one packed matrix for the length of one product. `ops.cpu.formats` describes the layouts."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from transom.ops.cpu import vector as v
from transom.ops.cpu.compiler import Native, kernel
from transom.ops.cpu.formats import BLOCK, FLOAT_BYTES, GROUP, GROUPS, INTEGER_FORMATS, PANEL, Packed
from transom.ops.cpu.isa import ISA, LANES
from transom.ops.cpu.tiles import STEP_BYTES, weight_steps
from transom.ops.cpu.tracing import Tile, traced
from transom.ops.training.kernels import KINDS, launch, put


def unpack(weight: Packed, expert: int, dtype: torch.dtype) -> Tensor:
    """[out, in], as a view of its transpose."""
    (_, width, depth), panels = weight.shape, weight.panels[expert]
    if weight.format in FLOAT_BYTES:
        columns = torch.tensor(panels).view(getattr(torch, weight.format)).unflatten(1, (depth, PANEL))
        return columns.mT.flatten(0, 1)[:width].to(dtype)
    # A spare cache line keeps the rows that a task writes from all falling in the same cache sets.
    out = torch.empty(len(weight.balance), len(panels) * PANEL + 64 // dtype.itemsize, dtype=dtype)
    arguments = panels.ctypes.data, *panels.shape, weight.balance.ctypes.data, out, out.shape[1]
    launch(_unpack(weight.format, KINDS[dtype]), *arguments, tasks=len(out) // BLOCK, scratch=BLOCK * 4 * PANEL)
    return out[:depth, :width].T


@cache
def _unpack(format_: str, kind: str) -> Native:
    block_bytes, size = INTEGER_FORMATS[format_].block_bytes, v.BYTES[kind]

    @kernel(int, int, int, int, int, int)
    def unpack_block(arguments: Any, task: int, scratch: int) -> None:
        """A lane is an output column, so the Hadamard transform only adds and subtracts whole registers."""
        source, panels, panel_bytes, balance, out, stride = arguments[0]
        for panel in range(panels):
            block = source + panel * panel_bytes + task * block_bytes
            for first in range(0, BLOCK, 8):
                _decode(format_, block, first // GROUP, first, scratch + 4 * PANEL * first)
            for first in range(8):
                row = task * BLOCK + first
                for column in range(0, PANEL, LANES):
                    target, at = out + row * stride * size, scratch + 4 * (PANEL * first + column)
                    _finish(kind, at, balance + 4 * row, target, panel * PANEL + column, stride)

    return unpack_block


def _butterflies(rows: list[Tile]) -> list[Tile]:
    if len(rows) == 1:
        return rows
    low, high = _butterflies(rows[: len(rows) // 2]), _butterflies(rows[len(rows) // 2 :])
    return [a + b for a, b in zip(low, high, strict=True)] + [a - b for a, b in zip(low, high, strict=True)]


@traced
def _decode(format_: str, block: Any, group: Any, first: Any, target: Any) -> None:
    """Eight neighbouring inputs of a panel, scaled and transformed among themselves."""
    form = INTEGER_FORMATS[format_]
    scales = v.load("bfloat16", block + form.scales_at, PANEL // LANES)
    if form.factors:
        scales = scales * v.to_float(v.load("int8", block + form.factors_at + group * PANEL, PANEL // LANES))
    codes = block + first * (form.factors_at // GROUPS // GROUP)
    steps = [step for at in range(form.bits // 4) for step in weight_steps(form.bits, codes + at * STEP_BYTES)]
    # Flipping the top bit turns a signed byte into one with an offset of 128.
    octets = [((step >> shift) + (128 - ISA.weight_zero)) & 255 for step in steps for shift in (0, 8, 16, 24)]
    for index, row in enumerate(_butterflies([v.to_float(octet - 128) for octet in octets])):
        v.store("float32", target + 4 * PANEL * index, row * scales)


@traced
def _finish(kind: str, source: Any, balance: Any, target: Any, column: Any, stride: Any) -> None:
    """Transform every eighth input of a block among themselves."""
    rows = _butterflies([v.load("float32", source + 4 * PANEL * index) for index in range(0, BLOCK, 8)])
    for index, row in zip(range(0, BLOCK, 8), rows, strict=True):
        value = row * v.broadcast("float32", balance + 4 * index)
        put(kind, target + stride * (index * v.BYTES[kind]), column, stride, value)
