"""`make.compile` in a compile mode, and the proof that what it compiled ran as generated code."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
import traceback
from typing import Any

import torch

from torchrepro.shared.messages.outcomes import Outcome, Result
from torchrepro.shared.messages.progress import Reporter
from torchrepro.shared.messages.tasks import CompilerChange
from torchrepro.worker.backend import compiler, toolchain
from torchrepro.worker.backend.generated import INDUCTOR, Generated
from torchrepro.worker.cases import compiler_errors
from torchrepro.worker.cases.effects import EffectRecorder, in_place_of
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import Step

# Traced, these would draw from Inductor's generator, and no longer match the reference's.
_NEVER_TRACED = ("randn", "rand", "randint", "tensor", "module", "grads", "cotangent", "note")
# A step that was not written for the compiler may ask what it does not promise.
_UNPROMISED = {
    r"\bcreate_graph=True": compiler_errors.DOUBLE_BACKWARD,
    r"\n *(except\b|with .*\b(suppress|raises)\()": (
        "the step catches an operator's error, which a compiled graph may raise late or never"
    ),
}


def obstacle() -> str | None:
    """What to install, if this interpreter cannot even start to compile."""
    try:
        torch.compile(obstacle)
        importlib.import_module("torch._inductor.graph")
    except ModuleNotFoundError as error:
        package = "setuptools<81" if error.name == "pkg_resources" else error.name
        return f"torch's compiler needs {error.name}: install {package}"
    except Exception as error:
        return compiler_errors.reason_to_skip(str(error))
    return None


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
        self._unpromised: list[str] = []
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
            source = inspect.getsource(step)
            self._unpromised = [why for code, why in _UNPROMISED.items() if re.search(code, source)]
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
        if not is_ours or compiler_errors.DONATED not in str(error):
            return False
        compiler.config("functorch").donated_buffer = False
        self._dynamo.reset()
        return True

    def notes(self, device: str) -> list[str]:
        if device == "cpu" and self.generated.kernels and toolchain.lacks_vectors():
            return ["Inductor could not build vector code here, so its kernels are scalar"]
        return []

    def settle(self, result: Result) -> Result:
        """A skip in place of a result that says nothing of the compiler."""
        why = None
        if result.outcome is Outcome.PASS:
            why = self._why_not_compiled()
        elif result.outcome in (Outcome.ERROR, Outcome.WRONG, Outcome.INCONCLUSIVE):
            why = compiler_errors.reason_to_skip(result.message or "")
            if result.outcome.failed and self._unpromised:
                why = why or self._unpromised[0]
        return Result(Outcome.SKIP, message=why) if why else result

    def _why_not_compiled(self) -> str | None:
        generated = self.generated
        eager = [name for (_, name), ran in self._has_run_a_graph.items() if not ran]
        if generated.fallbacks:
            return f"it fell back to eager: {generated.fallbacks[0]}"
        if eager or not generated.graph_calls:
            what = f"{eager[0]} ran eagerly" if eager else "nothing was compiled"
            return ": ".join([what, *generated.graph_breaks[:1]])
        return None
