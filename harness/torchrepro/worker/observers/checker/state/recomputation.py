"""A checkpoint runs its function a second time, which must repeat the first and leave no trace."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real, is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes, places
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.regions import may_be_fused
from torchrepro.worker.watch.watch import Watch

_TORCH = os.path.dirname(torch.__file__)
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_BACKWARD = os.path.join(_TORCH, "autograd", "__init__.py")
_SAMPLED, _MOST_CHECKPOINTS = 256, 256
_MOST_GAP, _MOST_EXACT_GAP = 0.1, 1e-3
"""Of a result's size. Kernels that add in no fixed order stay far below it, and other draws not.

The second holds while a checkpoint has stayed on a CPU, and has had no 16-bit floats.
"""
_MASKS = "torchrepro_masks"


class _Thread(threading.local):
    masks: dict[Hashable, list[torch.Tensor]] | None = None
    """Samples of what dropout has drawn in the Function that is running."""


@dataclass
class _Forward:
    """The first run of one checkpoint."""

    first_node: int
    last_node: int
    """Autograd numbers its nodes in order, and one of these asks for the second run."""
    samples: dict[Hashable, list[torch.Tensor]] = field(default_factory=dict)
    places: dict[Hashable, CallSite] = field(default_factory=dict)
    makers: dict[int, Hashable] = field(default_factory=dict)
    """The call that wrote each storage."""
    feeding: set[Hashable] = field(default_factory=set)
    """The calls whose results a call with a gradient has read, as it does a mask."""
    has_diverged: bool = False
    gap: float = _MOST_EXACT_GAP


class Recomputations:
    def __init__(self, watch: Watch, report: Report) -> None:
        self._watch, self._report = watch, report
        self._forwards: collections.deque[_Forward] = collections.deque(maxlen=_MOST_CHECKPOINTS)
        self._running: FrameType | None = None
        self._rewritten: dict[int, tuple[LiveCall, torch.nn.Module, dict[str, torch.Tensor]]] = {}
        self._thread = _Thread()
        self._is_in_use, self._undo = False, contextlib.ExitStack()
        # Both kinds of checkpoint call this. A program that has none is spared a look at its stack.
        Patches(self._undo).replace(torch.utils.checkpoint, "_infer_device_type", self._noting)

    def close(self) -> None:
        self._undo.close()

    def _noting(self, original: Any) -> Any:
        def noted(*args: Any) -> Any:
            self._is_in_use = True
            return original(*args)

        return noted

    def settle(self) -> None:
        """Before a model runs again. Until then, the program may put its buffers back."""
        rewritten, self._rewritten = self._rewritten, {}
        for call, layer, before in rewritten.values():
            with isolation.isolated():
                now: dict[str, Any] = {name: getattr(layer, name, None) for name in before}
                now = {
                    k: v for k, v in now.items() if v is not None and v.device == before[k].device
                }
                changed = " and ".join(storages.unequal(now, before))
            if changed:
                self._report(call, Relation.WRITTEN_TWICE, f"it changes {changed} again")

    def next_step(self) -> None:
        self._running = None

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        """An `autograd.Function` that is given code to run may be a hand-written checkpoint."""
        if not any(map(callable, call.args)):
            return proceed()
        outer, masks = self._thread.masks, self._thread.masks or {}
        self._thread.masks = masks
        try:
            result = proceed()
        finally:
            self._thread.masks = outer
        for node in nodes.of(result) if masks and self._watch.regions.pace.was_all_seen else ():
            if hasattr(node, "_forward_cls"):
                node.metadata[_MASKS] = masks
        return result

    def _draw_mask(self, call: LiveCall, proceed: Proceed) -> Any:
        """Only masks are compared, since an adjoint method rightly runs a layer on other values."""
        result, masks, node = proceed(), self._thread.masks, nodes.current()
        earlier = node.metadata.get(_MASKS) if node and torch.is_grad_enabled() else None
        mask = tensors_in(result)[-1]
        if (earlier or masks is not None) and is_plain(mask) and mask.numel():
            key = (call.function, mask.shape, mask.dtype, mask.device)
            with isolation.isolated():
                if masks is not None:
                    masks.setdefault(key, []).append(_sample(mask))
                elif earlier and key in earlier and _differs(earlier[key], mask, _MOST_EXACT_GAP):
                    self._report(call, Relation.RECOMPUTED, "the gradient is not the loss's")
        return result

    def operator(
        self, call: LiveCall, written: Sequence[torch.Tensor], proceed: Proceed
    ) -> Proceed:
        if traits_of(call.name).draws_mask:
            proceed = functools.partial(self._draw_mask, call, proceed)
        if not self._is_in_use:
            return proceed
        frame, line, mode = _checkpoint_and_line()
        node = nodes.current()
        forward = frame and (self._asked_for_by(node) if node else self._begun_in(frame))
        self._running = None if node else frame
        # Such a layer runs other operators with autograd off, as in a reentrant first run.
        is_fused = any(map(may_be_fused, self._watch.regions.thread.modules))
        if not forward or (mode and node) or is_fused:
            return proceed
        # What needs no gradient, such as a count for a log, may well differ.
        given = tensors_in((call.args, call.kwargs))
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        if learns and node is None:
            keys = (storages.identity(each) for each in given if is_plain(each))
            forward.feeding.update(forward.makers[each] for each in keys if each in forward.makers)
        buffers = self._buffers_among(written) if node else {}
        with isolation.isolated():
            before = {name: each.clone() for name, each in buffers.items()}

        def run() -> Any:
            result = proceed()
            first = next(filter(is_plain, tensors_in(result)), None)
            if first is None or not first.numel():
                return result
            # The second run may lack a mode of the program's, whose last result is what counts.
            function = mode.f_locals.get(mode.f_code.co_varnames[1]) if mode else call.function
            key = (
                function if callable(function) else None,
                line,
                first.shape,
                first.dtype,
                first.device,
            )
            with isolation.isolated():
                if node is None:
                    samples = forward.samples.setdefault(key, [])
                    if mode and written and forward.makers.get(storages.identity(first)) == key:
                        samples.pop()
                    samples.append(_sample(first))
                    if first.is_cuda or (first.is_floating_point() and first.element_size() < 4):
                        forward.gap = _MOST_GAP
                    forward.makers[storages.identity(first)] = key
                    forward.places.setdefault(key, call.place())
                    forward.last_node = max(forward.last_node, nodes.count() - 1)
                elif key in forward.samples:
                    own = LiveCall(call.function, (), {}, lambda: forward.places[key])
                    if storages.unequal(buffers, before):
                        layer = self._watch.regions.thread.modules[-1]
                        first_values = self._rewritten.setdefault(id(layer), (own, layer, {}))[2]
                        first_values.update({**before, **first_values})
                    if (
                        (learns or key in forward.feeding)
                        and not forward.has_diverged
                        and _differs(forward.samples[key], first, forward.gap)
                    ):
                        forward.has_diverged = True  # All that follows is its echo.
                        self._report(own, Relation.RECOMPUTED, "the gradient is not the loss's")
            return result

        return run

    def _begun_in(self, frame: FrameType) -> _Forward | None:
        """None in a step of which a part runs unseen. Each thread has node numbers of its own."""
        is_main = threading.get_ident() == threading.main_thread().ident
        if not (is_main and self._watch.regions.pace.was_all_seen):
            return None
        if frame is not self._running or not self._forwards:
            self._forwards.append(_Forward(nodes.count(), nodes.count() - 1))
        return self._forwards[-1]

    def _asked_for_by(self, node: Any) -> _Forward | None:
        number = node._sequence_nr()
        if node.name().startswith("CheckpointFunction"):  # It is made before all that it runs.
            return next((each for each in self._forwards if each.first_node == number + 1), None)
        return next((e for e in self._forwards if e.first_node <= number <= e.last_node), None)

    def _buffers_among(self, written: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        layers = self._watch.regions.thread.modules
        keys = {storages.identity(e) for e in written if is_plain(e) and e.is_floating_point()}
        buffers = layers[-1].named_buffers(recurse=False) if layers and keys else ()
        return {k: v for k, v in buffers if is_plain(v) and storages.identity(v) in keys}


def _checkpoint_and_line() -> tuple[FrameType | None, places.Line | None, FrameType | None]:
    """The outermost frame of a checkpoint, and the program's line and dispatch mode inside it.

    There is none in the backward pass that a reentrant checkpoint starts, whose nodes are new.
    """
    outermost, line, mode, is_nested = None, None, None, False
    for frame, number in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file == _CHECKPOINT:
            if is_nested:
                return None, None, None
            outermost = frame
        elif file == _BACKWARD:
            is_nested = True
        elif not (outermost or places.is_frameworks(file)):
            is_a_mode = frame.f_code.co_name == "__torch_dispatch__"
            line, mode = (None, frame) if is_a_mode else (line or (file, number), mode)
    return outermost, line, mode


def _differs(samples: list[torch.Tensor], result: torch.Tensor, gap: float) -> bool:
    """From all that its line gave, since layers share their lines."""
    earlier, own = torch.stack(samples), _sample(result)
    sizes = torch.maximum(earlier.norm(dim=1), own.norm())
    return bool(((earlier - own).norm(dim=1) > gap * sizes).all())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return magnitudes.sample(as_real(tensor.detach()), _SAMPLED).double().nan_to_num_(0, 0, 0)
