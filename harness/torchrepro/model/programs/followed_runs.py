"""What following one program on two stacks has shown, and whether that is enough to go by."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torchrepro.model.changes import time_changes
from torchrepro.model.changes.time_changes import Clock, Reading
from torchrepro.model.programs.coverage import UncheckedCalls
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs.lockstep_log import (
    UNORDERED,
    CallTimes,
    Divergence,
    LocatedCall,
    NoiseCheck,
    NoWork,
    OutOfRoom,
    Part,
    Visit,
)
from torchrepro.shared.logs.watch_log import Ended, Unseen, WatchFailed
from torchrepro.shared.messages.outcomes import FaultKind

T = TypeVar("T")

_LEAST_SHARE = 0.5
_LEAST_RATIO = 1.5
"""The two runs are made one after the other, and do other work between their calls."""
_LEAST_LOST_S = 1e-4
_LEAST_SHARE_OF_TIME = 0.01
_ENOUGH_STEPS = 2
_OWN_GAPS = (Reason.OTHER_DRAWS, Reason.READ_BY_LIBRARY, Reason.NOT_PLAIN, Reason.WATCH_FAILED)
"""Each stack's own check has named the others."""


@dataclass(frozen=True)
class FollowedRun:
    processes: tuple[Process, ...] = ()
    ending: Ending = Ending()  # noqa: RUF009

    def all(self, kind: type[T]) -> list[T]:
        return [entry for process in self.processes for entry in process.all(kind)]

    @functools.cached_property
    def visits(self) -> list[Visit]:
        return self.all(Visit)

    @property
    def calls(self) -> int:
        """Those that the lead recorded, or that the follower compared on equal inputs."""
        return sum(each.is_call and each.is_compared for each in self.visits)

    @property
    def steps(self) -> int:
        return max((each.steps for each in self.all(Ended)), default=0)

    @property
    def is_cut(self) -> bool:
        return bool(self.all(OutOfRoom))

    @property
    def gaps(self) -> list[UncheckedCalls]:
        unseen = (each for each in self.all(Unseen) if each.why.reason in _OWN_GAPS)
        return [UncheckedCalls(each.what, each.why, each.place) for each in unseen]

    @property
    def trouble(self) -> str | None:
        if failed := self.all(WatchFailed):
            return f"following failed: {failed[0].message.splitlines()[-1]}"
        if any(each.is_cut_short for each in self.processes):
            return "the temporary folder filled up while the runs were followed"
        return None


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
    unsettled: tuple[NoiseCheck, ...] = ()
    """Those that a control could neither confirm nor put down to rounding."""

    def after_control(self, checks: Sequence[NoiseCheck]) -> Followed:
        """Until the last control, `divergences` are only suspects."""
        by_id = {each.divergence.id: each for each in checks}
        # Labels that are drawn anew in each run can agree by chance, but not every time.
        unrepeatable = {_kind(e.divergence) for e in checks if _is_unrepeatable(e)}
        ruled = [
            by_id.get(each.id, NoiseCheck(each, False, Reason.UNREPEATABLE))
            for each in self.divergences
        ]
        confirmed = (each.divergence for each in ruled if each.is_confirmed)
        return replace(
            self,
            divergences=tuple(each for each in confirmed if _kind(each) not in unrepeatable),
            unsettled=(*self.unsettled, *(each for each in ruled if each.unchecked)),
        )

    def not_compared(self) -> list[UncheckedCalls]:
        """Data from outside torch that varies is no gap, since the follower took the lead's."""
        rows = [*self.lead.gaps, *self.follower.gaps]
        sites = [(each.site, Reason.UNMATCHED) for each in self._unmatched()]
        for each in self.unsettled:
            if each.unchecked and each.unchecked.is_gap and not each.divergence.is_from_outside:
                sites.append((each.divergence.blamed, each.unchecked))
        return rows + [UncheckedCalls(at.operator, Unchecked(why), at.place) for at, why in sites]

    def _unmatched(self) -> Iterator[Visit]:
        """What the user's code sees must be compared; with no such code, what a library reads."""
        if not self.follower.visits:  # It never started, which `doubt` says.
            return
        compared = [each for each in self.follower.visits if each.is_compared]
        keys, lines = {(e.process, e.key) for e in compared}, {_line(e.site) for e in compared}
        has_own = any(each.is_own for each in self.lead.visits)
        was_stopped = self.lead.ending.stopped
        for run, other in ((self.follower, self.lead), (self.lead, self.follower)):
            idle = {(each.operator, each.line) for each in other.all(NoWork)}
            other_ended_early = other.is_cut or not other.ending.is_clean
            for process in run.processes:
                visits = [e for e in process.all(Visit) if (e.is_own if has_own else e.is_read)]
                left = [e for e in visits if (e.process, e.key) not in keys]
                tail = itertools.takewhile(lambda e: (e.process, e.key) not in keys, visits[::-1])
                start_of_tail = len(left) - len(list(tail))
                for number, each in enumerate(left):
                    is_late = number >= start_of_tail or each.process == UNORDERED
                    # A stop finds other threads and processes at any point of their loops.
                    is_in_a_loop = was_stopped and _line(each.site) in lines
                    is_beyond_the_end = is_late and (other_ended_early or is_in_a_loop)
                    if not is_beyond_the_end and _line(each.site) not in idle:
                        yield each

    def doubt(self, old: Ending, new: Ending) -> str | None:
        """Why finding no difference would prove nothing, given how each stack's own run ended."""
        for name, run, alone in (("old", self.lead, old), ("new", self.follower, new)):
            if run.trouble:
                return run.trouble
            if not _ends_alike(run.ending, alone):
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
        met, made = follower.calls, lead.calls
        if met < _LEAST_SHARE * made and not any(each.is_own for each in lead.visits):
            return f"the runs went different ways: {met:,} of {made:,} calls could be compared"
        seen = sum(each.is_call for each in follower.visits)
        if not old.is_clean and lead.steps < _ENOUGH_STEPS and made < _LEAST_SHARE * seen:
            return f"on the old stack the program {old.words}"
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


def _is_unrepeatable(check: NoiseCheck) -> bool:
    found = check.divergence
    is_label = (found.part, found.fault.kind) == (Part.INPUT, FaultKind.DIFFERS)
    return not check.is_confirmed and (is_label or check.unchecked is Reason.UNREPEATABLE)


def _line(site: LocatedCall) -> tuple[str, str]:
    return site.operator, site.place.line


def _kind(divergence: Divergence) -> tuple[object, ...]:
    return _line(divergence.site), divergence.part, divergence.name


def _ends_alike(followed: Ending, alone: Ending) -> bool:
    return followed.is_clean or (
        not alone.is_clean and (followed.stopped or followed.is_like(alone))
    )
