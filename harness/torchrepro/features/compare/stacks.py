"""Two stacks that run the same cells in turn, each into a run of its own."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.features.compare import racing
from torchrepro.model import text, versions
from torchrepro.model.advisories import weighing
from torchrepro.model.cells import cases, modes
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Run
from torchrepro.model.changes.paired_times import PairedTimes
from torchrepro.model.environments import name_of
from torchrepro.model.errors import UserError
from torchrepro.model.summaries import comparison
from torchrepro.model.summaries.comparison import RunComparison
from torchrepro.model.text import Progress
from torchrepro.services import advisory_files, catalog, locks, stack_names
from torchrepro.services.execution import pairs
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.services.execution.selection import Key, Selection, check_selector
from torchrepro.services.history import store
from torchrepro.services.history.attempts import Attempt
from torchrepro.services.stack_names import StackName
from torchrepro.shared.messages.outcomes import Outcome


@dataclass(frozen=True)
class CompareRequest:
    stacks: Sequence[StackName]
    """The old one, and then the new."""
    selection: Selection
    results: Path
    settings: Settings = field(default_factory=Settings)
    require_cuda: bool = False
    longest_s: float = racing.LONGEST_S


def compare_in_turn(request: CompareRequest, say: Progress) -> RunComparison:
    store.ensure_writable(request.results)
    locks.ensure_writable()
    with contextlib.ExitStack() as held:
        runners = [
            held.enter_context(_started(side, name, request, say))
            for side, name in zip(("old", "new"), request.stacks, strict=True)
        ]
        named = zip(map(str, request.stacks), (each.stack for each in runners), strict=True)
        warning = versions.order_warning(list(named))
        if warning:
            say(f"warning: {warning}")
        found = _run(request, runners, say)
    return dataclasses.replace(found, remarks=(*found.remarks, *filter(None, [warning])))


@contextlib.contextmanager
def _started(
    side: str, name: StackName, request: CompareRequest, say: Progress
) -> Iterator[Runner]:
    with contextlib.ExitStack() as held:
        try:
            interpreter = racing.with_short_spins(stack_names.interpreter(name, say))
            runner = held.enter_context(Runner(interpreter, request.settings))
            names, is_required = request.selection.mode_names, request.require_cuda
            runner.machine.check_gpu(modes.select(names), is_required, by_name=bool(names))
        except UserError as error:
            Attempt(request.results, name.environment, name.python).record_failure(str(error))
            raise type(error)(f"the {side} stack: {error}") from None
        say(f"{side}: {runner.stack.lines()[0]}")
        yield runner


class _Recording:
    """One stack's cells, and the run that they go into."""

    def __init__(self, runner: Runner, name: StackName, request: CompareRequest) -> None:
        self.runner = runner
        self.listed = request.selection.cells(runner)
        folders = {path.parent for path, _ in self.listed}
        everywhere = catalog.expectations_in(Path.cwd())
        self._known = {each: catalog.expectations_in(each) + everywhere for each in folders}
        self._name, self._request = name, request

    def begin(self) -> None:
        name, request = self._name, self._request
        environment = name.environment and name_of(name.environment)
        stack, settings = self.runner.stack, request.settings
        header = store.new_header(stack, environment=environment, seed=settings.seed)
        header = dataclasses.replace(header, timed=settings.timed)
        self.writer = store.RunWriter(request.results, header)
        Attempt(request.results, name.environment, name.python).forget_failure()

    def judge(self, key: Key) -> Cell | None:
        job = self.listed.get(key)
        if not isinstance(job, Job):
            return job
        return self.runner.run(job, dataclasses.replace(self.runner.settings, timed=False))

    def add(self, cell: Cell, path: Path) -> None:
        advisory = advisory_files.of_case(path, cell.id.function)
        self.writer.add(weighing.weigh(cell, self.runner.stack, advisory, self._known[path.parent]))

    def end(self) -> Run:
        self.writer.end()
        self.writer.rescue()
        return store.read_run(self.writer.path)


def _run(request: CompareRequest, runners: Sequence[Runner], say: Progress) -> RunComparison:
    for target in request.selection.targets:
        check_selector(target, *runners)
    both = [_Recording(*each, request) for each in zip(runners, request.stacks, strict=True)]
    keys = list(both[0].listed | both[1].listed)
    if not keys:
        raise UserError("no cell is selected; `torchrepro list` shows the cases")
    labels = cases.labels(list({(str(path), cell.case): None for path, cell in keys}))
    due = [key for key in keys if _can_race(_sides(both, key))]
    times: dict[CellId, PairedTimes | str] = {}
    for each in both:
        each.begin()
    try:
        for number, key in enumerate(keys, 1):
            path, cell_id = key[0], key[1]._replace(case=labels[str(key[0]), key[1].case])
            cells: Sequence[Cell | None] = [each.judge(key) for each in both]
            good = [c for c in cells if c and c.outcome in (Outcome.PASS, Outcome.SLOW)]
            if request.settings.timed and key in due and len(good) == 2:
                sides = _sides(both, key)
                cells, times[cell_id] = racing.race(sides, good, len(due), request.longest_s)
            for each, cell in zip(both, cells, strict=True):
                if cell:
                    each.add(dataclasses.replace(cell, case=cell_id.case), path)
            if any(cell and cell.outcome is not Outcome.SKIP for cell in cells):
                say(f"{number}/{len(keys)} {cell_id.label}: {_brief(cells, times.get(cell_id))}")
    except KeyboardInterrupt:
        say(f"the finished cells are in {both[0].writer.path} and {both[1].writer.path}")
        raise
    return comparison.compare(both[0].end(), both[1].end(), times, advisory_files.bundled())


def _sides(both: Sequence[_Recording], key: Key) -> list[pairs.Side]:
    jobs = ((each.runner, each.listed.get(key)) for each in both)
    return [pairs.Side(runner, job) for runner, job in jobs if isinstance(job, Job)]


def _can_race(sides: Sequence[pairs.Side]) -> bool:
    return len(sides) == 2 and not any(
        side.job.case.is_script or side.runner.machine.obstacle(side.job.variant, side.job.mode)
        for side in sides
    )


def _brief(cells: Sequence[Cell | None], times: PairedTimes | str | None) -> str:
    words = " -> ".join(cell.outcome.value if cell else "not run" for cell in cells)
    if not isinstance(times, PairedTimes):
        return words
    ratios = (f"{each.clock.words} {each.ratio:.2f}x" for each in times.readings)
    return ", ".join([words, *ratios, f"{text.counted(times.pairs, 'pair')} of processes"])
