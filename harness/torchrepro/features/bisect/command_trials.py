"""Running a user's command on the versions of a ladder.

One run gives a cell for the command as a whole and one for each of its pytest tests. So a test that
always fails hides no other, and one that is skipped is not taken for a pass.
"""

import dataclasses
import linecache
import os
from collections.abc import Iterable, Sequence

from torchrepro.features.bisect import results
from torchrepro.features.bisect.results import WHOLE_COMMAND, VersionResult
from torchrepro.features.bisect.trials import BisectRequest, Trials
from torchrepro.model.cells import records, signatures
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.modes import TORCH_DEFAULTS
from torchrepro.model.cells.records import Cell
from torchrepro.model.environments import Environment
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.programs import command_results
from torchrepro.model.programs.commands import Command
from torchrepro.model.text import Progress
from torchrepro.services import environments, imported_files
from torchrepro.services.execution import machine
from torchrepro.services.execution.pairs import Pair
from torchrepro.services.execution.runner import Runner
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import command_runs
from torchrepro.services.programs.workspaces import Workspace
from torchrepro.shared.messages.endings import Ended
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Timing
from torchrepro.shared.messages.stacks import Stack

_FLIP_ORDER = ("break", "change", "fix")
_MOST_TESTS = 5


class CommandTrials(Trials):
    forks = False

    def __init__(self, request: BisectRequest, command: Command, say: Progress) -> None:
        super().__init__(request, _fingerprint(command), say)
        self._command = command
        self._workspace = Workspace.of(command, is_copied=request.copies_folder)
        # What gave no answer is tried again: the missing package may be there now.
        self.saved.seen = {key: run for key, run in self.saved.seen.items() if run.cell}
        self._interpreters: dict[Environment, Interpreter] = {}
        self._cudnn_files: dict[Environment, Sequence[str]] = {}
        self._changed: list[str] = []
        self._redact = machine.redactor()

    def close(self) -> None:
        """No process outlives its try."""

    def candidates(self) -> tuple[list[CellId], str | None]:
        """The tests that differ between the ends, breaks first; or else the command as a whole."""
        seen = self._survey()
        on_gpu = any(each.stack and each.stack.gpu for each in seen)
        mode = TORCH_DEFAULTS["cuda" if on_gpu else "cpu"].name
        by_test = [{cell.variant: cell for cell in each.cells[1:]} for each in seen]
        failed = {test: None for run in by_test for test, c in run.items() if c.outcome.failed}
        kinds, open_tests = {}, []
        for test in failed:
            ran = [run[test] for run in by_test if test in run and run[test].outcome.ran]
            if kind := next(filter(None, map(results.flip_between, ran, ran[1:])), None):
                kinds[test] = kind
            elif len(ran) < len(seen):
                open_tests.append(test)  # An end gave no answer, but a version inside may.
        self._changed = sorted(kinds, key=lambda test: _FLIP_ORDER.index(kinds[test]))
        tests = [] if self._request.slower else [*self._changed, *open_tests][:_MOST_TESTS]
        return [CellId(self._command.name, each, mode) for each in tests or [WHOLE_COMMAND]], None

    def also_changed(self, cell_id: CellId) -> list[str]:
        return [test for test in self._changed if test != cell_id.variant]

    def see(
        self,
        rung: Environment,
        cell_id: CellId,
        tries: int = 1,
        *,
        fresh: bool = False,
        again: bool = False,
    ) -> VersionResult:
        """Tries end with the first failure, which outweighs any number of passes."""
        seen = VersionResult(rung.name)
        for run in [] if again else self._runs(rung):
            seen = seen.joined(_narrowed(run, cell_id))
        while len(seen.cells) < tries and not (
            seen.failure or seen.problem or self._enough(seen.cells)
        ):
            seen = seen.joined(_narrowed(self._new_run(rung), cell_id))
        return seen

    def cudnn_files(self, rung: Environment) -> Sequence[str]:
        return self._cudnn_files.get(rung, ())

    def _time_pair(
        self, rungs: Sequence[Environment], cell_id: CellId, rounds: int, *, fresh: bool
    ) -> Pair:
        runs = (self.see(rung, cell_id, again=True) for rung in rungs)
        cells = (
            run.cell or Cell(*cell_id, Outcome.INCONCLUSIVE, message=run.problem) for run in runs
        )
        return Pair(tuple(cells), is_interleaved=True)

    def _survey(self) -> list[VersionResult]:
        """The runs of the oldest and the newest version that answer, or for a scan of all."""
        rungs = self._request.rungs
        ends = [self._all_runs(rungs[-1]), self._all_runs(rungs[0])]
        reasons = {signatures.of_message(_whole(each).describe()) for each in ends}
        needs_builds = all(rung.torch or rung.pinned for rung in rungs) and len(rungs) > 2
        if needs_builds and not self._request.scan and len(reasons) == 1 and not ends[0].cell:
            raise self._nothing_runs("neither end", ends[0], " --scan tries those between.")
        newest = self._first_answer(rungs[::-1])
        if newest is None:
            raise self._nothing_runs("no version", ends[0])
        chosen = rungs if self._request.scan else (self._first_answer(rungs) or newest, newest)
        return [run for run in map(self._all_runs, chosen) if run.cell]

    def _first_answer(self, rungs: Iterable[Environment]) -> Environment | None:
        return next((rung for rung in rungs if self._all_runs(rung).cell), None)

    def _all_runs(self, rung: Environment) -> VersionResult:
        """The version's tries as one, in which each test has its worst result."""
        runs = self._runs(rung) or [self._new_run(rung)]
        while len(runs) < (self._request.repeat or 1) and runs[-1].cell:
            runs.append(self._new_run(rung))
        cells = records.by_id(cell for run in runs for cell in run.cells)
        return dataclasses.replace(runs[0], cells=tuple(cells.values()))

    def _nothing_runs(self, which: str, newest: VersionResult, advice: str = "") -> UserError:
        self.saved.discard()
        cell = next(iter(newest.cells), None)
        why = (cell.message if cell else newest.problem) or ""
        where = f"\nat {cell.location}" if cell and cell.location else ""
        if why.startswith("ModuleNotFoundError"):
            advice = f" Name the packages that it needs by --with.{advice}"
        return StackError(f"{which} gave an answer.{advice} On {newest.name}:{where}\n{why}")

    def _runs(self, rung: Environment) -> list[VersionResult]:
        runs: list[VersionResult] = []
        while run := self.saved.seen.get(f"{rung.name} run {len(runs)}"):
            runs.append(run)
        return runs

    def _new_run(self, rung: Environment) -> VersionResult:
        try:
            result = self._run(rung)
        except UserError as error:
            result = VersionResult(rung.name, problem=self._redact.text(str(error)))
        self.saved.add(f"{rung.name} run {len(self._runs(rung))}", result)
        return result

    def _run(self, rung: Environment) -> VersionResult:
        if rung not in self._interpreters:
            packages = [*self._request.packages, *(["pytest"] if self._command.is_pytest else [])]
            base = environments.prepare(rung, self._say)
            self._interpreters[rung] = environments.with_packages(base, rung, packages, self._say)
        interpreter = self._interpreters[rung]
        self._say(f"  running on {rung.name}")
        timeout = self._request.settings.timeout
        ran = command_runs.run(interpreter, self._command, self._workspace, timeout, self._say)
        whole = command_results.whole(ran.run)
        stack, torch_folder = None, None
        if ran.probed:
            stack, torch_folder = ran.probed.stack, os.path.dirname(ran.probed.torch_file)
            interpreter.verify(stack, ran.probed.cudnn_files)
            self._cudnn_files[rung] = ran.probed.cudnn_files
        endings = {WHOLE_COMMAND: whole, **command_results.tests(ran.run)}
        cells = [self._cell(variant, each, torch_folder) for variant, each in endings.items()]
        cells = [dataclasses.replace(each, duration_s=ran.seconds) for each in cells]
        timing = Timing(ran.seconds, ran.seconds, samples_s=(ran.seconds,))
        imports_hash = imported_files.remember(ran.imported)
        cells[0] = dataclasses.replace(cells[0], timing=timing, imports_hash=imports_hash)
        if stack is None and any(each.outcome.ran for each in cells):
            stack = self._stack(rung)
        return VersionResult(rung.name, stack, tuple(cells))

    def _stack(self, rung: Environment) -> Stack:
        """For a run in which torch never loaded. It raises if that is because it cannot."""
        if known := next((run.stack for run in self._runs(rung) if run.stack), None):
            return known
        with Runner(self._interpreters[rung]) as runner:
            return runner.stack

    def _cell(self, variant: str, ended: Ended, torch_folder: str | None) -> Cell:
        outcome = ended.outcome or Outcome.INCONCLUSIVE
        cell = Cell(self._command.name, variant, "", outcome, message=ended.message)
        if outcome is Outcome.PASS:
            return cell
        code = ""
        if frame := command_results.users_frame(ended.frames, torch_folder):
            code = linecache.getline(frame.file, frame.line).strip()[:200]
            location = f"{frame.file}:{frame.line}   {code}".rstrip()
            cell = dataclasses.replace(cell, location=location)
        cell = self._redact.cell(cell)
        if not outcome.failed:
            return cell
        phrase = command_results.key_phrase(outcome, cell.message or "", self._redact.text(code))
        return dataclasses.replace(cell, signature=signatures.of_message(phrase))


def _whole(run: VersionResult) -> VersionResult:
    return dataclasses.replace(run, cells=run.cells[:1])


def _narrowed(run: VersionResult, cell_id: CellId) -> VersionResult:
    """A run's one cell. A test that the run did not reach gives no answer."""
    if cell := next((each for each in run.cells if each.variant == cell_id.variant), None):
        return dataclasses.replace(run, cells=(cell,))
    why = _whole(run).describe().removeprefix("unknown: ")
    return VersionResult(run.name, run.stack, problem=run.problem or f"it did not run ({why})")


def _fingerprint(command: Command) -> str:
    """What is saved holds only for this folder, and until a file that the command names changes."""
    paths = [word.partition("::")[0].rpartition("=")[2] for word in command.program_words]
    changed = [os.stat(each).st_mtime_ns for each in paths if os.path.isfile(each)]
    return f"{os.getcwd()} {changed}"
