"""Finding a run to continue, and writing on in its file."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Header, Run, by_id
from torchrepro.model.errors import UserError
from torchrepro.model.running import resuming
from torchrepro.services import files, locks
from torchrepro.services.hashing import digest
from torchrepro.services.history import store
from torchrepro.services.history.attempts import Attempt


def find(folder: Path, new: Header) -> Path | None:
    """The newest run that one with this header can continue."""
    found = {
        path: store.parse_time(header.started)
        for path in folder.glob("*.jsonl")
        if (header := store.read_header(path)) and resuming.continues(new, header)
    }
    return max(found, key=found.__getitem__, default=None)


@contextlib.contextmanager
def alone(attempt: Attempt) -> Iterator[None]:
    """Two commands that continued one run would each write over the other's cells."""
    path = locks.machine_folder() / f"resume-{digest(str(attempt.path.resolve()))}"
    if locks.is_held(path):
        raise UserError(f"{attempt.results}: another command is resuming this stack's run there")
    with locks.locked(path):
        yield


class ResumedWriter(store.RunWriter):
    """The file is a valid run at every moment, and holds each cell once."""

    def __init__(self, path: Path, run: Run) -> None:
        self.path = path
        self._written = path.stat().st_size
        self._pending = b""
        self._header = run.header
        self._cells = by_id(run.cells)
        self._is_ended = run.finished is not None
        # As it was found, the file may close with an `end` line or with half a line.
        self._can_append = False
        self._refusal: str | None = None

    def add(self, cell: Cell) -> None:
        before, self._cells[cell.id] = self._cells.get(cell.id), cell
        if before is None and self._can_append:
            super().add(cell)
        elif before != cell:
            self._rewrite()

    def keep_only(self, ids: Collection[CellId]) -> int:
        """Returns how many cells went."""
        gone = [each for each in self._cells if each not in ids]
        for each in gone:
            del self._cells[each]
        if gone:
            self._rewrite()
        return len(gone)

    def end(self) -> None:
        if self._is_ended:
            return
        if not self._can_append:
            self._rewrite()
        if self._can_append:
            super().end()

    def rescue(self) -> None:
        if self._refusal:
            self._save_elsewhere(self._refusal)
        super().rescue()

    def _rewrite(self) -> None:
        content = store.line_of(self._header) + b"".join(map(store.line_of, self._cells.values()))
        self._is_ended = False
        try:
            files.replace_text(self.path, content.decode())
            self._written, self._pending, self._can_append = len(content), b"", True
            self._refusal = None
        except OSError as error:  # The old file stays as it was, and the run waits in memory.
            self._written, self._pending, self._can_append = 0, content, False
            self._refusal = error.strerror
