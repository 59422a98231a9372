"""Watching CUDA graphs: the operators of a capture, each replay, and graphed callables."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.function_call import upstream_for
from torchrepro.worker.watch import guard, modes, nodes, patches
from torchrepro.worker.watch.calls import Calls, NotSeen
from torchrepro.worker.watch.observer import Capture
from torchrepro.worker.watch.patches import Patches

__tracebackhide__ = True

NAME = "CUDA graph"


class _CaptureMode(modes.OperatorMode):
    """The watch's usual mode shows nothing during a capture."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(lambda func, args, kwargs, caller: caller(func, args, kwargs))
        self._capture = capture

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(super()._dispatch, func, types, args, kwargs)
        run = functools.partial(isolation.counting_writes, func, args, run)
        show = functools.partial(self._capture.operator, func, args, kwargs or {})
        return guard.guarded(NAME, show, run)


class CudaGraphs:
    def __init__(self, calls: Calls, not_seen: NotSeen) -> None:
        self._calls, self._not_seen = calls, not_seen
        self._open: dict[int, contextlib.ExitStack] = {}

    def start(self, patch: Patches) -> None:
        patch.around(torch.cuda.CUDAGraph, "replay", self._replay)
        if self._calls.shows_replays:
            patch.around(torch.cuda.CUDAGraph, "capture_begin", self._begin)
            patch.around(torch.cuda.CUDAGraph, "capture_end", self._end)
            for owner in (torch.cuda, torch.cuda.graphs):
                patch.around(owner, "make_graphed_callables", self._graphed)

    def _begin(self, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_shown := self._calls.is_on and not _is_the_compilers():
            self._calls.before_capture()
        result = original(graph, *args, **kwargs)
        if is_shown:
            undo = self._open[id(graph)] = contextlib.ExitStack()
            capture = self._calls.capture = self._calls.begin_capture(graph)
            undo.callback(capture.end)
            undo.callback(setattr, self._calls, "capture", None)
            undo.enter_context(modes.only([_CaptureMode(capture)]))
        return result

    def _end(self, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._open.pop(id(graph), contextlib.ExitStack()).close()
        return original(graph, *args, **kwargs)

    def _replay(self, original: Any, graph: Any, /) -> Any:
        if _is_the_compilers():
            return original(graph)
        if not self._calls.shows_replays:
            self._not_seen(NAME, Reason.GRAPH_REPLAY)
        return self._calls.replay(graph, functools.partial(original, graph))

    def _graphed(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(torch, "empty_like", functools.partial(_filled, torch.empty_like)):
            made = original(*args, **kwargs)
        return tuple(map(self._shown, made)) if isinstance(made, tuple) else self._shown(made)

    def _shown(self, made: Any) -> Any:
        own: Callable[..., Any] = made.forward if isinstance(made, torch.nn.Module) else made
        shown = patches.detoured(own, functools.partial(self._calls.graphed, own))
        if own is made:
            return functools.update_wrapper(shown, own)
        made.forward = functools.update_wrapper(shown, own)
        return made


def _filled(empty_like: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch warms up with upstream gradients that nothing has written, and those are checked."""
    if sys._getframe(1).f_code.co_filename != torch.cuda.graphs.__file__:
        return empty_like(*args, **kwargs)
    with modes.none_at_all(), torch.no_grad():
        return empty_like(*args, **kwargs).copy_(upstream_for(0, args[0]))


def _is_the_compilers() -> bool:
    """A compiled graph answers for its own backward pass."""
    node = nodes.current()
    return node is not None and nodes.GRAPH in node.metadata
