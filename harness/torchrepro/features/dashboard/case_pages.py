"""All that the site says of one case."""

from __future__ import annotations

import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.overview import Overview, StackStatus, in_order
from torchrepro.features.dashboard.sources import Library, Source
from torchrepro.features.dashboard.states import State
from torchrepro.model.cell_ids import CellId
from torchrepro.model.errors import UserError
from torchrepro.model.modes import MODES
from torchrepro.model.nights import Finding
from torchrepro.model.records import Cell, by_id, main_versions
from torchrepro.model.transitions import Behaviour
from torchrepro.services.history import store
from torchrepro.services.history.archive import DamagedFile
from torchrepro.services.history.summaries import RunSummary

_MOST_EARLIER_ROWS = 8
_WORST_FIRST = {state: place for place, state in enumerate(State)}


@dataclass(frozen=True)
class Result:
    """A cell's newest result on one stack, whole."""

    status: StackStatus
    cell: Cell
    state: State
    at: int

    @property
    def run(self) -> RunSummary:
        return self.status.history.runs[self.at]

    @property
    def anchor(self) -> str:
        return anchor(self.status, self.cell.id)

    @property
    def quartiles(self) -> tuple[float, float, float] | None:
        series = self.status.history.cells[self.cell.id]
        found = series.low[self.at], series.median[self.at], series.high[self.at]
        return found if found[1] > 0 else None

    @property
    def missed_cudnn(self) -> bool:
        mode, backend = MODES.get(self.cell.mode), self.cell.backend
        return bool(mode and mode.expects_cudnn and backend and "cudnn" not in backend)

    @property
    def finding(self) -> Finding | None:
        """What the nightly learnt when this failure was new."""
        wanted = (self.cell.id, self.cell.signature)
        reports = reversed(list(self.status.history.reports.values()))
        found = (
            each for r in reports for each in r.findings if (each.id, each.signature) == wanted
        )
        return next(found, None) if self.cell.outcome.failed else None


@dataclass(frozen=True)
class EarlierVersions:
    """Versions that a stack has since left, over which a variant did one thing."""

    versions: str
    behaviours: Mapping[str, Behaviour | None]


@dataclass(frozen=True)
class CasePage:
    name: str
    results: Mapping[tuple[StackStatus, CellId], Result]
    """Worst first."""
    source: Source | None

    @property
    def report(self) -> str | None:
        return next((each.cell.source for each in self.results.values() if each.cell.source), None)

    @property
    def variants(self) -> list[str]:
        found = {cell.variant for _, cell in self.results}
        return sorted(found, key=lambda name: (name != "reported", names.natural(name)))

    @property
    def modes(self) -> list[str]:
        return in_order({cell.mode for _, cell in self.results})

    @property
    def failures(self) -> list[list[Result]]:
        """Grouped by how they fail."""
        groups = defaultdict(list)
        for each in self.results.values():
            if each.cell.outcome.failed:
                groups[each.state, each.cell.outcome, each.cell.signature].append(each)
        return list(groups.values())

    def result(self, status: StackStatus, variant: str, mode: str) -> Result | None:
        return self.results.get((status, CellId(self.name, variant, mode)))

    def command(self, result: Result) -> str:
        cell, header = result.cell, result.run.header
        target = cell.id.test_name
        if cell.file and not (self.source and self.source.bundled):
            target = f"{(self.source and self.source.path) or cell.file}::{target}"
        words = ["torchrepro", "run", f"./{target}" if target.startswith("-") else target]
        words += [f"--env={header.environment}"] if header.environment else []
        words += [f"--seed={header.seed}"] if header.seed else []
        return shlex.join(map(names.shown, words))

    def earlier(self, status: StackStatus, variant: str) -> Iterator[EarlierVersions]:
        """Newest first."""
        history = status.history
        series = {
            m: s for m in self.modes if (s := history.cells.get(CellId(self.name, variant, m)))
        }

        def seen(span: range) -> dict[str, Behaviour | None]:
            places = {mode: each.latest(span) for mode, each in series.items()}
            return {m: series[m].behaviours[at] for m, at in places.items() if at is not None}

        groups = itertools.groupby(reversed(history.version_spans[:-1]), seen)
        for behaviours, members in itertools.islice(groups, _MOST_EARLIER_ROWS):
            labels = [main_versions(history.runs[each.start].header.stack) for each in members]
            if behaviours:
                yield EarlierVersions(
                    " to ".join(dict.fromkeys([labels[-1], labels[0]])), behaviours
                )


def anchor(status: StackStatus, cell: CellId) -> str:
    return f"{status.slug}.{names.slug(cell.variant)}.{names.slug(cell.mode)}"


def read_results(overview: Overview) -> tuple[list[Result], list[DamagedFile]]:
    """A summary passes over most fields, so damage in them comes to light only here."""
    results, damaged = [], []
    for status in overview.stacks:
        wanted = defaultdict(list)
        for cell, each in status.cells.items():
            if each.at is not None:
                wanted[each.at].append((cell, each.state))
        for at, members in wanted.items():
            path = status.history.runs[at].path
            try:
                cells = by_id(store.read_run(path).cells)
                results += [Result(status, cells[cell], state, at) for cell, state in members]
            except UserError as error:
                damaged.append(DamagedFile.of(path, error))
            except KeyError:
                damaged.append(DamagedFile.of(path, UserError("it changed while it was read")))
    return results, damaged


def gather(results: Sequence[Result], library: Library) -> dict[str, CasePage]:
    by_case = defaultdict(list)
    for each in sorted(
        results, key=lambda r: (_WORST_FIRST[r.state], r.cell.variant != "reported")
    ):
        by_case[each.cell.case].append(each)
    return {
        name: CasePage(
            name,
            {(each.status, each.cell.id): each for each in members},
            library.find(name, max(members, key=lambda each: each.run.when).cell.file),
        )
        for name, members in sorted(by_case.items())
    }
