"""The program's other threads, which would feel a change of flags and may write to its tensors."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable

import torch

from torchrepro.worker.watch import places


class OtherThreads:
    def __init__(self) -> None:
        self._writes: weakref.WeakKeyDictionary[threading.Thread, bool] = (
            weakref.WeakKeyDictionary()
        )

    def note(self, *, writes: bool) -> None:
        """This thread calls an operator."""
        thread = threading.current_thread()
        self._writes[thread] = writes or self._writes.get(thread, False)

    @property
    def are_at_work(self) -> bool:
        """A library's own thread that calls no operator, such as a progress bar's, is not."""
        others = self._others()
        frames = sys._current_frames() if others else {}
        return any(
            each in self._writes
            or any(places.is_users(file) for file, _ in places.stack(frames.get(each.ident or 0)))
            for each in others
        )

    def may_write_to(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Another process may too, if the memory is shared."""
        is_shared = any(not each.is_cuda and each.is_shared() for each in tensors)
        return is_shared or any(self._writes.get(each) for each in self._others())

    def _others(self) -> list[threading.Thread]:
        """Autograd's own threads work while the thread that called `backward()` waits."""
        own = threading.current_thread()
        native = threading._DummyThread
        caller = threading.main_thread() if isinstance(own, native) else own
        return [e for e in threading.enumerate() if e is not caller and not isinstance(e, native)]
