"""The one input of a model: sequences laid end to end, with no padding. Every tensor is int64."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class PageTable:
    """Where each sequence's keys and values lie, for the layers with one window.

    Position p is in a sequence's page number p // page size. A row lists the pages that hold the sinks, leaves out
    the next `skipped` pages, which have left the window, and lists the rest. Entries past those are never read.
    """

    pages: Tensor  # [sequences, longest row]
    skipped: Tensor  # [sequences]


@dataclass(frozen=True)
class Batch:
    """Prefill, decode, draft checking and packed training differ only in how many tokens each sequence brings."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], consecutive within a sequence
    starts: Tensor  # [sequences + 1]; sequence s owns rows starts[s] to starts[s + 1] - 1
    outputs: Tensor | None = None  # the ascending rows whose result is wanted, possibly none; None is all
    tables: Mapping[int | None, PageTable] = field(default_factory=dict)  # by window; needed with a cache

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int] | Tensor], device: torch.device | str = "cpu") -> "Batch":
        """Whole sequences, each from position 0."""
        lengths = [len(sequence) for sequence in sequences]
        return cls(
            tokens=torch.cat([torch.as_tensor(sequence, dtype=torch.int64) for sequence in sequences]).to(device),
            positions=torch.cat([torch.arange(length) for length in lengths]).to(device),
            starts=torch.tensor([0, *lengths]).cumsum(0).to(device),
        )
