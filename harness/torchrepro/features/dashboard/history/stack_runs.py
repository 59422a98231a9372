"""A row of the dashboard as one run, so that `compare` can be asked what the site was asked."""

from pathlib import Path

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history import histories, states
from torchrepro.model.cells.records import Run, by_id
from torchrepro.model.errors import UserError
from torchrepro.services.history import archive, store


def find(name: str, results: Path) -> Run | None:
    """By the stack's name, or by the name of its page."""
    if not results.is_dir():
        return None
    rows = histories.by_stack(archive.read([results]))
    found = [stack for stack in rows if name in (stack.name, names.slug(*stack))]
    if not found:
        return None
    if len(found) > 1:
        choices = "".join(f"\n  {names.slug(*each)}  {each.hardware}" for each in found)
        raise UserError(f"{name} ran on several kinds of hardware; name one of these:{choices}")
    return as_run(rows[found[0]])


def as_run(history: histories.StackHistory) -> Run:
    """Each cell has its newest result on the stack's present versions."""
    newest = {cell: each.at for cell, each in states.cell_statuses(history).items()}
    last = len(history.runs) - 1
    runs = {
        at: archive.as_published(store.read_run(history.runs[at].path))
        for at in {last, *newest.values()}
        if at is not None
    }
    cells = [
        cell
        for at, run in runs.items()
        for cell in by_id(run.cells).values()
        if newest.get(cell.id) == at
    ]
    return Run(runs[last].header, tuple(cells), runs[last].finished)
