"""All that the site says of one case."""

from __future__ import annotations

import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.dashboard import names, states, tracks
from torchrepro.features.dashboard.archive import Damage
from torchrepro.features.dashboard.board import Board, Column, in_order
from torchrepro.features.dashboard.digests import Digest, Key, Sight
from torchrepro.features.dashboard.sources import Library, Source
from torchrepro.features.dashboard.states import State
from torchrepro.model.errors import UserError
from torchrepro.model.modes import MODES
from torchrepro.model.nights import Finding
from torchrepro.model.records import Cell
from torchrepro.services.history import store

_MOST_EARLIER_ROWS = 8
_WORST_FIRST = {state: place for place, state in enumerate(State)}


@dataclass(frozen=True)
class Result:
    """A cell's newest result on one stack, whole."""

    column: Column
    cell: Cell
    state: State
    at: int

    @property
    def run(self) -> Digest:
        return self.column.track.runs[self.at]

    @property
    def anchor(self) -> str:
        return anchor(self.column, self.cell.id)

    @property
    def quartiles(self) -> tuple[float, float, float] | None:
        series = self.column.track.series[self.cell.id]
        found = series.low[self.at], series.median[self.at], series.high[self.at]
        return found if found[1] > 0 else None

    @property
    def missed_cudnn(self) -> bool:
        mode, backend = MODES.get(self.cell.mode), self.cell.backend
        return bool(mode and mode.cudnn and backend and "cudnn" not in backend)

    @property
    def finding(self) -> Finding | None:
        """What the nightly learnt when this failure was new."""
        wanted = (self.cell.id, self.cell.signature)
        reports = reversed(list(self.column.track.reports.values()))
        found = (
            each for r in reports for each in r.findings if (each.id, each.signature) == wanted
        )
        return next(found, None) if self.cell.outcome.failed else None


@dataclass(frozen=True)
class Earlier:
    """Versions that a stack has since left, over which a variant did one thing."""

    versions: str
    sights: Mapping[str, Sight | None]


@dataclass(frozen=True)
class Dossier:
    name: str
    results: Mapping[tuple[Column, Key], Result]
    """Worst first."""
    source: Source | None

    @property
    def report(self) -> str | None:
        return next((each.cell.source for each in self.results.values() if each.cell.source), None)

    @property
    def variants(self) -> list[str]:
        found = {key[1] for _, key in self.results}
        return sorted(found, key=lambda name: (name != "reported", names.natural(name)))

    @property
    def modes(self) -> list[str]:
        return in_order({key[2] for _, key in self.results})

    @property
    def failures(self) -> list[list[Result]]:
        """Grouped by how they fail."""
        groups = defaultdict(list)
        for each in self.results.values():
            if each.cell.outcome.failed:
                groups[each.state, each.cell.outcome, each.cell.signature].append(each)
        return list(groups.values())

    def command(self, result: Result) -> str:
        cell, header = result.cell, result.run.header
        target = f"{cell.case.rpartition('/')[2]}[{cell.variant}-{cell.mode}]"
        if cell.file and not (self.source and self.source.bundled):
            target = f"{(self.source and self.source.path) or cell.file}::{target}"
        words = ["torchrepro", "run", f"./{target}" if target.startswith("-") else target]
        words += [f"--env={header.environment}"] if header.environment else []
        return shlex.join(map(names.shown, words + [f"--seed={header.seed}"] * bool(header.seed)))

    def earlier(self, column: Column, variant: str) -> Iterator[Earlier]:
        """Newest first."""
        track = column.track
        series = {m: s for m in self.modes if (s := track.series.get((self.name, variant, m)))}

        def seen(epoch: range) -> dict[str, Sight | None]:
            places = {mode: states.latest(each, epoch) for mode, each in series.items()}
            return {m: series[m].sights[at] for m, at in places.items() if at is not None}

        groups = itertools.groupby(reversed(track.epochs[:-1]), seen)
        for sights, members in itertools.islice(groups, _MOST_EARLIER_ROWS):
            labels = [tracks.versions(track.runs[each.start].header.stack) for each in members]
            if sights:
                yield Earlier(" to ".join(dict.fromkeys([labels[-1], labels[0]])), sights)


def anchor(column: Column, key: Key) -> str:
    return f"{column.slug}.{names.slug(key[1])}.{names.slug(key[2])}"


def read_results(board: Board) -> tuple[list[Result], list[Damage]]:
    """A digest passes over most fields, so damage in them comes to light only here."""
    results, damaged = [], []
    for column in board.columns:
        wanted = defaultdict(list)
        for key, standing in column.cells.items():
            if standing.at is not None:
                wanted[standing.at].append((key, standing.state))
        for at, members in wanted.items():
            path = column.track.runs[at].path
            try:
                cells = _cells(path)
                results += [Result(column, cells[key], state, at) for key, state in members]
            except UserError as error:
                damaged.append(Damage.of(path, error))
            except KeyError:
                damaged.append(Damage.of(path, UserError("it changed while it was read")))
    return results, damaged


def gather(results: Sequence[Result], library: Library) -> dict[str, Dossier]:
    by_case = defaultdict(list)
    for each in sorted(
        results, key=lambda r: (_WORST_FIRST[r.state], r.cell.variant != "reported")
    ):
        by_case[each.cell.case].append(each)
    return {
        name: Dossier(
            name,
            {(each.column, each.cell.id): each for each in members},
            library.find(name, max(members, key=lambda each: each.run.when).cell.file),
        )
        for name, members in sorted(by_case.items())
    }


def _cells(path: Path) -> dict[Key, Cell]:
    cells: dict[Key, Cell] = {}
    for cell in store.read_run(path).cells:
        if cell.id not in cells or not cells[cell.id].outcome.failed:
            cells[cell.id] = cell
    return cells
