"""Running a plain script as a cell, with the mode's flags already set."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import os
import sys
import time
import traceback
import types
import warnings

import torch

from torchrepro.shared.messages.outcomes import Outcome, Result
from torchrepro.shared.messages.progress import Kernels, Phase, Remarks, Reporter, Room, Timing
from torchrepro.shared.messages.tasks import CellTask, Raised
from torchrepro.worker.backend import flags, timing
from torchrepro.worker.cases import exceptions, script_checks
from torchrepro.worker.cases.compiling import Compilation


def run(reporter: Reporter, task: CellTask) -> None:
    path, device = task.path, task.mode.device
    flags.apply(task.mode)
    torch.set_num_threads(task.threads)
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
        if not tree.body:
            raise ValueError(f"{os.path.basename(path)} holds no code")
        code = compile(script_checks.instrument(tree), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, SyntaxError):
            error.filename = path
        reporter.send(Result(Outcome.INCONCLUSIVE, **vars(exceptions.describe(error, path))))
        return
    # These two stand if the script leaves through os._exit(0).
    reporter.send(Result(Outcome.SKIP if task.mode.compiled else Outcome.PASS, checked=False))
    reporter.send(Remarks(("the script ended abruptly, so its assertions were not counted",)))
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(path))
    reporter.enter(Phase.STEP, device, Room.ALONE if task.timed else Room.BESIDE)
    held: dict[int, bool] = {}
    compilation = Compilation(reporter, task.change) if task.mode.compiled else None
    watching = compilation.generated.watching() if compilation else contextlib.nullcontext()
    with warnings.catch_warnings(record=True) as caught, watching:
        start = time.perf_counter()
        result = _execute(code, tree, held, device)
        seconds = round(time.perf_counter() - start, 6)
    if compilation:
        reporter.send(compilation.generated.added_to(Kernels((), ())))
        result = compilation.settle(result)
    note = None
    if result.outcome is Outcome.PASS:
        note = script_checks.why_unchecked(tree, held)
        if task.timed:
            reporter.send(Timing(seconds, seconds, (seconds,)))
    if device == "cuda" and not torch.cuda.is_initialized():
        note = "the script never used the GPU"
    reporter.send(dataclasses.replace(result, checked=bool(held) and not note))
    reporter.send(Remarks((note,) if note else (), exceptions.describe_warnings(caught)))


def _execute(code: types.CodeType, tree: ast.Module, held: dict[int, bool], device: str) -> Result:
    path = code.co_filename
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update({"__file__": path, script_checks.HELD: held})
    try:
        try:
            exec(code, vars(main))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        if torch.cuda.is_initialized():
            timing.synchronize(device)  # A fault in a kernel still running belongs to the script.
    except BaseException as error:
        if device == "cpu" and insists_on_cuda(error, tree, path):
            return Result(Outcome.SKIP, message="the script insists on CUDA")
        raised = exceptions.describe(error, path)
        if (cause := script_checks.behind_exit(error)) is not error:
            # The first line stays, since stored expectations know the failure by it.
            real = exceptions.describe(cause, path)
            raised = Raised(f"{raised.message}\n{real.message}", real.location or raised.location)
        return Result(exceptions.outcome_of(error, in_step=True), **vars(raised))
    return Result(Outcome.PASS)


def insists_on_cuda(error: BaseException, tree: ast.Module, path: str) -> bool:
    """Either the error says so, or a guard of the script's own raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [each.lineno or 0 for each in frames if each.filename == path]
    exited = isinstance(error, SystemExit)
    return script_checks.wants_cuda(str(error)) or any(
        script_checks.is_cuda_guard(tree, line, exited=exited) for line in lines[-1:]
    )
