"""A checkpoint runs its function a second time, which must repeat the first and leave no trace."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.state.casts import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real, is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import places
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.regions import graph_task
from torchrepro.worker.watch.watch import Watch

_CHECKPOINT = os.path.join(os.path.dirname(torch.__file__), "utils", "checkpoint.py")
_SAMPLED, _MOST_SAMPLES = 256, 20_000
_MOST_GAP = 0.1
"""Of a result's size. Kernels that add in no fixed order stay far below it, and other draws not."""


class Recomputations:
    """A result is held against all that its line has given, as layers and batches share lines.

    So this ends with the first forward pass that runs unseen.
    """

    def __init__(self, watch: Watch, report: Report) -> None:
        self._watch, self._report = watch, report
        self._samples: dict[Hashable, list[torch.Tensor]] = {}
        self._written: set[int] = set()
        self._count = 0
        self._has_diverged = False

    def operator(
        self, call: LiveCall, written: Sequence[torch.Tensor], proceed: Proceed
    ) -> Proceed:
        if self._watch.regions.unseen_runs or self._count > _MOST_SAMPLES:
            self._samples.clear()
            return proceed
        if (line := _line_in_a_checkpoint()) is None:
            return proceed
        is_again = graph_task() != -1
        # What needs no gradient, such as a count for a log, may well differ.
        learns = any(each.requires_grad for each in tensors_in((call.args, call.kwargs)))
        learns &= torch.is_grad_enabled()
        buffers = self._buffers_among(written)
        with isolation.isolated():
            before = [each.clone() for each in buffers.values()] if is_again else []

        def run() -> Any:
            result = proceed()
            with isolation.isolated():
                if is_again:
                    self._check_buffers(call, buffers, before)
                else:
                    self._written.update(map(storages.identity, buffers.values()))
                if not is_again or learns:
                    self._meet(call, line, result, is_again=is_again)
            return result

        return run

    def _buffers_among(self, written: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        layers = self._watch.regions.thread.modules
        keys = {storages.identity(e) for e in written if is_plain(e) and e.is_floating_point()}
        buffers = layers[-1].named_buffers(recurse=False) if layers and keys else ()
        return {k: v for k, v in buffers if is_plain(v) and storages.identity(v) in keys}

    def _check_buffers(
        self, call: LiveCall, buffers: dict[str, torch.Tensor], before: list[torch.Tensor]
    ) -> None:
        changed = [
            name
            for (name, now), old in zip(buffers.items(), before)
            if storages.identity(now) in self._written and not storages.is_equal(now, old)
        ]
        if changed:
            self._report(call, Relation.WRITTEN_TWICE, f"it changes {' and '.join(changed)} again")

    def _meet(self, call: LiveCall, line: Hashable, result: Any, *, is_again: bool) -> None:
        first = next(iter(tensors_in(result)), None)
        if first is None or self._has_diverged or not (is_plain(first) and first.numel()):
            return
        key = (call.function, line, first.shape, first.dtype, first.device)
        if not is_again:
            self._count += 1
            self._samples.setdefault(key, []).append(_sample(first))
        elif key in self._samples and self._differs(key, _sample(first)):
            self._has_diverged = True  # All that follows is its echo.
            self._report(call, Relation.RECOMPUTED, "the gradient is not that of the loss")

    def _differs(self, key: Hashable, own: torch.Tensor) -> bool:
        earlier = torch.stack(self._samples[key])
        sizes = torch.maximum(earlier.norm(dim=1), own.norm())
        return bool(((earlier - own).norm(dim=1) > _MOST_GAP * sizes).all())


def _line_in_a_checkpoint() -> places.Line | None:
    """The innermost line outside torch and this package, if it runs inside a checkpoint."""
    line = None
    for each in places.stack(sys._getframe()):
        if each[0] == _CHECKPOINT:
            return line or ("", 0)
        line = line or (None if places.is_frameworks(each[0]) else each)
    return None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values = as_real(tensor.detach())
    return magnitudes.sample(values, _SAMPLED).double().nan_to_num_(0, 0, 0)
