"""From published runs to advisories: which results count, where several speak of one cell."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchrepro.model.advisories.records import (
    Advisories,
    Advisory,
    ModeFamily,
    Sighting,
    Versions,
    hardware_of,
)
from torchrepro.model.cells import cases, modes
from torchrepro.model.cells.records import Cell, Header, Run
from torchrepro.model.known import matching
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome


class _Source(NamedTuple):
    """The form of a case that gave a result. A greater one is newer."""

    is_todays: bool
    first_run: str
    source_hash: str


def derive(runs: Sequence[Run], bundled: Mapping[str, CaseInfo]) -> Advisories:
    """Results of cases, variants and modes that no longer exist are passed over."""
    results: dict[str, list[tuple[Header, Cell]]] = defaultdict(list)
    measured = set()
    for run in sorted(runs, key=lambda each: (each.header.started, each.header.id)):
        for cell in run.cells:
            case = bundled.get(cell.case)
            if case and _tells(cell, case):
                versions = Versions.of(run.header.stack, cell.mode, case.package)
                if any(versions):  # A package that ran from its source tree has no release.
                    results[cell.case].append((run.header, cell))
                    measured.add(versions)
    found = [_advisory(bundled[name], results[name]) for name in sorted(results)]
    return Advisories(
        {each.case: each for each in found if each.sightings},
        tuple(sorted(run.header.id for run in runs)),
        tuple(sorted({each.torch for each in measured if each.torch})),
        tuple(sorted({each.cudnn for each in measured if each.cudnn})),
    )


def _tells(cell: Cell, case: CaseInfo) -> bool:
    exists = cell.mode in modes.MODES and any(cell.variant == v.name for v in case.variants)
    return exists and (cell.outcome.failed or (cell.outcome is Outcome.PASS and cell.checked))


def _advisory(case: CaseInfo, results: Sequence[tuple[Header, Cell]]) -> Advisory:
    reached_cudnn = {(cell.variant, cell.mode) for _, cell in results if "cudnn" in cell.backend}
    first_runs: dict[str | None, str] = {}
    tracks: dict[object, dict[_Source, set[Sighting]]] = defaultdict(lambda: defaultdict(set))
    for header, cell in results:
        first_run = first_runs.setdefault(cell.source_hash, header.started)
        source = _Source(cell.source_hash == case.source_hash, first_run, cell.source_hash or "")
        family, sighting = ModeFamily.of(cell.mode), _sighting(header, cell, case.package)
        # The compile mode allows cuDNN, but has no twin without it to show that cuDNN is blameless.
        if family.compiled and (cell.variant, cell.mode) not in reached_cudnn:
            sighting = sighting.without_cudnn()
        tracks[cell.variant, family][source].add(sighting)
    kept = [list(_that_count(track)) for track in tracks.values()]
    sightings = {each for track in kept if any(s.failure for s in track) for each in track}
    return Advisory(
        case.name,
        cases.public_file(case),
        case.source,
        case.trigger,
        case.workaround,
        in_order(sightings),
        crash_messages(cell for _, cell in results),
    )


def crash_messages(cells: Iterable[Cell]) -> tuple[str, ...]:
    """The first line of such a message is the harness's own."""
    said = (cell.message or "" for cell in cells if cell.outcome is Outcome.CRASH)
    return tuple(sorted({line for each in said for line in each.strip().splitlines()[1:][-1:]}))


def in_order(sightings: Iterable[Sighting]) -> tuple[Sighting, ...]:
    def place(each: Sighting) -> tuple[object, ...]:
        failure = (repr(each.failure), each.matches_report)
        return each.variant != "reported", each.setting, each.versions.order, failure

    return tuple(sorted(sightings, key=place))


def _sighting(header: Header, cell: Cell, package: str | None) -> Sighting:
    failure = cell.failure
    if failure and not failure.faults:
        failure = dataclasses.replace(failure, phrase=matching.full_signature(cell))
    return Sighting(
        cell.variant,
        cell.mode,
        hardware_of(header.stack, cell.device),
        Versions.of(header.stack, cell.mode, package),
        failure,
        cell.matches_report,
    )


def _that_count(track: Mapping[_Source, set[Sighting]]) -> Iterator[Sighting]:
    """The newest form of a case has the last word. Older ones fill in where they did not run.

    An older one that passed where a newer one fails, or that never showed the fault, may be blind
    to it, so none of its passes count. Likewise for the failures of one that raised a false alarm.
    """
    failed_at: dict[object, bool] = {}
    for source in sorted(track, reverse=True):
        own: dict[object, bool] = defaultdict(bool)
        for each in track[source]:
            own[each.setting, each.versions] |= each.failure is not None  # A flaky fault is there.
        doubted = {fails for place, fails in own.items() if failed_at.get(place, fails) != fails}
        if any(failed_at.values()) and not any(own.values()):
            doubted.add(False)
        kept = {
            place: fails
            for place, fails in own.items()
            if place not in failed_at and fails not in doubted
        }
        yield from (
            s for s in track[source] if kept.get((s.setting, s.versions)) is bool(s.failure)
        )
        failed_at |= kept
