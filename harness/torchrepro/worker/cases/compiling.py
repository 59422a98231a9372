"""`make.compile` in a compile mode, and the proof that what it compiled ran as generated code."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
import traceback
from typing import Any

import torch

from torchrepro.protocol import CompilerChange, Reporter
from torchrepro.worker.backend import compiler, toolchain
from torchrepro.worker.backend.generated import INDUCTOR, Generated
from torchrepro.worker.cases.compiler_errors import DONATED
from torchrepro.worker.cases.effects import EffectRecorder, in_place_of
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import Step

# Traced, these would draw from Inductor's generator, and no longer match the reference's.
_NEVER_TRACED = ("randn", "rand", "randint", "tensor", "module", "grads", "cotangent", "note")
_HANDLER = re.compile(r"^ *(except\b|with .*\b(suppress|raises)\()", re.MULTILINE)


class Compilation:
    """All that one cell compiles."""

    def __init__(self, reporter: Reporter, change: CompilerChange | None = None) -> None:
        compiler.prepare()
        if change:
            compiler.apply(change, reporter.send)
        self._overrides = change.options if change else {}
        self._dynamo = importlib.import_module("torch._dynamo")
        self.generated = Generated()
        self.effects = EffectRecorder()
        self.catches_errors = False
        """Whether a whole step has a handler, which a graph's operators would raise outside of."""
        self._has_run_a_graph: dict[tuple[int, str], bool] = {}
        self._is_inside = False

    def attach(self, make: Make) -> None:
        make.compiler = self.compile
        self.effects = EffectRecorder()
        for name in _NEVER_TRACED:
            setattr(make, name, self._dynamo.disable(getattr(make, name)))

    def whole(self, step: Step) -> Step:
        self.effects.is_on = False  # Nothing promises how a step's gradients alias.
        with contextlib.suppress(OSError, TypeError):
            self.catches_errors = bool(_HANDLER.search(inspect.getsource(step)))
        compiled: Step = self.compile(step)
        return compiled

    def compile(self, function: Any, **options: Any) -> Any:
        if "backend" in self._overrides:  # These two are Inductor's.
            options = {k: v for k, v in options.items() if k not in ("mode", "options")}
        options.update(self._overrides)
        if options.get("backend", INDUCTOR) != INDUCTOR:
            options["backend"] = self.generated.counting(options["backend"])
        compiled = torch.compile(function, **options)
        key = (id(compiled), getattr(function, "__name__", type(function).__name__))
        is_tracing = getattr(getattr(torch, "compiler", None), "is_compiling", None)
        is_tracing = is_tracing or self._dynamo.is_compiling

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or self._is_inside:
                return compiled(*args, **kwargs)
            self._is_inside, before = True, self.generated.graph_calls
            try:
                return self.effects.call(function, compiled, args, kwargs)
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

    def notes(self, device: str) -> list[str]:
        if device == "cpu" and self.generated.kernels and toolchain.lacks_vectors():
            return ["Inductor could not build vector code here, so its kernels are scalar"]
        return []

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
