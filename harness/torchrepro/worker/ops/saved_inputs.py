"""The tensors of recent calls, kept on disk in case one of those calls fails."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Mapping

import torch

_MOST_KEPT = 16
_FORMAT = 1


class Keeper:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._kept: collections.deque[str] = collections.deque()

    def keep(self, call: int, values: Mapping[str, torch.Tensor]) -> None:
        """Before the call: after a crash or a CUDA fault, nothing could be read."""
        path = self._path("flight", call)
        copies = {k: v.detach().to("cpu", copy=True).contiguous() for k, v in values.items()}
        try:
            torch.save({"format": _FORMAT, **copies}, path + ".part")
            os.replace(path + ".part", path)
        except (OSError, RuntimeError):
            self._kept.appendleft(path)
            self._forget_oldest()
            return
        if path in self._kept:
            self._kept.remove(path)
        self._kept.append(path)
        if len(self._kept) > _MOST_KEPT:
            self._forget_oldest()

    def set_aside(self, call: int, failure: str) -> None:
        """Later calls of the same shape must not overwrite the tensors that failed."""
        with contextlib.suppress(OSError):
            os.replace(self._path("flight", call), self._path(failure, call))

    def _forget_oldest(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._kept.popleft())

    def _path(self, kind: str, call: int) -> str:
        return os.path.join(self._folder, f"{kind}-{call}.pt")
