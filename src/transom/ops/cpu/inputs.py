"""A batch as a recorded program reads it."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from transom.batch import Batch
from transom.ops.cpu.cache import Sequences
from transom.ops.cpu.program import Count, Program


class Integers:
    """Up to `count.capacity` int64 values at a fixed address."""

    def __init__(self, count: Count) -> None:
        self.count = count
        self.values = np.arange(count.capacity, dtype=np.int64)
        self.address = self.values.ctypes.data
        self.limit = 1 << 62

    def fill(self, values: np.ndarray) -> None:
        _check(values, self.limit)
        self.values[: len(values)] = values
        self.count.cell[0] = len(values)


class Inputs:
    """Stands for a `Batch` during recording, and takes in each real one before a run."""

    def __init__(self, program: Program, max_tokens: int) -> None:
        tokens = program.count(max_tokens)
        self.tokens, self.positions, self.owners, self.every_row = (Integers(tokens) for _ in range(4))
        self.outputs = Integers(program.count(max_tokens))
        self._tables: dict[int | None, tuple[np.ndarray, int]] = {}
        self._in_use: list[Tensor] = []

    def sequences(self, window: int | None, sink_pages: int, pages: int) -> Sequences:
        header, _ = self._tables.setdefault(window, (np.zeros(3, np.int64), pages))
        return Sequences(self.positions.address, self.owners.address, header.ctypes.data, sink_pages)

    def fill(self, batch: Batch) -> tuple[int, int]:
        """Return the numbers of tokens and of outputs."""
        starts = batch.starts.tolist()
        self.tokens.fill(batch.tokens.numpy())
        self.positions.fill(batch.positions.numpy())
        for sequence, (start, end) in enumerate(pairwise(starts)):
            self.owners.values[start:end] = sequence
        self.outputs.limit = starts[-1]
        self.outputs.fill(self.every_row.values[: starts[-1]] if batch.outputs is None else batch.outputs.numpy())
        self._in_use.clear()
        for window, (header, pages) in self._tables.items():
            table = batch.tables[window]
            numbers, skipped = table.pages.long().contiguous(), table.skipped.long().contiguous()
            _check(numbers.numpy(), pages)
            header[:] = numbers.data_ptr(), numbers.shape[1], skipped.data_ptr()
            self._in_use += numbers, skipped
        return starts[-1], self.outputs.count.cell.item()


def _check(indices: np.ndarray, limit: int) -> None:
    """Kernels do not check bounds. Seen as unsigned, a negative index is too large as well."""
    if indices.size and indices.item(indices.view(np.uint64).argmax()) not in range(limit):
        raise IndexError(f"an index in the batch is outside 0 to {limit - 1}")
