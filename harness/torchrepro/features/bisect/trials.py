"""Running a case's cells on the versions of a ladder."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.codec import encode
from torchrepro.features.bisect import results
from torchrepro.features.bisect.results import VersionResult
from torchrepro.features.bisect.saved_progress import SavedProgress
from torchrepro.model import transitions, versions
from torchrepro.model.cell_ids import CellId, Selector
from torchrepro.model.environments import Environment
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.modes import MODES, TORCH_DEFAULTS, select
from torchrepro.model.records import Cell
from torchrepro.protocol import JUDGE_VERSION, CaseInfo, Mode
from torchrepro.services import catalog, environments
from torchrepro.services.environments import Progress
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.suggestions import unknown

_MOST_SERVERS = 3
_LONG_CELL_S = 20
_ROUNDS = 3
_DEFAULT_MODES = select()


@dataclass(frozen=True)
class Request:
    path: Path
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


def versions_between(
    base: Environment, part: str, span: str, say: Progress
) -> tuple[Environment, ...]:
    """`base` with each release of torch or cuDNN in the range `A..B`, oldest first."""
    versions.parse_range(span)  # A bad range is refused before any look-up.
    found = versions.between(part, span, environments.available(base, part, say))
    return tuple(map(base.with_torch if part == "torch" else base.with_cudnn, found))


class Trials:
    def __init__(self, request: Request, say: Progress) -> None:
        self._request = request
        self._say = say
        self._runners: dict[Environment, Runner] = {}
        self._problems: dict[Environment, str] = {}
        self._cases: dict[str, CaseInfo] = {}
        question = {**encode(request), "path": str(request.path), "restart": None, "scan": None}
        question["selector"] = request.selector and str(request.selector)
        self.saved = SavedProgress([question, catalog.source_hash(request.path)])
        if other := self.saved.other_judge:
            say(f"starting again: {transitions.judges_remark(other, JUDGE_VERSION)}")
        if request.restart or other:
            self.saved.discard()
        if self.saved.seen:
            say("resuming an unfinished bisect; --restart forgets it")

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def candidates(self) -> tuple[list[CellId], str | None]:
        """The cells that the request names, as the newest version that works lists them."""
        for rung in reversed(self._request.rungs):
            if runner := self.runner(rung):
                self._cases = {case.name: case for case in runner.cases(self._request.path)}
                cells = self._select(runner)
                return cells, self._cases[cells[0].case].source
        raise self._nothing_runs()

    def runner(self, rung: Environment) -> Runner | None:
        """None for a version that does not install or import."""
        if rung in self._problems:
            return None
        runner = self._runners.pop(rung, None)
        if runner is None:
            try:
                runner = Runner(environments.prepare(rung, self._say))
                runner.stack  # noqa: B018
            except UserError as error:
                if runner is not None:
                    runner.close()
                self._problems[rung] = str(error)
                return None
        self._runners[rung] = runner
        while len(self._runners) > _MOST_SERVERS:
            self._runners.pop(next(iter(self._runners))).close()
        return runner

    def see(
        self,
        rung: Environment,
        cell_id: CellId,
        tries: int = 1,
        *,
        fresh: bool = False,
        again: bool = False,
    ) -> VersionResult:
        """`again` ignores the saved progress."""
        entry = f"{rung.name} {tuple(cell_id)} {fresh}"
        seen = None if again else self.saved.seen.get(entry)
        if seen and (len(seen.cells) >= tries or self._enough(seen.cells) or seen.problem):
            return seen
        runner = self._able_runner(rung, cell_id)
        if isinstance(runner, str):
            return VersionResult(rung.name, problem=runner)
        cells = seen.cells if seen else ()
        while len(cells) < tries and not self._enough(cells):
            cells += (self._run(runner, cell_id, fresh=fresh, timed=False),)
        seen = VersionResult(rung.name, runner.stack, cells)
        self.saved.add(entry, seen)
        return seen

    def is_able(self, rung: Environment, cell_id: CellId) -> bool:
        return not isinstance(self._able_runner(rung, cell_id), str)

    def race(
        self, base: Environment, rung: Environment, cell_id: CellId, *, fresh: bool = False
    ) -> tuple[VersionResult, VersionResult]:
        """Both sides timed in turn, so that a busy spell of the machine falls on both."""
        entries = [
            f"{base.name} against {rung.name} {tuple(cell_id)} {side}" for side in ("base", "other")
        ]
        if not fresh and all(entry in self.saved.seen for entry in entries):
            return self.saved.seen[entries[0]], self.saved.seen[entries[1]]
        first, second = (self._able_runner(each, cell_id) for each in (base, rung))
        if isinstance(first, str) or isinstance(second, str):
            problems = [each if isinstance(each, str) else "not run" for each in (first, second)]
            return (
                VersionResult(base.name, problem=problems[0]),
                VersionResult(rung.name, problem=problems[1]),
            )
        ours: list[Cell] = []
        theirs: list[Cell] = []
        for _ in range(self._request.repeat or _ROUNDS):
            ours.append(self._run(first, cell_id, fresh=fresh, timed=True))
            theirs.append(self._run(second, cell_id, fresh=fresh, timed=True))
            if self._beyond_doubt(ours, theirs):
                break
        pair = (
            VersionResult(base.name, first.stack, tuple(ours)),
            VersionResult(rung.name, second.stack, tuple(theirs)),
        )
        for entry, result in zip(entries, pair, strict=True):
            self.saved.add(entry, result)
        return pair

    def _beyond_doubt(self, ours: Sequence[Cell], theirs: Sequence[Cell]) -> bool:
        ratios = [results.slowdown(ours, theirs), results.slowdown(theirs, ours)]
        wide = 10 * (self._request.slower or 1)
        return not any(ratios) or any(each and each[0] > wide for each in ratios)

    def _enough(self, cells: Sequence[Cell]) -> bool:
        """A long cell, or one that cannot run, is not repeated unless the user says how often."""
        long = not self._request.repeat and any((c.duration_s or 0) > _LONG_CELL_S for c in cells)
        return long or any(not cell.outcome.ran for cell in cells)

    def _able_runner(self, rung: Environment, cell_id: CellId) -> Runner | str:
        least = self._cases[cell_id.case].variant(cell_id.variant).min_torch
        torch = rung.torch if rung.torch != versions.LATEST else None
        too_old = least and torch and versions.parse(torch) < versions.parse(least)
        if too_old and not versions.matches(str(torch), str(least)):
            return f"needs torch {least} or newer"  # This needs no build.
        return self.runner(rung) or self._problems[rung]

    def _run(self, runner: Runner, cell_id: CellId, *, fresh: bool, timed: bool) -> Cell:
        case = self._cases[cell_id.case]
        variant = case.variant(cell_id.variant)
        request = self._request
        if request.slower:
            variant = dataclasses.replace(variant, control=None)  # Another version is its control.
        settings = Settings(timed=timed, fresh=fresh, timeout=request.timeout, seed=request.seed)
        return runner.run(Job(case, variant, MODES[cell_id.mode]), settings)

    def _select(self, runner: Runner) -> list[CellId]:
        selector = self._request.selector
        variants = {
            CellId(case.name, variant.name, mode): variant
            for case in self._cases.values()
            for variant in case.variants
            for mode in MODES
        }
        chosen = [cell for cell in variants if selector is None or selector.matches(cell)]
        if not (selector and selector.mode):
            usual, more = self._request.modes, self._request.compiled_modes
            chosen = [
                cell
                for cell in chosen
                if MODES[cell.mode] in usual + (more if variants[cell].compiled else ())
            ]
        if not chosen:
            names = [*self._cases, *(cell.label for cell in variants)]
            raise UserError(f"{self._request.path.name}: {unknown('case', str(selector), names)}")
        # Each device's default mode comes first, since it is what a user runs.
        chosen.sort(key=lambda cell: MODES[cell.mode] not in TORCH_DEFAULTS.values())
        chosen.sort(key=lambda cell: not (MODES[cell.mode].compiled and variants[cell].compiled))
        able = [c for c in chosen if not runner.machine.obstacle(variants[c], MODES[c.mode])]
        return able or chosen[:1]

    def _nothing_runs(self) -> UserError:
        name, problem = next((rung.name, problem) for rung, problem in self._problems.items())
        return StackError(f"none of the versions can be run. {name}: {problem}")
