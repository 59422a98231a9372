"""Running a plain script as a cell, with the mode's flags already set."""

from __future__ import annotations

import ast
import dataclasses
import os
import re
import runpy
import sys
import time
import warnings

import torch

from torchrepro.protocol import CellTask, Outcome, Phase, Remarks, Reporter, Result, Timing
from torchrepro.worker.backend import flags, timing
from torchrepro.worker.cases import exceptions, loading

_WANTS_CUDA = re.compile(
    r"No CUDA GPUs are available|not compiled with CUDA|Found no NVIDIA driver"
    r"|no CUDA-capable device|CUDA driver version is insufficient|NVIDIA driver on your system"
    r"|cuda\.is_available\(\)|with 'CUDA' backend|from the 'CUDA' backend"
    r"|(CUDA|GPU) (is )?(not available|required)|(requires|needs) (an? )?(CUDA|GPU)",
    re.IGNORECASE,
)


def run(reporter: Reporter, task: CellTask) -> None:
    path, device = task.path, task.mode.device
    flags.apply(task.mode)
    torch.set_num_threads(task.threads)
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
        if not tree.body:
            raise ValueError(f"{os.path.basename(path)} holds no code")
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, SyntaxError):
            error.filename = path
        reporter.send(Result(Outcome.INCONCLUSIVE, **vars(exceptions.describe(error, path))))
        return
    result = Result(Outcome.PASS, checked=loading.has_assertion(tree))
    reporter.send(result)  # It stands if the script leaves through os._exit(0).
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(path))
    reporter.enter(Phase.STEP, device, alone=task.timed)
    with warnings.catch_warnings(record=True) as caught:
        start = time.perf_counter()
        failure = _execute(path, device)
        seconds = round(time.perf_counter() - start, 6)
    if failure:
        result = dataclasses.replace(failure, checked=result.checked)
    elif task.timed:
        reporter.send(Timing(seconds, seconds, (seconds,)))
    notes: tuple[str, ...] = ()
    if device == "cuda" and not torch.cuda.is_initialized():
        result, notes = (
            dataclasses.replace(result, checked=False),
            ("the script never used the GPU",),
        )
    reporter.send(result)
    reporter.send(Remarks(notes, exceptions.describe_warnings(caught)))


def _execute(path: str, device: str) -> Result | None:
    """None if the script ends well."""
    try:
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        if torch.cuda.is_initialized():
            timing.synchronize(device)  # A fault in a kernel still running belongs to the script.
    except BaseException as error:
        raised = exceptions.describe(error, path)
        if device == "cpu" and _WANTS_CUDA.search(f"{raised.message} {raised.location}"):
            return Result(Outcome.SKIP, message="the script insists on CUDA")
        return Result(exceptions.outcome_of(error, in_step=True), **vars(raised))
    return None
