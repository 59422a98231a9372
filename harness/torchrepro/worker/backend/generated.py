"""Which generated code really ran, where graphs broke, and what fell back to eager."""

from __future__ import annotations

import contextlib
import importlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torchrepro.shared.messages.progress import Kernels

INDUCTOR = "inductor"
ONLY_EXTERN = "inductor-extern"
"""Inductor's graphs ran, but they only called torch's own kernels."""

_KERNEL = re.compile(
    r"^(\w+) = async_compile\.(?!wait)|\b((?:cpp|triton_[a-z]{3})_fused\w*)\(", re.MULTILINE
)
_FALLBACKS = {
    "a function was recompiled too often": re.compile(r"hit config\.\w+_limit"),
    "an error of the compiler was suppressed": re.compile(r"WON'T CONVERT|suppressing error"),
}
_MOST_LISTED = 20


class Generated(logging.Handler):
    """What the compiler has done since `watching` began."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.graph_calls = 0
        self.kernels: set[str] = set()
        self.backends: set[str] = set()
        self.fallbacks: list[str] = []
        self._watched: set[object] = set()
        self._counters = importlib.import_module("torch._dynamo.utils").counters

    def added_to(self, eager: Kernels) -> Kernels:
        """`eager` is what the profiler saw of torch's own kernels."""
        ours = self.backends - {INDUCTOR}
        if INDUCTOR in self.backends:
            ours.add(INDUCTOR if self.kernels else ONLY_EXTERN)
        theirs = set(eager.backend) - ({"native"} if ours else set())
        names = (*eager.kernels, *sorted(self.kernels)[:_MOST_LISTED])
        return Kernels(tuple(sorted(ours | theirs)), names, self.graph_breaks)

    @property
    def graph_breaks(self) -> tuple[str, ...]:
        """Their reasons, and those for which Dynamo gave up a whole frame."""
        reasons = [*self._counters["graph_break"], *self._counters["unimplemented"]]
        return tuple(dict.fromkeys(map(_headline, reasons)))[:_MOST_LISTED]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._counters.clear()
        modules = importlib.import_module("torch._inductor.codecache").PyCodeCache
        name = "load_by_key_path" if hasattr(modules, "load_by_key_path") else "load"
        load = getattr(modules, name)
        logger = logging.getLogger("torch._dynamo.convert_frame")
        with contextlib.ExitStack() as undo:
            undo.enter_context(
                mock.patch.object(modules, name, lambda *a, **k: self._watch(load(*a, **k)))
            )
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
            logger.addHandler(self)
            undo.callback(logger.removeHandler, self)
            yield

    def counting(self, backend: str | Callable[..., Any]) -> Callable[..., Any]:
        """A backend other than Inductor, whose graphs say when they run."""
        dynamo = importlib.import_module("torch._dynamo")
        build = dynamo.lookup_backend(backend)
        name = backend if isinstance(backend, str) else "custom"

        def counted(*args: Any, **kwargs: Any) -> Any:
            return self._counted(build(*args, **kwargs), name, set())

        return counted

    def emit(self, record: logging.LogRecord) -> None:
        for why, pattern in _FALLBACKS.items():
            if pattern.search(record.getMessage()) and why not in self.fallbacks:
                self.fallbacks.append(why)

    def _watch(self, module: Any) -> Any:
        """Each graph becomes a Python module, whose `call` launches the kernels that it defines."""
        if hasattr(module, "call") and module not in self._watched:
            self._watched.add(module)
            with open(module.__file__) as file:
                kernels = {defined or called for defined, called in _KERNEL.findall(file.read())}
            module.call = self._counted(module.call, INDUCTOR, kernels)
        return module

    def _counted(self, graph: Callable[..., Any], backend: str, kernels: set[str]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.graph_calls += 1
            self.backends.add(backend)
            self.kernels |= kernels
            return graph(*args, **kwargs)

        return call


def _headline(reason: object) -> str:
    first, _, rest = str(reason).strip().partition("\n")
    context = re.search(r"Developer debug context: *(\S.*)", rest)
    words = f"{first}: {context[1]}" if context else first
    return re.sub(r" at 0x[0-9a-f]+", "", words)[:200]
