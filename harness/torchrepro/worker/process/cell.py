"""Running one cell: load, set up, a first call, timings, then the verdict."""

from __future__ import annotations

import contextlib
import gc
import importlib
import re
import time
import warnings

import torch

from torchrepro.protocol import (
    CellTask,
    FirstCall,
    Kernels,
    Outcome,
    Phase,
    Remarks,
    Reporter,
    Result,
)
from torchrepro.worker.backend import flags, kernels, timing
from torchrepro.worker.cases import exceptions, loading
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.make import Make, Skipped
from torchrepro.worker.cases.subject import Subject, host_turn, snapshot
from torchrepro.worker.judge import verdict
from torchrepro.worker.judge.checking import Check

_NO_KERNEL = re.compile(r"No available kernel|No viable backend")


def run(reporter: Reporter, task: CellTask) -> None:
    cell = _Cell(reporter, task)
    with warnings.catch_warnings(record=True) as caught:
        try:
            cell.run(caught)
        except BaseException as error:
            cell.fail(error)
    said = cell.warnings or exceptions.describe_warnings(caught)
    reporter.send(Remarks(tuple(cell.notes), said))


class _Cell:
    def __init__(self, reporter: Reporter, task: CellTask) -> None:
        self.notes: list[str] = []
        self.warnings: tuple[str, ...] = ()
        self._reporter = reporter
        self._task = task
        self._device: str = task.mode.device
        self._stage = Phase.SET_UP
        self._checked = True
        self._pinned: str | None = None

    def run(self, caught: list[warnings.WarningMessage]) -> None:
        self._reporter.enter(Phase.LOAD, host_turn(self._device))
        subject = self._load()
        if self._device == "cuda":
            self._reporter.enter(Phase.CONTEXT)
            torch.cuda.synchronize()
        outputs, precision = self._exercise(subject)
        self.warnings = exceptions.describe_warnings(caught)
        if self._device == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
            gc.collect()
            torch.cuda.empty_cache()
        if subject.options.reference is None or not self._task.check:
            self._reporter.send(Result(Outcome.PASS, checked=self._checked and self._task.check))
            return
        self._stage = Phase.REFERENCE
        check = Check(self._reporter, subject, outputs, precision, self.notes)
        findings = check.run(self._task.reference_path)
        self._reporter.send(verdict.result(findings, checked=self._checked and check.complete))

    def fail(self, error: BaseException) -> None:
        raised = exceptions.describe(error, self._task.path)
        message = raised.message
        outcome = exceptions.outcome_of(error, in_step=self._stage in (Phase.STEP, Phase.TIMING))
        if outcome is Outcome.ERROR and self._pinned and _NO_KERNEL.search(message):
            outcome = Outcome.SKIP
            message = f"torch refuses {self._pinned} attention for these inputs"
        if self._stage is Phase.REFERENCE and outcome is not Outcome.SKIP:
            outcome = Outcome.INCONCLUSIVE
        if outcome is Outcome.INCONCLUSIVE and not isinstance(error, CaseError):
            message = f"in the {self._stage.value}: {message}"
        fault = exceptions.gpu_fault()
        if fault and fault not in message:
            message += f"\nThe GPU had faulted by then: {fault}"
        if self._stage is Phase.TIMING:
            self.notes.append("the first call ran; a later one failed")
        self._reporter.send(Result(outcome, message=message, location=raised.location))

    def _load(self) -> Subject:
        task = self._task
        flags.apply(task.mode)
        spec = loading.load(task.path).get(task.case)
        if spec is None or task.variant not in spec.variants:
            raise CaseError("the file has changed since it was listed")
        arguments, options = spec.variants[task.variant]
        for name in options.needs:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if error.name != name.split(".")[0]:
                    raise
                raise Skipped(f"needs {name}, which is not installed") from None
        if options.attention and self._device == "cuda" and not flags.can_pin(options.attention):
            raise Skipped(f"this torch has no {options.attention} attention")
        flags.apply(task.mode, options.attention)
        self._pinned = options.attention if self._device == "cuda" else None
        torch.set_num_threads(options.threads)
        merged = {**loading.defaults(spec.function), **arguments}
        for name, value in task.arguments.items():
            merged[name] = tuple(value) if isinstance(merged.get(name), tuple) else value
        return Subject(spec.function, merged, options, task.mode, task.seed, task.data)

    def _exercise(self, subject: Subject) -> tuple[dict[str, torch.Tensor], str]:
        """Set up, call and time the step. Its tensors are freed on return."""
        reporter, device, timed = self._reporter, self._device, self._task.timed
        reporter.enter(Phase.SET_UP, device)
        make: Make = subject.make()
        make.notes = self.notes
        step = subject.set_up(make)
        timing.synchronize(device)

        host = timing.HostMemory()
        observed = kernels.Observed()
        try:
            with kernels.observe() as observed, contextlib.ExitStack() as after:
                # The first call is alone too: benchmark mode picks its kernels by timing them.
                reporter.enter(Phase.STEP, device, alone=timed)
                self._stage = Phase.STEP
                after.callback(reporter.enter, Phase.TRACE, host_turn(device), alone=timed)
                start = time.perf_counter()
                returned = step()
                timing.synchronize(device)
                first_s = time.perf_counter() - start
        finally:
            reporter.send(Kernels(tuple(observed.libraries(device)), tuple(observed.kernels)))
        reporter.enter(Phase.STEP, device, alone=timed)
        if subject.options.reference is None:
            self._checked = loading.asserts(step)
        outputs = snapshot(
            returned, may_be_empty=subject.options.reference is None and self._checked
        )
        del returned
        precision = subject.options.precision or observed.precision(device, outputs.values())
        reporter.send(FirstCall(first_s, precision))
        if device == "cuda" and not torch.cuda.max_memory_allocated():
            self._checked = False
            self.notes.append("nothing was put on the GPU; build inputs with make")
        if timed:
            reporter.enter(Phase.TIMING, device, alone=True)
            self._stage = Phase.TIMING
            reporter.send(timing.measure(step, device, first_s, host))
        return outputs, precision
