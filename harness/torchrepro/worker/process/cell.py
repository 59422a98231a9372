"""Running one cell: load, set up, a first call, timings, then the verdict."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import re
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Outcome, Result
from torchrepro.shared.messages.progress import FirstCall, Kernels, Phase, Remarks, Reporter, Room
from torchrepro.shared.messages.tasks import CellTask
from torchrepro.worker.backend import card, flags, kernels, timing
from torchrepro.worker.cases import exceptions, loading, outputs
from torchrepro.worker.cases.compiling import Compilation
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.loaded_case import LoadedCase, host_turn
from torchrepro.worker.cases.make import Make, Skipped
from torchrepro.worker.cases.spec import Step
from torchrepro.worker.judge import side_effects
from torchrepro.worker.judge.compare import mismatch_report, precision
from torchrepro.worker.judge.later_calls import MOST_CALLS, LaterCalls
from torchrepro.worker.judge.subjects.step import StepSubject
from torchrepro.worker.process import kept_verdicts, ranks, rehearsal
from torchrepro.worker.process.kept_verdicts import CellVerdict

# A step whose first call takes longer is called again only to be timed. A GPU's first call also
# loads libraries and autotunes.
_LONGEST_REPEATED_S = {"cpu": 1.0, "cuda": 5.0}
_MOST_NEW_CALLS = 6
_NO_KERNEL = re.compile(r"No available kernel|No viable backend")


def run(reporter: Reporter, task: CellTask) -> None:
    cell = _Cell(reporter, task)
    with warnings.catch_warnings(record=True) as caught:
        try:
            cell.run(caught)
        except BaseException as error:
            cell.fail(error)
    said = exceptions.describe_warnings(caught) if cell.warnings is None else cell.warnings
    reporter.send(Remarks(tuple(cell.notes), said))


def _is_left_to_ties(found: list[mismatch_report.OutputVerdict]) -> bool:
    reasons = {each.unchecked.reason for each in found if each.unchecked}
    return Reason.NEAR_TIES in reasons and not any(each.verdict.fault for each in found)


class _Cell:
    def __init__(self, reporter: Reporter, task: CellTask) -> None:
        self.notes: list[str] = []
        self.warnings: tuple[str, ...] | None = None
        """Those of the case's own run, once it is over. The judge's are not the stack's."""
        self._reporter = reporter
        self._task = task
        self._device: str = task.mode.device
        self._stage = Phase.SET_UP
        self._checked = True
        self._held: dict[int, bool] | None = {} if task.counts_assertions else None
        self._pinned: str | None = None
        self._compilation: Compilation | None = None
        self._observed = kernels.Observed()
        self._padding = timing.shift_the_heap() if task.rounds else None

    def run(self, caught: list[warnings.WarningMessage]) -> None:
        self._reporter.enter(Phase.LOAD, host_turn(self._device))
        subject = self._load()
        with contextlib.ExitStack() as group:
            if subject.options.ranks > 1:
                where = (self._task.path, self._task.reference_path)
                subject = group.enter_context(ranks.running(subject, *where))
            if self._device == "cuda":
                self._reporter.enter(Phase.CONTEXT)
                torch.cuda.synchronize()
            exercise = self._exercise_compiled if subject.mode.compiled else self._exercise
            calls, check = exercise(subject)
        self.warnings = exceptions.describe_warnings(caught)
        if self._device == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
            gc.collect()
            torch.cuda.empty_cache()
        if subject.options.reference is None or not self._task.check:
            self._conclude(Result(Outcome.PASS, checked=self._checked and self._task.check))
            return
        self._stage = Phase.REFERENCE
        path = self._task.verdict_path if self._checked and not calls.error else None
        judge = functools.partial(self._judge, subject, calls, check)
        judged = kept_verdicts.kept_or(judge, path, calls, self._observed)
        self.notes += judged.notes
        result, error = judged.result, calls.error
        if error and result.outcome is Outcome.PASS and check.can_repeat(calls.count):
            self._stage = Phase.TIMING
            raise error
        if result.outcome is Outcome.PASS:
            result = self._with_side_effects(subject, result)
        self._conclude(result)

    def _judge(self, subject: LoadedCase, calls: LaterCalls, check: StepSubject) -> CellVerdict:
        """Where a step's calls differ, its near ties can fall otherwise in the one that records
        them. Such a call proves nothing, so the step is set up and judged anew."""
        found, notes = check.run(calls, self._task.reference_path), check.notes
        for _ in range(_MOST_NEW_CALLS if calls.furthest and not self._compilation else 0):
            if not _is_left_to_ties(found):
                break
            self._reporter.enter(Phase.VERDICT, self._device)
            torch.set_num_threads(subject.options.threads)
            make = subject.make()
            first = outputs.snapshot(subject.set_up(make)())
            check = StepSubject(self._reporter, subject, make, self._observed)
            found = check.run(LaterCalls(first), self._task.reference_path)
            notes = ["its calls differ at near ties, so another was judged too", *check.notes]
        result = mismatch_report.result(found, check.precision, checked=self._checked)
        return CellVerdict(result, tuple(notes))

    def _with_side_effects(self, subject: LoadedCase, passed: Result) -> Result:
        if not self._compilation or not (calls := self._compilation.effects.calls):
            return passed
        stem = self._task.reference_path
        try:
            found = side_effects.fault(self._reporter, subject, calls, self._observed, stem)
        except Exception as error:
            why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            self.notes.append(f"changed inputs and aliasing could not be checked ({why})")
            return replace(passed, checked=False)
        self.notes += ["the step's outputs were right; a side effect was not"] if found else []
        return found or passed

    def _conclude(self, result: Result) -> None:
        self._reporter.send(self._compilation.settle(result) if self._compilation else result)

    def _exercise_compiled(self, subject: LoadedCase) -> tuple[LaterCalls, StepSubject]:
        self._compilation = compilation = Compilation(self._reporter, self._task.change)
        try:
            with compilation.generated.watching():
                try:
                    return self._exercise(subject)
                except RuntimeError as error:
                    if not compilation.gives_up_donating(error):
                        raise
                self.notes.append("buffers were not donated, since make.grads keeps its graph")
                self._stage = Phase.SET_UP
                return self._exercise(subject)
        finally:
            self.notes += compilation.notes(self._device)
            self._send_kernels()  # Later calls may have compiled more.

    def _send_kernels(self) -> None:
        backend, names = self._observed.libraries(self._device), self._observed.kernels
        said = Kernels(tuple(backend), tuple(names))
        self._reporter.send(
            self._compilation.generated.added_to(said) if self._compilation else said
        )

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
        self._conclude(Result(outcome, message=message, location=raised.location))

    def _load(self) -> LoadedCase:
        task = self._task
        flags.apply(task.mode)
        spec = loading.load(task.path, self._held).get(task.case)
        if spec is None or task.variant not in spec.variants:
            raise CaseError("the file has changed since it was listed")
        arguments, options = spec.variants[task.variant]
        for name in options.needs:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if not f"{name}.".startswith(f"{error.name}."):
                    raise
                raise Skipped(f"needs {error.name}, which is not installed") from None
        if options.attention and self._device == "cuda" and not flags.can_pin(options.attention):
            raise Skipped(f"this torch has no {options.attention} attention")
        flags.apply(task.mode, options.attention)
        self._pinned = options.attention if self._device == "cuda" else None
        torch.set_num_threads(options.threads)
        merged = {**loading.defaults(spec.function), **arguments}
        for name, value in task.arguments.items():
            merged[name] = tuple(value) if isinstance(merged.get(name), tuple) else value
        return LoadedCase(spec.function, merged, options, task.mode, task.seed, task.data)

    def _room_for_first_call(self, subject: LoadedCase) -> Room:
        """Loading and compiling need none. Benchmark mode picks kernels by timing them."""
        task = self._task
        if task.control == "first":
            return Room.ALONE
        autotunes = task.timed and task.mode.benchmark
        if autotunes and task.shares:
            self._reporter.enter(Phase.REHEARSAL, self._device)
            autotunes = rehearsal.autotunes(subject)
            torch.cuda.reset_peak_memory_stats()
        return Room.TUNING if autotunes else Room.BESIDE

    def _autotuning_in_turn(self, room: Room) -> card.Autotuning:
        is_due = self._task.timed and self._device == "cuda" and room is Room.BESIDE
        return card.Autotuning(self._reporter if is_due and self._compilation else None)

    def _exercise(self, subject: LoadedCase) -> tuple[LaterCalls, StepSubject]:
        """Set up, call and time the step. Its tensors are freed on return."""
        reporter, device, room = self._reporter, self._device, self._room_for_first_call(subject)
        reporter.enter(Phase.SET_UP, device)
        on_gpu_before = torch.cuda.memory_allocated() if device == "cuda" else 0
        make: Make = subject.make()
        make.notes = self.notes
        if self._compilation:
            self._compilation.attach(make)
        step = subject.set_up(make)
        if self._compilation and not subject.options.compiled:
            step = self._compilation.whole(step)
        timing.synchronize(device)

        if self._held:
            self._held.clear()  # Only the step's own assertions say anything of its values.
        host = timing.HostMemory()
        observed = kernels.Observed()
        try:
            with kernels.observe() as observed, contextlib.ExitStack() as after:
                reporter.enter(Phase.STEP, device, room)
                self._stage = Phase.STEP
                after.callback(reporter.enter, Phase.TRACE, host_turn(device))
                tuning = after.enter_context(self._autotuning_in_turn(room))
                start = time.perf_counter()
                returned = step()
                timing.synchronize(device)
                first_s = time.perf_counter() - start - tuning.waited_s
        finally:
            self._observed = observed
            self._send_kernels()
        reporter.enter(Phase.STEP, device)
        if self._compilation:
            self._compilation.effects.is_on = False
        if subject.options.reference is None:
            self._checked = bool(self._held) and all((self._held or {}).values())
            self.notes += [] if self._checked else ["it has no reference, and no assertion ran"]
        is_empty = returned is None or (isinstance(returned, Mapping) and not returned)
        only_asserts = subject.options.reference is None and self._checked and is_empty
        calls = LaterCalls({} if only_asserts else outputs.snapshot(returned))
        del returned
        used = subject.options.precision or precision.coarsest(observed.formats(device))
        reporter.send(FirstCall(first_s, used))
        if device == "cuda" and torch.cuda.max_memory_allocated() <= on_gpu_before:
            self._checked = False
            self.notes.append("nothing was put on the GPU; build inputs with make")
        check = StepSubject(reporter, subject, make, observed)
        self._repeat(subject, step, calls, first_s, host)
        return calls, check

    def _repeat(
        self,
        subject: LoadedCase,
        step: Step,
        calls: LaterCalls,
        first_s: float,
        host: timing.HostMemory,
    ) -> None:
        """Call the step again: a few times to check it, and then to time it."""
        device, timed = self._device, self._task.timed
        is_judged = subject.options.reference is not None and self._task.check
        self._stage = Phase.TIMING
        is_compiled = subject.mode.compiled or self._observed.has_compiled
        is_short = first_s <= _LONGEST_REPEATED_S[device]
        if is_judged and (is_short or is_compiled or subject.mode.benchmark):
            with host.leaving_out():
                calls.make(step, device, is_compiled=is_compiled)
        if not timed:
            return
        if calls.error:
            raise calls.error
        last: list[object] = []

        def keeping_the_last() -> None:
            last.clear()
            last.append(step())

        measured = timing.measure(
            self._reporter,
            keeping_the_last,
            self._task,
            host,
            timing.EarlierCalls(first_s, min(first_s, calls.quickest_s), self._observed.calls),
        )
        self._reporter.send(measured)
        if is_judged:
            calls.see(last[0], MOST_CALLS + 1)
