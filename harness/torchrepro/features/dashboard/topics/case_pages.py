"""All that the site says of one case."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history.overview import Overview, StackStatus, in_order
from torchrepro.features.dashboard.topics.results import CaseSource, CellResult, Library
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.shared.messages.case_info import CaseInfo

_JUDGED_AS: dict[str | None, str] = {"tf32": "float32"}


@dataclass(frozen=True)
class CasePage:
    name: str
    cells: frozenset[CellId]
    """Those that any stack has run, or should have."""
    results: Mapping[tuple[StackStatus, CellId], CellResult]
    """Worst first."""
    source: CaseSource | None

    @property
    def info(self) -> CaseInfo:
        """What its source says of it, if that is at hand."""
        return self.source.case if self.source else CaseInfo(self.name, "", "", ())

    @property
    def report(self) -> str | None:
        recorded = (each.cell.source for each in self.results.values() if each.cell.source)
        return next(recorded, self.info.source)

    @property
    def family(self) -> str:
        return self.info.family or "other"

    @functools.cached_property
    def variants(self) -> list[str]:
        found = {cell.variant for cell in self.cells}
        return sorted(found, key=lambda name: (name != "reported", names.natural(name)))

    @property
    def modes(self) -> list[str]:
        return in_order({cell.mode for cell in self.cells})

    @property
    def failures(self) -> list[list[CellResult]]:
        """Grouped by how they fail."""
        groups = defaultdict(list)
        for each in self.results.values():
            if each.cell.outcome.failed:
                groups[each.state, each.cell.outcome, each.cell.signature].append(each)
        return list(groups.values())

    def cell(self, variant: str, mode: str) -> CellId:
        return CellId(self.name, variant, mode)

    @functools.cached_property
    def spared_dtypes(self) -> list[str]:
        """Those in which its fault was looked for and not seen. A filter may hide it only there."""
        failing = {r.cell.variant for r in self.results.values() if r.cell.outcome.failed}
        seen: dict[bool, set[str | None]] = {True: set(), False: set()}
        for cell in (r.cell for r in self.results.values() if r.cell.outcome.ran):
            if cell.checked or cell.variant in failing:
                seen[cell.variant in failing].add(_JUDGED_AS.get(cell.precision, cell.precision))
        is_placed = any(seen[True])  # A step that never ended has no dtype on record.
        return sorted(filter(None, seen[False] - seen[True])) if is_placed else []


def gather(
    overview: Overview, results: Sequence[CellResult], library: Library
) -> dict[str, CasePage]:
    """A site with any bundled case has them all, so that a search finds every known fault."""
    cells: dict[str, set[CellId]] = {name: set() for name in overview.untried}
    for status in overview.stacks:
        for cell in status.cells:
            cells.setdefault(cell.case, set()).add(cell)
    by_case = defaultdict(list)
    for each in sorted(results, key=lambda r: (r.state.rank, r.cell.variant != "reported")):
        by_case[each.cell.case].append(each)
    return {
        name: CasePage(
            name,
            frozenset(cells[name]),
            {(each.status, each.cell.id): each for each in by_case[name]},
            _source(name, by_case[name], library),
        )
        for name in sorted(cells)
    }


def _source(name: str, results: Sequence[CellResult], library: Library) -> CaseSource | None:
    if results:
        return library.find(name, max(results, key=lambda each: each.run.when).cell.file)
    return library.read(name, library.bundled[name]) if name in library.bundled else None
