"""What a bisect is asked, and what it needs of the thing that it tries on each version."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.bisect import results
from torchrepro.features.bisect.results import VersionResult
from torchrepro.features.bisect.saved_progress import SavedProgress
from torchrepro.model import versions
from torchrepro.model.cells.cell_ids import CellId, Selector
from torchrepro.model.cells.modes import select
from torchrepro.model.cells.records import Cell
from torchrepro.model.changes import transitions
from torchrepro.model.environments import Environment
from torchrepro.model.programs.commands import Command
from torchrepro.services import environments
from torchrepro.services.environments import Progress
from torchrepro.shared.codec import encode
from torchrepro.shared.protocol import JUDGE_VERSION, Mode

_LONG_CELL_S = 20
_ROUNDS = 3
_DEFAULT_MODES = select()


@dataclass(frozen=True)
class Request:
    subject: Path | Command
    """A case's file, or a user's command."""
    rungs: tuple[Environment, ...]
    """Oldest first."""
    selector: Selector | None = None
    modes: tuple[Mode, ...] = _DEFAULT_MODES
    slower: float | None = None
    repeat: int | None = None
    """Tries on each version. By default it is decided by whether the ends are flaky."""
    scan: bool = False
    restart: bool = False
    timeout: float | None = None
    seed: int = 0
    compiled_modes: tuple[Mode, ...] = ()
    """More modes, for a compiled case."""
    packages: tuple[str, ...] = ()
    """Requirements to lay beside each version."""


def versions_between(
    base: Environment, part: str, span: str, say: Progress
) -> tuple[Environment, ...]:
    """`base` with each release of torch or cuDNN in the range `A..B`, oldest first."""
    versions.parse_range(span)  # A bad range is refused before any look-up.
    found = versions.between(part, span, environments.available(base, part, say))
    return tuple(map(base.with_torch if part == "torch" else base.with_cudnn, found))


class Trials(ABC):
    forks: bool
    """Whether a try is a fork. Forks are cheap enough to repeat, but can hide a heap's fault."""

    def __init__(self, request: Request, source_hash: str, say: Progress) -> None:
        self._request = request
        self._say = say
        question = {**encode(request), "restart": None, "scan": None}
        question["subject"] = str(request.subject)
        question["selector"] = request.selector and str(request.selector)
        self.saved = SavedProgress([question, source_hash])
        if other := self.saved.other_judge:
            say(f"starting again: {transitions.judges_remark(other, JUDGE_VERSION)}")
        if request.restart or other:
            self.saved.discard()
        if self.saved.seen:
            say("resuming an unfinished bisect; --restart forgets it")

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def candidates(self) -> tuple[list[CellId], str | None]:
        """The cells to follow, the likeliest first, and the report that they come from."""

    @abstractmethod
    def see(
        self,
        rung: Environment,
        cell_id: CellId,
        tries: int = 1,
        *,
        fresh: bool = False,
        again: bool = False,
    ) -> VersionResult:
        """`again` ignores the tries that were made before."""

    @abstractmethod
    def problem(self, rung: Environment, cell_id: CellId) -> str | None:
        """Why the cell cannot be tried on this version at all."""

    @abstractmethod
    def cudnn_files(self, rung: Environment) -> Sequence[str]: ...

    @abstractmethod
    def _timed(self, rung: Environment, cell_id: CellId, *, fresh: bool) -> VersionResult:
        """One new try, with its timing."""

    def also_changed(self, cell_id: CellId) -> list[str]:
        """What else was seen to differ between the ends, at no further cost."""
        return []

    def race(
        self, base: Environment, rung: Environment, cell_id: CellId, *, fresh: bool = False
    ) -> tuple[VersionResult, VersionResult]:
        """Both sides timed in turn, so that a busy spell of the machine falls on both."""
        entries = [
            f"{base.name} against {rung.name} {tuple(cell_id)} {side}" for side in ("base", "other")
        ]
        if not fresh and all(entry in self.saved.seen for entry in entries):
            return self.saved.seen[entries[0]], self.saved.seen[entries[1]]
        problems = [self.problem(each, cell_id) for each in (base, rung)]
        if any(problems):
            return (
                VersionResult(base.name, problem=problems[0] or "not run"),
                VersionResult(rung.name, problem=problems[1] or "not run"),
            )
        ours, theirs = VersionResult(base.name), VersionResult(rung.name)
        for _ in range(self._request.repeat or _ROUNDS):
            ours = ours.joined(self._timed(base, cell_id, fresh=fresh))
            theirs = theirs.joined(self._timed(rung, cell_id, fresh=fresh))
            if self._beyond_doubt(ours.cells, theirs.cells):
                break
        for entry, result in zip(entries, (ours, theirs), strict=True):
            self.saved.add(entry, result)
        return ours, theirs

    def _beyond_doubt(self, ours: Sequence[Cell], theirs: Sequence[Cell]) -> bool:
        ratios = [results.slowdown(ours, theirs), results.slowdown(theirs, ours)]
        wide = 10 * (self._request.slower or 1)
        return not any(ratios) or any(each and each[0] > wide for each in ratios)

    def _enough(self, cells: Sequence[Cell]) -> bool:
        """A long cell, or one that cannot run, is not repeated unless the user says how often."""
        long = not self._request.repeat and any((c.duration_s or 0) > _LONG_CELL_S for c in cells)
        return long or any(not cell.outcome.ran for cell in cells)
