"""The whole picture: how each stack stands, and what has happened on it."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from torchrepro.features.dashboard import changes, names, states, tracks
from torchrepro.features.dashboard.archive import Archive, Damage
from torchrepro.features.dashboard.changes import Change, Kind
from torchrepro.features.dashboard.digests import Key, moment
from torchrepro.features.dashboard.states import Standing, State, Verdict
from torchrepro.features.dashboard.tracks import Identity, Track
from torchrepro.model import text
from torchrepro.model.modes import MODES
from torchrepro.model.nights import Report, Status
from torchrepro.model.steps import Step
from torchrepro.protocol import Stack

_ABSENT = Standing(State.NOT_RUN)


@dataclass(frozen=True, eq=False)
class Column:
    """One stack on the dashboard."""

    track: Track
    cells: Mapping[Key, Standing]
    verdict: Verdict
    doubts: Sequence[str]
    not_run: int
    narrow: bool
    """Whether its nightly picks out only a small part of the bundled suite."""
    setback: Report | None
    """The newest nightly job, if it did not finish."""
    steps: Mapping[Key, Sequence[Step]]
    changes: Sequence[Change]

    @functools.cached_property
    def slug(self) -> str:
        return names.slug(self.track.name, self.track.hardware)

    @property
    def stack(self) -> Stack | None:
        return self.track.runs[-1].header.stack if self.track.runs else None

    @property
    def when(self) -> datetime | None:
        return self.track.runs[-1].when if self.track.runs else None

    @property
    def headline(self) -> str:
        if self.verdict is Verdict.SAFE and self.narrow:
            ran = {
                key[0] for key, each in self.cells.items() if each.sight and each.sight.outcome.ran
            }
            return f"Safe on {text.counted(len(ran), 'case')}"
        return self.verdict.word

    @functools.cached_property
    def counts(self) -> dict[State, int]:
        seen = [each for each in self.cells.values() if each.sight and not each.sight.out_of_reach]
        counts = Counter(each.state for each in seen) + Counter({State.NOT_RUN: self.not_run})
        return {state: counts[state] for state in State if counts[state]}

    @functools.cached_property
    def modes(self) -> list[str]:
        return in_order({key[2] for key in self.cells})

    def standing(self, key: Key) -> Standing:
        return self.cells.get(key, _ABSENT)


@dataclass(frozen=True)
class Board:
    columns: Sequence[Column]
    """GPUs first, then the newest versions first."""
    updated: datetime | None
    damaged: Sequence[Damage]
    setbacks: Sequence[tuple[Report, Column]]
    """Every nightly job that did not finish, oldest first."""
    untried: Collection[str]
    """Bundled cases with no result."""


def in_order(modes: Collection[str]) -> list[str]:
    return [mode for mode in MODES if mode in modes] + sorted(set(modes) - set(MODES))


def assemble(archive: Archive, bundled: Collection[str] = ()) -> Board:
    lined = {(t.name, t.hardware): t for t in tracks.line_up(archive.runs, archive.reports)}
    homes = _homes(archive)
    newest = {(report.environment, report.place): report for report in archive.reports}
    setbacks = {homes[r.id]: r for r in newest.values() if r.status is not Status.DONE}
    times = [run.when for run in archive.runs] + [moment(r.started) for r in archive.reports]
    updated = max(times, default=None)
    for who, report in setbacks.items():  # One that never ran shows while it is still being tried.
        if updated and updated - moment(report.started) <= states.RETIRED_AFTER:
            lined.setdefault(who, Track(*who))
    cells = {who: states.standings(track) for who, track in lined.items()}
    suite = _suite(cells.values())
    recorded = {key[0] for each in cells.values() for key in each}
    untried = set(bundled) - recorded if recorded & set(bundled) else set()
    columns = {
        who: _column(track, cells[who], suite, untried, setbacks.get(who), archive.damaged)
        for who, track in lined.items()
    }
    stopped = [r for r in archive.reports if r.status in (Status.UNBUILT, Status.STOPPED)]
    return Board(
        sorted(columns.values(), key=_rank, reverse=True),
        updated,
        archive.damaged,
        [(report, columns[homes[report.id]]) for report in stopped if homes[report.id] in columns],
        sorted(untried),
    )


def _homes(archive: Archive) -> dict[str, Identity]:
    """A job with no run belongs where the last job of its environment and place did."""
    owners = {run.header.id: tracks.identity(run.header) for run in archive.runs}
    usual: dict[Identity, Identity] = {}
    homes = {}
    for report in archive.reports:
        asked = (report.environment, report.place)
        usual[asked] = homes[report.id] = owners.get(report.run or "") or usual.get(asked, asked)
    return homes


def _suite(every: Collection[Mapping[Key, Standing]]) -> dict[str, set[tuple[str, str]]]:
    """For each device, the variants that any stack has tried on it."""
    found = defaultdict(set)
    for cells in every:
        for (case, variant, mode), each in cells.items():
            if not (each.sight and each.sight.out_of_reach):
                found[mode.partition("-")[0]].add((case, variant))
    return found


def _column(
    track: Track,
    cells: Mapping[Key, Standing],
    suite: Mapping[str, set[tuple[str, str]]],
    untried: set[str],
    setback: Report | None,
    damaged: Sequence[Damage],
) -> Column:
    steps = changes.steps_of(track)
    found = changes.of_track(track, steps)
    doubts, not_run, narrow = [], 0, False
    if track.runs:
        last = track.runs[-1]
        if setback and setback.run != last.header.id and moment(setback.started) < last.when:
            setback = None  # Someone has run it since.
        device = "cuda" if last.header.stack.gpu else "cpu"
        modes = {name for name, mode in MODES.items() if mode.default and mode.device == device}
        cases = {case for case, _ in suite[device]}
        if track.reports:  # A nightly states its suite. A lone run may be of a single cell.
            modes = {key[2] for key in cells if key[2].startswith(device)} or modes
            narrow = len(cases) < states.LEAST_TRIED * len(cases | untried)
        else:
            cases |= untried
        due = [(*variant, mode) for variant in suite[device] for mode in modes]
        not_run = sum(cells.get(key, _ABSENT).state is State.NOT_RUN for key in due)
        doubts = _interruptions(track, found, damaged) + states.gaps(cells, due, cases)
    if setback:
        doubts.insert(0, trouble(setback))
    built = not setback or setback.status is not Status.UNBUILT
    verdict = states.verdict(cells, doubts, built=built)
    return Column(track, cells, verdict, doubts, not_run, narrow, setback, steps, found)


def trouble(report: Report) -> str:
    words = {
        Status.UNBUILT: "the environment did not build",
        Status.STOPPED: "the nightly job was stopped",
    }
    return words.get(report.status, "the nightly job has not finished")


def _interruptions(track: Track, found: Sequence[Change], damaged: Sequence[Damage]) -> list[str]:
    last = track.runs[-1]
    doubts = [] if last.finished else ["the last run was cut short"]
    if any(
        each.header
        and tracks.identity(each.header) == (track.name, track.hardware)
        and moment(each.header.started) > last.when
        for each in damaged
    ):
        doubts.append("a newer run's file is damaged")
    if lost := sum(each.kind is Kind.LOST and each.at == len(track.runs) - 1 for each in found):
        doubts.append(f"{text.counted(lost, 'cell')} no longer ran, or went unchecked")
    return doubts


def _rank(column: Column) -> tuple[object, ...]:
    stack = column.stack
    if stack is None:
        return (2, names.natural(column.track.name), column.track.hardware)
    versions = names.natural(tracks.versions(stack))
    return (int(bool(stack.gpu)), versions, column.track.name, column.track.hardware)
