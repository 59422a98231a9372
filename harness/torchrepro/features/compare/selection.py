"""The cells that a comparison runs, as one stack lists them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model.cells import cases, modes
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.services.catalog import Target
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import CaseFileError, Job, Runner
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome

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
                    listed = runner.cases(path)
                except CaseFileError as error:
                    name, mode = path.stem.removeprefix("case_"), modes.select(self.mode_names)[0]
                    message = machine.redactor([path.parent]).text(str(error))
                    cell = Cell(name, "load", mode.name, Outcome.INCONCLUSIVE, message=message)
                    found[path, cell.id] = cell
                    continue
                jobs = (job for case in listed for job in self._jobs(target, case))
                found |= {(path, job.id): job for job in jobs}
        return found

    def _jobs(self, target: Target, case: CaseInfo) -> Iterator[Job]:
        path, matches = Path(case.path), _matcher(self.keywords)
        is_requested = self.everything or target.path == path
        for variant in case.variants:
            chosen = modes.select(self.mode_names, compiled=variant.compiled)
            for mode in modes.MODES.values():
                job = Job(case, variant, mode)
                words = [path.parent.name, path.name, job.id.test_name, case.family or ""]
                is_due = is_requested or not cases.on_request(variant, mode.device)
                if is_due and target.selects(job.id, chosen) and matches(words):
                    yield job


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
