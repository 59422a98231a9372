"""Whether a bundled cell's failure is known, has come back or is new, or presumed without a run."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchrepro.model.advisories import ranges
from torchrepro.model.advisories.ranges import Range
from torchrepro.model.advisories.records import (
    Advisories,
    Advisory,
    ModeFamily,
    Sighting,
    Versions,
    hardware_of,
)
from torchrepro.model.cells import signatures
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Citation, Expected
from torchrepro.model.changes import transitions
from torchrepro.model.changes.transitions import Behaviour, Presumed, Transition
from torchrepro.model.known import expectations, matching
from torchrepro.model.known.expectations import Expectation
from torchrepro.shared.messages.outcomes import Fault, Outcome
from torchrepro.shared.messages.stacks import Stack

_MOST_WAYS_NAMED = 4
_Shows = Callable[[Sighting], bool]


def weigh(
    cell: Cell, stack: Stack, advisory: Advisory | None, known: Iterable[Expectation] = ()
) -> Cell:
    """A failure is known if either the advisory or one of the user's expectations knows it."""
    own = expectations.weigh(cell, stack, known)
    if advisory is None or not cell.outcome.ran:
        return own
    advised = _Weighing(cell, stack, advisory).result()
    has_a_say = advised.expected or advised.advisory
    if not has_a_say or (own.expected is Expected.KNOWN and advised.is_new_failure):
        return own
    return advised


def known_failures(
    cell: CellId, stack: Stack, advisory: Advisory | None, known: Iterable[Expectation] = ()
) -> set[Outcome | None]:
    """How a cell may fail on these versions, on any hardware. None stands for any way."""
    blank = Cell(*cell, Outcome.INCONCLUSIVE)
    kinds = {each.outcome for each in known if each.applies(blank, stack)}
    sightings = advisory.sightings_like(cell.variant, ModeFamily.of(cell.mode)) if advisory else []
    failures = [each for each in sightings if each.failure and each.mode == cell.mode]
    asked = Versions.of(stack, cell.mode, advisory.package if advisory else None)
    for found in ranges.between(failures, [each for each in sightings if not each.failure]):
        if not found.status(asked).is_absent:
            kinds.update(each.failure.kind for each in found.failures if each.failure)
    return kinds


class _Weighing:
    def __init__(self, cell: Cell, stack: Stack, advisory: Advisory) -> None:
        self._cell, self._advisory = cell, advisory
        self._versions = Versions.of(stack, cell.mode, advisory.package)
        self._setting = (cell.variant, cell.mode, hardware_of(stack, cell.device))
        self._sightings = advisory.sightings_like(cell.variant, ModeFamily.of(cell.mode))
        self._failures = [each for each in self._sightings if each.failure]

    def result(self) -> Cell:
        cell = self._cell
        if not cell.outcome.failed:
            return dataclasses.replace(cell, expected=Expected.FIXED) if self._is_fixed() else cell
        if not self._failures:
            return cell
        parts = [[each for each in self._failures if shows(each)] for shows in self._parts()]
        if not all(parts):
            return expectations.changed(cell, self._known_ways())
        for showing in parts:
            if why := self._why_it_should_be_gone(showing):
                citation = dataclasses.replace(self._citation(showing), came_back=why)
                return dataclasses.replace(cell, advisory=citation)
        return dataclasses.replace(cell, expected=Expected.KNOWN, advisory=self._citation(parts[0]))

    def _is_fixed(self) -> bool:
        """Whether the runs led one to expect a failure in this very mode and on this hardware."""
        failures = [each for each in self._failures if each.mode == self._cell.mode]
        passes = [each for each in self._sightings if not each.failure]
        if not self._cell.checked or any(map(self._is_here, passes)):
            return False
        return any(
            found.status(self._versions).is_present
            and any(each.setting == self._setting for each in found.failures)
            for found in ranges.between(failures, passes)
        )

    def _parts(self) -> Iterator[_Shows]:
        """Each faulty output is weighed by itself, so that one known fault hides no other."""
        cell = self._cell
        if not cell.faults:
            yield lambda seen: matching.is_same_phrase(seen.failure, seen.matches_report, cell)
        wanders = matching.garbage_wanders(each.failure for each in self._failures)
        for fault in cell.faults:
            yield functools.partial(_shows_fault, fault, wanders)

    def _why_it_should_be_gone(self, showing: Sequence[Sighting]) -> str | None:
        if any(map(self._is_here, showing)):
            return None
        shown = set(showing)
        without = [each for each in self._sightings if each not in shown and self._lacks(each)]
        # One mode may be mended while another still fails.
        own = [each for each in showing if each.mode == self._cell.mode]
        found, asked = ranges.between(own or showing, without), self._versions
        fixed = [each for each in found if each.is_fixed_by(asked)]
        if fixed and all(each in fixed or each.starts_after(asked) for each in found):
            return f"it was fixed in {fixed[-1].fixed}"
        if any(map(self._is_here, without)):
            return f"a published run of {asked} on {self._setting[2]} did not have it"
        return None

    def _lacks(self, seen: Sighting) -> bool:
        """Whether the step ran far enough there to have shown this fault."""
        if seen.failure and not matching.would_have_shown(seen.failure, self._cell):
            return False
        passed = Behaviour(Outcome.PASS)
        return transitions.between(passed, Behaviour.of(self._cell)) is Transition.BROKE

    def _is_here(self, seen: Sighting) -> bool:
        return seen.setting == self._setting and seen.versions.is_same(self._versions)

    def _citation(self, showing: Sequence[Sighting]) -> Citation:
        places = {(each.setting, each.without_cudnn().versions) for each in showing}
        found = ranges.nearest(
            (
                each
                for each in ranges.of_advisory(self._advisory)
                if any((s.setting, s.without_cudnn().versions) in places for s in each.failures)
            ),
            self._versions,
        )
        is_ahead = found.fixed and not found.is_fixed_by(self._versions)
        # The report's way round may do nothing for a failure that is unlike the report's.
        workaround = self._advisory.workaround if found.matches_report else None
        return Citation(str(found.first), str(found.fixed) if is_ahead else None, workaround)

    def _known_ways(self) -> list[str]:
        ways = [
            f"{each.failure.kind.value} {signatures.shown(each.failure.signature)}"
            for each in reversed(self._failures)
            if each.failure
        ]
        return list(dict.fromkeys(ways))[:_MOST_WAYS_NAMED]


def _shows_fault(fault: Fault, wanders: bool, seen: Sighting) -> bool:
    return matching.has_fault_like(seen.failure, fault, anywhere=wanders)


class Presumptions:
    """It keeps each case's ranges, since a comparison asks about many cells of one case."""

    def __init__(self, advisories: Advisories) -> None:
        self._advisories = advisories.by_case
        self._ranges = functools.cache(lambda case: ranges.of_advisory(self._advisories[case]))

    def of(self, cell: CellId, stack: Stack) -> Presumed | None:
        """Only what was seen in the cell's own mode, on this stack's kind of hardware, counts."""
        if cell.case not in self._advisories:
            return None
        setting = cell.variant, cell.mode, hardware_of(stack, cell.device)
        bearing: list[Range] = [
            found
            for found in self._ranges(cell.case)
            if any(each.setting == setting for each in found.failures)
        ]
        asked = Versions.of(stack, cell.mode, self._advisories[cell.case].package)
        statuses = [found.status(asked) for found in bearing]
        if any(each.is_present for each in statuses):
            return Presumed.PRESENT
        return Presumed.ABSENT if statuses and all(each.is_absent for each in statuses) else None
