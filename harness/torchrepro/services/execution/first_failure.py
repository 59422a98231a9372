"""Finding the first cell of a CASE that fails, for the commands that start from a failure."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchrepro.model import text
from torchrepro.model.cells.cases import on_request
from torchrepro.model.cells.cell_ids import CellId, Selector
from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.services import catalog
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.suggestions import unknown


def jobs(
    runner: Runner,
    word: str,
    modes: Sequence[Mode],
    arguments: Mapping[str, Any] | None = None,
    compiled_modes: Sequence[Mode] = (),
) -> list[Job]:
    """The first case's cells, then the others' mode by mode: a capture puts its failure first.

    A compiled case that is named has `compiled_modes` too, and its compile cells come first.
    """
    (target,) = catalog.resolve([word])
    cases = [case for path in target.files() for case in runner.cases(path)]
    if not cases:
        raise UserError(f"{word}: holds no function decorated with @case()")
    usual = sorted(modes, key=lambda m: (m.device != "cuda", not m.cudnn, not m.onednn))
    more = [] if target.path.is_dir() else [each for each in compiled_modes if each.compiled]
    first = {False: usual, True: [*reversed(more), *usual]}
    found = [
        Job(case, variant, mode, arguments or {})
        for case in cases
        for variant in case.variants
        for mode in dict.fromkeys([*first[variant.compiled], *MODES.values()])
        if target.selects(CellId(case.name, variant.name, mode.name), first[variant.compiled])
        if not (target.path.is_dir() and on_request(variant, mode.device))
    ]
    if not found:
        names = [case.name for case in cases]
        names += [str(Selector(c.name, each.name)) for c in cases for each in c.variants]
        raise UserError(f"{target.path.name}: {unknown('case', str(target.selector), names)}")
    for name in arguments or {}:
        known = [each for job in found for each in job.variant.arguments]
        found = [job for job in found if name in job.variant.arguments]
        if not found:
            raise UserError(f"{word}: {unknown('argument', name, known)}")
    order = [*first[True], *MODES.values()]
    lead = found[0].case
    return sorted(found, key=lambda job: -1 if job.case is lead else order.index(job.mode))


def first(runner: Runner, candidates: Sequence[Job], say: Progress) -> tuple[Job, Cell]:
    """The first that fails, or else the first that passes, or else one that says why none ran."""
    seen = []
    for job in candidates:
        cell = runner.run(job)
        if cell.outcome.failed:
            return job, cell
        seen.append((job, cell))
        if cell.outcome is Outcome.INCONCLUSIVE:
            say(f"{cell.label} is inconclusive: {cell.message}")
        elif cell.outcome.ran and sum(each.outcome.ran for _, each in seen) % 20 == 0:
            say(f"no failure yet in {text.counted(sum(c.outcome.ran for _, c in seen), 'cell')}")
    return min(seen, key=lambda each: (not each[1].outcome.ran, each[1].outcome is Outcome.SKIP))
