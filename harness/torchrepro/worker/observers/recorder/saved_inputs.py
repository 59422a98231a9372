"""The tensors of recent calls, kept on disk in case one of those calls fails."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Mapping

import torch

from torchrepro.shared.logs.capture_log import PassFailed, tensors_file

_MOST_KEPT = 16
_FORMAT = 1


class InputSaver:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._kept: collections.deque[str] = collections.deque()

    def save(self, call: int, values: Mapping[str, torch.Tensor]) -> None:
        """This comes before the call, since nothing can be read after a crash or a CUDA fault."""
        path = self._path(call)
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

    def set_aside(self, call: int, failure: PassFailed) -> None:
        """Later calls of the same shape must not overwrite the tensors that failed."""
        with contextlib.suppress(OSError):
            os.replace(self._path(call), self._path(call, failure))

    def _forget_oldest(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._kept.popleft())

    def _path(self, call: int, failure: PassFailed | None = None) -> str:
        return os.path.join(self._folder, tensors_file(call, failure))
