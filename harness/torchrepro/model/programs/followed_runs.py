"""What following one program on two stacks has shown, and whether that is enough to go by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from torchrepro.model.changes import time_changes
from torchrepro.model.changes.time_changes import Clock, Reading
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.shared.logs.lockstep_log import (
    CallTimes,
    Counts,
    Divergence,
    LocatedCall,
    NoiseCheck,
    Part,
)
from torchrepro.shared.logs.watch_log import WatchFailed
from torchrepro.shared.messages.outcomes import FaultKind

T = TypeVar("T")

_LEAST_SHARE = 0.5
_LEAST_RATIO = 1.5
"""The two runs are made one after the other, and do other work between their calls."""
_LEAST_LOST_S = 1e-4
_LEAST_SHARE_OF_TIME = 0.01
_ENOUGH_STEPS = 2


@dataclass(frozen=True)
class FollowedRun:
    processes: tuple[Process, ...] = ()
    ending: Ending = Ending()  # noqa: RUF009

    def all(self, kind: type[T]) -> list[T]:
        return [entry for process in self.processes for entry in process.all(kind)]

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.all(Counts))

    @property
    def results(self) -> int:
        return sum(each.results for each in self.all(Counts))

    @property
    def steps(self) -> int:
        return max((each.steps for each in self.all(Counts)), default=0)

    @property
    def is_cut(self) -> bool:
        return any(each.is_cut for each in self.all(Counts))


@dataclass(frozen=True)
class Backends:
    site: LocatedCall
    old: str
    new: str


@dataclass(frozen=True)
class Slower:
    site: LocatedCall
    reading: Reading


@dataclass(frozen=True)
class Followed:
    lead: FollowedRun
    follower: FollowedRun
    divergences: tuple[Divergence, ...] = ()
    """Those that every control confirmed, in the order in which they came."""
    undecided: tuple[Divergence, ...] = ()
    """Those that a control never reached."""
    unsettled: tuple[NoiseCheck, ...] = ()
    """Those that a control could neither confirm nor put down to rounding."""

    @property
    def random(self) -> list[str]:
        return sorted({name for each in self.follower.all(Counts) for name in each.random})

    @property
    def nan_from(self) -> int | None:
        steps = (each.nan_from for each in self.lead.all(Counts))
        return min((each for each in steps if each is not None), default=None)

    def doubt(self, old: Ending, new: Ending) -> str | None:
        """Why finding no difference would prove nothing, given how each stack's own run ended."""
        for name, run, alone in (("old", self.lead, old), ("new", self.follower, new)):
            if failed := run.all(WatchFailed):
                return f"following failed on the {name} stack: {failed[0].message.splitlines()[-1]}"
            if not _ends_alike(run, alone):
                return f"while it was followed on the {name} stack, the program {run.ending.words}"
        lead, follower = self.lead, self.follower
        if not follower.calls:
            return (
                "the two runs have no call in common" if lead.calls else "no call could be followed"
            )
        if lead.is_cut and not lead.steps:
            return (
                "its first step does not fit in the temporary folder; set TMPDIR or a smaller batch"
            )
        met, made = (
            (follower.results, lead.results) if lead.results else (follower.calls, lead.calls)
        )
        if met < _LEAST_SHARE * made:
            return f"the runs went different ways: {met:,} of {made:,} results could be compared"
        seen = sum(each.seen for each in follower.all(Counts))
        if not old.is_clean and lead.steps < _ENOUGH_STEPS and lead.calls < _LEAST_SHARE * seen:
            return f"on the old stack the program {old.words}"
        if self.undecided:
            line = self.undecided[0].blamed.place.line
            return f"values differ at {line}, but a second run on the old stack went another way"
        return None

    def backends(self) -> list[Backends]:
        found: dict[tuple[str, str], Backends] = {}
        for old, new in self._pairs():
            if old.backend != new.backend:
                change = Backends(new.site, "+".join(old.backend), "+".join(new.backend))
                found.setdefault((new.site.operator, new.site.place.line), change)
        return list(found.values())

    def slower(self) -> list[Slower]:
        """Those that lost the most time first."""
        timed = []
        for old, new in self._pairs():
            times = [time_changes.of_samples(each.samples_s) for each in (old, new)]
            if times[0] and times[1]:
                timed.append((new, times[0], times[1]))
        noise = time_changes.noise_threshold(Clock.WALL, [each[1:] for each in timed])
        whole = sum(old.median * len(work.samples_s) for work, old, _ in timed)
        found = []
        for work, before, after in timed:
            reading = time_changes.reading(Clock.WALL, before, after, max(noise, _LEAST_RATIO))
            lost = reading.new - reading.old
            matters = lost * len(work.samples_s) > _LEAST_SHARE_OF_TIME * whole
            if reading.moved and lost > _LEAST_LOST_S and matters:
                found.append(Slower(work.site, reading))
        return sorted(found, key=lambda each: each.reading.old - each.reading.new)

    def _pairs(self) -> list[tuple[CallTimes, CallTimes]]:
        old, new = (
            {each.key: each for each in run.all(CallTimes)} for run in (self.lead, self.follower)
        )
        return [(old[key], each) for key, each in new.items() if key in old]


def after_control(
    suspects: Sequence[Divergence], noise_checks: Sequence[NoiseCheck]
) -> tuple[list[Divergence], list[Divergence]]:
    """The suspects that a control confirmed, and those that it did not reach."""
    by_id = {each.divergence.id: each for each in noise_checks}
    # Labels that are drawn anew in each run can agree by chance, but not every time.
    unrepeatable = {
        _kind(each.divergence)
        for each in noise_checks
        if not each.is_confirmed
        and (each.divergence.part, each.divergence.fault.kind) == (Part.INPUT, FaultKind.DIFFERS)
    }
    left = [each for each in suspects if _kind(each) not in unrepeatable]
    ruled = [by_id[each.id] for each in left if each.id in by_id]
    confirmed = [each.divergence for each in ruled if each.is_confirmed]
    return confirmed, [each for each in left if each.id not in by_id]


def _kind(divergence: Divergence) -> tuple[object, ...]:
    return (
        divergence.site.operator,
        divergence.site.place.line,
        divergence.part,
        divergence.name,
    )


def _ends_alike(run: FollowedRun, alone: Ending) -> bool:
    """A rank may fail once another has been stopped, and pytest may count a stop as a failure."""
    ending = run.ending
    if ending.is_clean or ending.stopped:
        return True
    places = [each.failure and each.failure.place for each in (ending, alone)]
    return not alone.is_clean and places[0] == places[1]
