"""Changes gathered for reading: one item for each case, stack, run and kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.features.dashboard import tracks
from torchrepro.features.dashboard.board import Board, Column
from torchrepro.features.dashboard.changes import Change, Kind
from torchrepro.features.dashboard.digests import Digest
from torchrepro.model.nights import Finding

_ORDER = {kind: place for place, kind in enumerate(Kind)}


@dataclass(frozen=True)
class Item:
    column: Column
    changes: Sequence[Change]

    @property
    def first(self) -> Change:
        return self.changes[0]

    @property
    def run(self) -> Digest:
        return self.column.track.runs[self.first.at]

    @property
    def is_latest(self) -> bool:
        return self.run is self.column.track.runs[-1]

    @property
    def moved(self) -> str:
        """The versions that differ from the run before."""
        if self.first.since is None:
            return ""
        old = tracks.software(self.column.track.runs[self.first.since].header.stack)
        new = tracks.software(self.run.header.stack)
        return ", ".join(
            f"{name} {old[name] or 'absent'} \u2192 {new[name] or 'absent'}"
            for name in new
            if old[name] != new[name]
        )

    @property
    def finding(self) -> Finding | None:
        report = self.column.track.reports.get(self.run.header.id)
        keys = {change.key for change in self.changes}
        found = [each for each in report.findings if each.id in keys] if report else []
        return max(found, key=lambda each: each.bisect is not None, default=None)


def items(board: Board) -> list[Item]:
    """Newest day first, and within a day the worst first."""
    found = []
    for column in board.columns:
        groups = defaultdict(list)
        for each in column.changes:
            groups[each.at, each.kind, each.key[0], each.known, each.undone].append(each)
        found += [Item(column, members) for members in groups.values()]
    return sorted(
        found,
        key=lambda item: (-item.run.when.toordinal(), _ORDER[item.first.kind], item.first.known),
    )
