"""What a bisect is asked, and what it needs of the thing that it tries on each version."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.features.bisect import results
from torchrepro.features.bisect.results import VersionResult
from torchrepro.features.bisect.saved_progress import SavedProgress
from torchrepro.features.compare import racing
from torchrepro.model import versions
from torchrepro.model.cells.cell_ids import CellId, Selector
from torchrepro.model.cells.records import Cell
from torchrepro.model.changes.paired_times import LOOKS, TimedPair, calm
from torchrepro.model.environments import Environment
from torchrepro.model.programs.commands import Command
from torchrepro.model.text import Progress
from torchrepro.services import environments, imported_files
from torchrepro.services.execution.pairs import Pair
from torchrepro.services.execution.runner import Settings
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.outcomes import JUDGE_VERSION, Outcome

_LONG_CELL_S = 20
_TIMEABLE = (Outcome.PASS, Outcome.TIMEOUT)


@dataclass(frozen=True)
class BisectRequest:
    subject: Path | Command
    """A case's file, or a user's command."""
    rungs: tuple[Environment, ...]
    """Oldest first."""
    selector: Selector | None = None
    mode_names: Sequence[str] = ()
    settings: Settings = field(default_factory=Settings)
    slower: float | None = None
    repeat: int | None = None
    """Tries on each version. By default it is decided by whether the ends are flaky."""
    scan: bool = False
    restart: bool = False
    packages: tuple[str, ...] = ()
    """Requirements to lay beside each version."""
    copies_folder: bool = False


def versions_between(
    base: Environment, part: str, span: str, say: Progress
) -> tuple[Environment, ...]:
    """`base` with each release of torch or cuDNN in the range `A..B`, oldest first."""
    versions.parse_range(span)  # A bad range is refused before any look-up.
    found = versions.between(part, span, environments.available(base, part, say))
    return tuple(map(base.with_torch if part == "torch" else base.with_cudnn, found))


def timed_cells(judged: Sequence[Cell], taken: Sequence[TimedPair]) -> list[Cell]:
    """A search needs no interval, so a single calm pair outweighs the disturbed ones."""
    return racing.with_timings(judged, calm(taken, fewest=1))


class Trials(ABC):
    forks: bool
    """Whether a try is a fork. Forks are cheap enough to repeat, but can hide a heap's fault."""

    def __init__(self, request: BisectRequest, source_hash: str, say: Progress) -> None:
        self._request = request
        self._say = say
        question = {**encode(request), "restart": None, "scan": None}
        question["subject"] = str(request.subject)
        question["selector"] = request.selector and str(request.selector)
        self.saved = SavedProgress([question, source_hash, JUDGE_VERSION])
        case = "" if isinstance(request.subject, Command) else str(request.subject)
        keys = {cell.imports_hash for each in self.saved.seen.values() for cell in each.cells}
        is_edited = not all(imported_files.are_unchanged(each, case) for each in keys)
        if is_edited:
            say("an imported file has changed, so the unfinished bisect starts again")
        if request.restart or is_edited:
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
    def cudnn_files(self, rung: Environment) -> Sequence[str]: ...

    @abstractmethod
    def _time_pair(
        self, rungs: Sequence[Environment], cell_id: CellId, rounds: int, *, fresh: bool
    ) -> Pair:
        """One new try on each of two versions, with its timing."""

    def also_changed(self, cell_id: CellId) -> list[str]:
        """What else was seen to differ between the ends, at no further cost."""
        return []

    def race(
        self, base: Environment, rung: Environment, cell_id: CellId, *, fresh: bool = False
    ) -> list[VersionResult]:
        """Both sides timed as `compare` times them, so that a busy spell falls on both."""
        entries = [
            f"{base.name} against {rung.name} {tuple(cell_id)} {side}" for side in ("base", "other")
        ]
        if not fresh and all(entry in self.saved.seen for entry in entries):
            return [self.saved.seen[entry] for entry in entries]
        seen = [self.see(each, cell_id) for each in (base, rung)]
        judged = [each.cell for each in seen if each.cell and each.cell.outcome in _TIMEABLE]
        if len(judged) < 2:
            return seen
        taken, failed = racing.take_pairs(
            lambda rounds: self._time_pair((base, rung), cell_id, rounds, fresh=fresh),
            judged,
            lambda taken: self._is_timed_enough(judged, taken),
        )
        cells = failed or (timed_cells(judged, taken) if taken else judged)
        timed = [dataclasses.replace(s, cells=(c,)) for s, c in zip(seen, cells, strict=True)]
        for entry, result in zip(entries, timed, strict=True):
            self.saved.add(entry, result)
        return timed

    def _is_timed_enough(self, judged: Sequence[Cell], taken: Sequence[TimedPair]) -> bool:
        one, other = timed_cells(judged, taken)
        ratios = filter(None, [results.slowdown(one, other), results.slowdown(other, one)])
        is_beyond_doubt = any(ratio > 10 * (self._request.slower or 1) for ratio, _ in ratios)
        return is_beyond_doubt or len(taken) >= (self._request.repeat or LOOKS[0])

    def _enough(self, cells: Sequence[Cell]) -> bool:
        """A long cell, or one that cannot run, is not repeated unless the user says how often."""
        long = not self._request.repeat and any((c.duration_s or 0) > _LONG_CELL_S for c in cells)
        return long or any(not cell.outcome.ran for cell in cells)
