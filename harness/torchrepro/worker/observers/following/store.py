"""The files in the folder that the runs share."""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import json
import math
import multiprocessing
import os
import sys
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.logs.lockstep_log import StoredTensor
from torchrepro.worker.judge.compare import precision


def digest(value: object) -> str:
    return hashlib.sha1(ascii(value).encode(), usedforsecurity=False).hexdigest()[:20]


def claim_name(folder: str, run: str, *, is_main: bool) -> str:
    """A name that this process has in every run: by its rank, its parents and its arguments."""
    variables = [os.environ.get(name) for name in ("RANK", "PYTEST_XDIST_WORKER")]
    # The command itself has other arguments in the two runs of `--against`.
    words = [] if is_main else [os.path.basename(each) for each in sys.argv]
    stem = digest((variables, multiprocessing.current_process().name, words))
    return f"{stem}-{count(folder, run, stem)}"


def count(folder: str, run: str, stem: str) -> int:
    """How often the threads and processes of this run have asked for `stem`."""
    return _append(os.path.join(folder, f"{stem}.{run}"), b".") + 1


def _append(path: str, data: Any) -> int:
    """Its offset. The file is opened each time, since a process can be killed at any moment."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        offset = file.seek(0, os.SEEK_END)
        file.write(data)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_UN)  # A fork by another thread would keep it past the close.
    return offset


class Contents:
    """A tensor's values as bytes on the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        self.size = self.tensor.numel() * self.tensor.element_size()
        self.data = (ctypes.c_char * self.size).from_address(self.tensor.data_ptr())
        self.digest = hashlib.sha1(self.data, usedforsecurity=False).hexdigest()[:20]
        self.shape, self.dtype = tuple(tensor.shape), precision.dtype_name(tensor.dtype)

    def equals(self, other: StoredTensor) -> bool:
        return (self.digest, self.shape, self.dtype) == (other.digest, other.shape, other.dtype)


class Values:
    """A file of tensors, in which equal ones take room once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offsets: dict[str, int] = {}
        self.size = 0

    def put(self, contents: Contents) -> StoredTensor:
        if contents.digest not in self._offsets:
            self._offsets[contents.digest] = _append(self._path, contents.data)
            self.size = self._offsets[contents.digest] + contents.size
        offset = self._offsets[contents.digest]
        return StoredTensor(offset, contents.shape, contents.dtype, contents.digest)

    def get(self, stored: StoredTensor, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
        if size := math.prod(stored.shape) * tensor.element_size():
            with open(self._path, "rb") as file:
                file.seek(stored.offset)
                file.readinto((ctypes.c_char * size).from_address(tensor.data_ptr()))
        return tensor.to(device)


@dataclass(frozen=True)
class LeadRecord:
    """What the lead had at one point."""

    tensors: dict[str, StoredTensor]
    precision: str = "float64"
    operators: tuple[str, ...] = ()
    is_random: bool = False
    draws: int | None = None
    options: str = ""


class Index:
    """The lead's entries by key, a line each. Only the lines that are asked for are parsed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lines: dict[str, str] = {}
        if os.path.exists(path):
            with open(path) as file:
                pairs = (line.partition(" ") for line in file if line.endswith("\n"))
                self._lines = {key: rest for key, _, rest in pairs}

    def __contains__(self, key: str) -> bool:
        return key in self._lines

    def put(self, key: str, value: Any = None) -> None:
        _append(self._path, f"{key} {json.dumps(value, default=vars)}\n".encode())

    def get(self, key: str) -> Any:
        return json.loads(self._lines.get(key, "null"))

    def entry(self, key: str) -> LeadRecord | None:
        if (data := self.get(key)) is None:
            return None
        tensors = {
            name: StoredTensor(**{**each, "shape": tuple(each["shape"])})
            for name, each in data["tensors"].items()
        }
        return LeadRecord(**{**data, "tensors": tensors, "operators": tuple(data["operators"])})
