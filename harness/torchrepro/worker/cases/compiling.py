"""`make.compile` in a compile mode, and the proof that what it compiled ran as generated code."""

from __future__ import annotations

import contextlib
import functools
import importlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torchrepro.worker.backend import compiler
from torchrepro.worker.backend.generated import INDUCTOR, Generated
from torchrepro.worker.cases.compiler_errors import DONATED
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import Step

# Traced, these would draw from Inductor's generator, and no longer match the reference's.
_NEVER_TRACED = ("randn", "rand", "randint", "tensor", "module", "grads", "cotangent", "note")


class Compilation:
    """All that one cell compiles."""

    def __init__(self) -> None:
        self._dynamo = importlib.import_module("torch._dynamo")
        self.generated = Generated()
        self._has_run_a_graph: dict[tuple[int, str], bool] = {}
        self._is_inside = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        compiler.prepare()
        with self.generated.watching():
            yield

    def attach(self, make: Make) -> None:
        make.compiler = self.compile
        for name in _NEVER_TRACED:
            setattr(make, name, self._dynamo.disable(getattr(make, name)))

    def whole(self, step: Step) -> Step:
        compiled: Step = self.compile(step)
        return compiled

    def compile(self, function: Any, **options: Any) -> Any:
        if options.get("backend", INDUCTOR) != INDUCTOR:
            options["backend"] = self.generated.counting(options["backend"])
        compiled = torch.compile(function, **options)
        key = (id(compiled), getattr(function, "__name__", type(function).__name__))
        is_tracing = self._dynamo.is_compiling

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or self._is_inside:
                return compiled(*args, **kwargs)
            self._is_inside, before = True, self.generated.graph_calls
            try:
                return compiled(*args, **kwargs)
            finally:
                self._is_inside = False
                ran = self.generated.graph_calls > before
                self._has_run_a_graph[key] = self._has_run_a_graph.get(key) or ran

        return in_place_of(function, call)

    def gives_up_donating(self, error: Exception) -> bool:
        """Do as torch asks and start afresh, if it refused a backward only for `make`'s sake."""
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        is_ours = any(each.f_code is Make.grads.__code__ for each in frames)
        if not is_ours or DONATED not in str(error):
            return False
        compiler.config("functorch").donated_buffer = False
        self._dynamo.reset()
        return True

    def why_not_compiled(self) -> str | None:
        """Why a pass would say nothing of the compiler."""
        generated = self.generated
        eager = [name for (_, name), ran in self._has_run_a_graph.items() if not ran]
        if generated.fallbacks:
            return f"it fell back to eager: {generated.fallbacks[0]}"
        if eager or not generated.graph_calls:
            what = f"{eager[0]} ran eagerly" if eager else "nothing was compiled"
            return ": ".join([what, *generated.graph_breaks[:1]])
        return None


def in_place_of(function: Any, call: Callable[..., Any]) -> Any:
    """`call`, looking like `function`. A module keeps its state, and its parameters' names."""
    if not isinstance(function, nn.Module):
        return functools.update_wrapper(call, function, updated=())

    def method(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    kind = type(function)
    twin: Any = object.__new__(
        type(kind.__name__, (kind,), {"__call__": method, "forward": method})
    )
    object.__setattr__(twin, "__dict__", vars(function))
    return twin
