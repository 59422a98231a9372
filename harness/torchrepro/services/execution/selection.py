"""The cells that a user's words choose, as a stack lists them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model.cells import cases, modes
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.services import case_files
from torchrepro.services.catalog import Target
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import CaseFileError, Job, Runner
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.suggestions import unknown

Key = tuple[Path, CellId]


@dataclass(frozen=True)
class Selection:
    targets: Sequence[Target]
    mode_names: Sequence[str] = ()
    keywords: str | None = None
    """An expression, as for pytest's `-k`."""
    everything: bool = False
    """Also the cells that run only on request."""

    def __post_init__(self) -> None:
        """A slip is refused before any stack is built."""
        modes.select(self.mode_names)
        _matcher(self.keywords)

    def cells(self, runner: Runner) -> dict[Key, Job | Cell]:
        """A file that does not load gives an inconclusive cell, and the others still run."""
        found: dict[Key, Job | Cell] = {}
        for target in self.targets:
            for path in target.files():
                try:
                    chosen = jobs(target, cases_in(runner, path), self.mode_names)
                    found |= {(path, job.id): job for job in chosen if self._is_due(target, job)}
                except CaseFileError as error:
                    cell = not_loaded(path, modes.select(self.mode_names)[0], str(error))
                    found[path, cell.id] = cell
        return found

    def _is_due(self, target: Target, job: Job) -> bool:
        path = Path(job.case.path)
        is_requested = self.everything or target.path == path
        if cases.on_request(job.variant, job.mode.device) and not is_requested:
            return False
        words = [path.parent.name, path.name, job.id.test_name, job.case.family or ""]
        return _matcher(self.keywords)(words)


def cases_in(runner: Runner, path: Path) -> tuple[CaseInfo, ...]:
    """A file whose decorator was forgotten must not pass for one with no failure."""
    found = runner.cases(path)
    if not found and not case_files.is_helper(path):
        raise CaseFileError(f"{path.name} holds no function decorated with @case()")
    return found


def not_loaded(path: Path, mode: Mode, why: str) -> Cell:
    """The cell that stands for a file whose cases cannot be listed."""
    name, message = path.stem.removeprefix("case_"), machine.redactor([path.parent]).text(why)
    return Cell(name, "load", mode.name, Outcome.INCONCLUSIVE, message=message)


def every_job(listed: Iterable[CaseInfo]) -> list[Job]:
    return [Job(c, v, mode) for c in listed for v in c.variants for mode in modes.MODES.values()]


def jobs(target: Target, listed: Iterable[CaseInfo], mode_names: Sequence[str]) -> list[Job]:
    return [
        job
        for job in every_job(listed)
        if target.selects(job.id, modes.select(mode_names, compiled=job.variant.compiled))
    ]


def check_selector(target: Target, *runners: Runner) -> None:
    """Refuse one that names no cell on any of these stacks, or it would pass unnoticed."""
    if target.selector is None:
        return
    try:
        listed = [case for each in runners for case in each.cases(target.path)]
    except CaseFileError:
        return  # The run reports it, beside the other cases.
    ids = [job.id for job in every_job(listed)]
    if not any(map(target.selector.matches, ids)):
        names = [*(case.name for case in listed), *(each.test_name for each in ids)]
        raise UserError(f"{target.path.name}: {unknown('cell', str(target.selector), names)}")


def _matcher(keywords: str | None) -> Callable[[Sequence[str]], bool]:
    if not keywords:
        return lambda words: True
    # pytest has no public parser, and one of our own would not mean what `run -k` means.
    from _pytest.mark.expression import Expression

    try:
        expression = Expression.compile(keywords)
    except Exception as error:  # Its class differs between versions of pytest.
        raise UserError(f"-k {keywords!r}: {error}") from None
    return lambda words: expression.evaluate(
        lambda name, /, **_: any(name.lower() in each.lower() for each in words)
    )
