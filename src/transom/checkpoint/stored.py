"""Tensors in safetensors files, read a part at a time.

Parts are copied out with plain reads. A mapping would keep every page that was ever read resident in the process.
"""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom.checkpoint.settings import open_file
from transom.errors import TransomError

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class TensorFile:
    """A safetensors file whose header has been checked against its length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_file(path) as file:
            self.version = _version(file.fileno())
            try:
                with safe_open(path, "numpy"):  # checks the header, but does not tell where tensors lie
                    header = file.read(int.from_bytes(file.read(8), "little"))
            except (SafetensorError, OSError) as error:
                cause = " ".join(str(error).split())[:120]
                raise TransomError(f"{path} is truncated or damaged ({cause}); copy or download it again") from None
        self.header_hash = hashlib.sha256(header).hexdigest()
        entries = json.loads(header)
        self.metadata: dict[str, str] = entries.pop("__metadata__", None) or {}
        self.tensors = {
            name: StoredTensor(
                self, name, entry["dtype"], (*entry["shape"],), 8 + len(header) + entry["data_offsets"][0]
            )
            for name, entry in entries.items()
        }

    def read_into(self, target: Tensor, offset: int) -> None:
        """Each call has its own file position, so threads may share this object."""
        with open_file(self.path) as file:
            file.seek(offset)
            count = file.readinto(target.view(-1).view(torch.uint8).numpy().data)
            if count != target.nbytes or _version(file.fileno()) != self.version:
                raise TransomError(f"{self.path} changed while it was being read; try again")


@dataclass(frozen=True)
class StoredTensor:
    file: TensorFile
    name: str
    stored_type: str
    shape: tuple[int, ...]
    offset: int  # bytes from the start of the file

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_TYPES[self.stored_type]

    def checked(self, shape: tuple[int, ...]) -> "StoredTensor":
        if self.stored_type not in FLOAT_TYPES:
            raise TransomError(
                f"{self.file.path}: tensor {self.name} has type {self.stored_type}, not one of "
                f"{', '.join(FLOAT_TYPES)}; use the unquantised checkpoint"
            )
        if self.shape != shape:
            raise TransomError(
                f"{self.file.path}: tensor {self.name} has shape {list(self.shape)}, "
                f"but the config calls for {list(shape)}; the two do not match"
            )
        return self

    def run(self, index: int, shape: Sequence[int]) -> "StoredTensor":
        """Run number `index`, when the values are cut into runs of `shape`."""
        offset = self.offset + index * math.prod(shape) * self.dtype.itemsize
        return StoredTensor(self.file, self.name, self.stored_type, (*shape,), offset)

    def read(self, part: slice = slice(None)) -> Tensor:
        rows = range(self.shape[0])[part]
        if rows.step != 1:
            raise ValueError("a part is a run of consecutive rows")
        result = torch.empty((len(rows), *self.shape[1:]), dtype=self.dtype, device="cpu")
        self.file.read_into(result, self.run(rows.start, self.shape[1:]).offset)
        return result


@dataclass(frozen=True)
class StoredStack:
    """A parameter [experts, ...] whose experts lie apart."""

    experts: tuple[StoredTensor, ...]

    def read(self, part: slice = slice(None)) -> Tensor:
        chosen = self.experts[part]
        dtype = reduce(torch.promote_types, {expert.dtype for expert in self.experts})
        result = torch.empty((len(chosen), *self.experts[0].shape), dtype=dtype, device="cpu")
        for target, expert in zip(result, chosen, strict=True):
            if expert.dtype == dtype:
                expert.file.read_into(target, expert.offset)
            else:
                target.copy_(expert.read())
        return result


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
