"""What is new for one program on another stack, and whether the move is safe for it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import Failure
from torchrepro.model.changes import transitions
from torchrepro.model.changes.transitions import Behaviour, Transition
from torchrepro.model.errors import Exit
from torchrepro.model.programs import coverage
from torchrepro.model.programs.checks import Checked, Finding
from torchrepro.model.programs.followed_runs import Followed
from torchrepro.model.programs.meetings import meetings
from torchrepro.model.programs.meetings.causes import Cause
from torchrepro.model.programs.meetings.held_runs import Held
from torchrepro.model.programs.meetings.recordings import Recording
from torchrepro.model.programs.obstacles import obstacle
from torchrepro.model.programs.watched_runs import Ending
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.logs.lockstep_log import Divergence, Part, Warned
from torchrepro.shared.messages.outcomes import Outcome


@dataclass(frozen=True)
class PackageChange:
    name: str
    old: str | None
    new: str | None


def changed_packages(old: Mapping[str, str], new: Mapping[str, str]) -> tuple[PackageChange, ...]:
    changes = (PackageChange(each, old.get(each), new.get(each)) for each in sorted({*old, *new}))
    return tuple(each for each in changes if each.old != each.new)


def is_followed(finding: Finding) -> bool:
    """Whether the runs in lockstep would show it, if it changed a result."""
    return finding.level is not Level.GRAPH and finding.judgement.outcome is Outcome.WRONG


@dataclass(frozen=True)
class Gate:
    old: Checked
    new: Checked
    followed: Followed | None = None
    """None if the runs could not be followed."""
    packages: tuple[PackageChange, ...] = ()
    old_cases: frozenset[str] = frozenset()
    """The cases of the new stack's findings that are wrong on the old stack too."""

    def after_following(self, followed: Followed) -> Gate:
        """What could not be compared joins the new stack's gaps, and is accepted as they are."""
        rows = coverage.grouped([*self.new.coverage.unchecked, *followed.not_compared()])
        new = replace(self.new, coverage=replace(self.new.coverage, unchecked=rows))
        return replace(self, new=new, followed=followed)

    @property
    def stray(self) -> str | None:
        """An interpreter that did the work in place of a stack, so that nothing is compared."""
        return self.old.other_python or self.new.other_python

    def is_on_both(self, finding: Finding) -> bool:
        before = _at_the_same_place(finding, self.old)
        then = _behaviour(before) if before else Behaviour(Outcome.PASS)
        is_worse = transitions.between(then, _behaviour(finding)) in transitions.NEW_FAILURES
        return not is_worse or finding.case in self.old_cases

    def is_new(self, finding: Finding) -> bool:
        """An old stack that ended before the finding's line says nothing of it."""
        is_reached = self.old.ending.is_clean or finding.place.line in self._lines_of_the_lead
        return is_reached and not self.stray and not self.is_on_both(finding)

    @functools.cached_property
    def _lines_of_the_lead(self) -> set[str]:
        return {e.site.place.line for e in self.followed.lead.visits} if self.followed else set()

    @property
    def new_faults(self) -> list[Finding]:
        return list(filter(self.is_new, self.new.findings))

    @property
    def fixed(self) -> list[Finding]:
        """A run that ended early may only not have got as far."""
        gone = [each for each in self.old.findings if not _at_the_same_place(each, self.new)]
        return gone if self.new.ending.is_clean and not self.stray else []

    @property
    def now_fails(self) -> bool:
        """Whether the program ends badly where it did not, other than in a faulty call."""
        old, new = self.old.ending, self.new.ending
        if new.is_clean or self.is_interrupted or self.stray or self._obstacle(new):
            return False
        if any(each.judgement.outcome is not Outcome.WRONG for each in self.new_faults):
            return False
        if self.fails_on_both:
            return False
        return old.is_clean or self.new.coverage.calls < self.old.coverage.calls // 2

    @property
    def fails_on_both(self) -> bool:
        """The lead is a second run on the old stack, which may meet what the first has left."""
        olds = [self.old.ending, *([self.followed.lead.ending] if self.followed else [])]
        return any(not each.is_clean and each.is_like(self.new.ending) for each in olds)

    @property
    def now_non_finite(self) -> bool:
        """Whether the loss turns to NaN or Inf where it did not."""
        is_known = self.old.ending.is_clean and not self.stray
        return is_known and _is_spoilt(self.new) and not _is_spoilt(self.old)

    @functools.cached_property
    def cause(self) -> Cause | None:
        """The module in which the results part, where no single call shows that."""
        if not self.followed or (self.followed.divergences and not self._changes):
            return None
        lead, follower = (
            Recording(e.processes) for e in (self.followed.lead, self.followed.follower)
        )
        found = meetings.locate(Held.of(lead, follower).steps, has_changed=bool(self._changes))
        # A call's module is named from its model's class on.
        named = (e.blamed.place.module or "" for e in self._changes[:1] if e.is_at_its_source)
        return None if found and found.own.name in (e.partition(".")[2] for e in named) else found

    @property
    def changes(self) -> list[Divergence]:
        """Beside a module's, only those of a call that had the same inputs on both stacks."""
        return [
            e for e in self._changes if not self.cause or e.is_of_a_call or e.part is Part.WEIGHTS
        ]

    @functools.cached_property
    def _changes(self) -> list[Divergence]:
        """The first at each line, but for those of a call that is faulty on either stack."""
        first: dict[str, Divergence] = {}
        for each in self.followed.divergences if self.followed else ():
            if not any(_explains(e, each) for e in (*self.old.faults, *self._faults_of_the_new)):
                first.setdefault(each.blamed.place.line, each)
        return list(first.values())

    @property
    def _faults_of_the_new(self) -> list[Finding]:
        """One whose case is wrong on both stacks may still be new to this program."""
        return [each for each in self.new.faults if each.case not in self.old_cases]

    @property
    def has_same_results(self) -> bool:
        """Whether all of them were compared, and none differs by more than rounding."""
        found = self.followed
        if found is None or found.divergences or found.unsettled or found.not_compared():
            return False
        return self.old.ending.is_clean and not (found.lead.is_cut or self.cause)

    @property
    def new_warnings(self) -> list[Warned]:
        def kind(warning: Warned) -> tuple[str, str]:
            return warning.category, signatures.of_message(warning.text)

        seen = set(map(kind, self.old.warnings))
        return list({kind(e): e for e in self.new.warnings if kind(e) not in seen}.values())

    @property
    def doubt(self) -> str | None:
        old, new = self.old, self.new
        if self.is_interrupted:
            return "it was interrupted"
        if self.stray:
            return f"the command picks an interpreter of its own: {self.stray}"
        for name, checked in (("old", old), ("new", new)):
            if why := self._obstacle(checked.ending):
                return f"on the {name} stack {why}"
        if self.fails_on_both:
            return f"on both stacks it {new.ending.words}"
        if not old.coverage.calls or old.trouble:
            return f"on the old stack {old.doubt}"
        if new.trouble or not new.ending.is_clean or not new.coverage.calls:
            return f"on the new stack {new.doubt}"
        if self.followed is None:
            return "the two runs were not followed"
        return self.followed.doubt(old.ending, new.ending) or self._open_question() or new.gap

    def _open_question(self) -> str | None:
        assert self.followed
        old, new, lead = self.old, self.new, self.followed.lead
        if _is_spoilt(old) and _is_spoilt(new):
            return "it turns to NaN or Inf on both stacks, which would hide any change"
        has_fewer_steps = 2 * max(new.steps, lead.steps) < old.steps and not lead.is_cut
        if has_fewer_steps or 2 * new.coverage.calls < old.coverage.calls:
            return "its later runs did far less than the first; it may resume from another folder"
        for each in new.findings:
            where = f"{each.operator} at {each.place.line}"
            if not self.is_new(each) and not self.is_on_both(each):
                return f"{where} is faulty, and the old stack did not get as far"
            has_changed = any(_explains(each, e) for e in self.followed.divergences)
            if has_changed and not self.is_new(each):
                return f"{where} is faulty on both stacks, and gives other values on each"
        return "it turns to NaN or Inf" if _is_spoilt(new) and not self.now_non_finite else None

    def _obstacle(self, ending: Ending) -> str | None:
        return obstacle(
            ending, [each.name for each in self.packages if not (each.old and each.new)]
        )

    @property
    def is_interrupted(self) -> bool:
        runs = (self.followed.lead, self.followed.follower) if self.followed else ()
        return any(each.ending.interrupted for each in (self.old, self.new, *runs))

    @property
    def status(self) -> Exit:
        if self.is_interrupted:
            return Exit.INTERRUPTED
        is_worse = self.new_faults or self.now_fails or self.now_non_finite or self.changes
        found = Transition.BROKE if is_worse or self.cause else Transition.STILL_PASSES
        return transitions.safety([found], is_complete=not self.doubt)


def _explains(finding: Finding, divergence: Divergence) -> bool:
    """Only a fault of the very call does. An update is one call, made of many operators."""
    site = divergence.blamed
    is_update = divergence.part is Part.WEIGHTS and not finding.place.backward
    is_same_call = is_update or finding.subject == site.operator
    # A fault of the backward pass changes no result of the forward pass.
    is_early = finding.place.backward and divergence.part is Part.RESULT and not divergence.origin
    return is_same_call and not is_early and finding.place.line == site.place.line


def _is_spoilt(checked: Checked) -> bool:
    return bool(checked.non_finite and checked.non_finite.is_failure)


def _at_the_same_place(finding: Finding, other: Checked) -> Finding | None:
    for each in (*other.findings, *other.accepted):
        is_same = each.subject == finding.subject or each.operator == finding.operator
        if is_same and each.place.line == finding.place.line:
            return each
    return None


def _behaviour(finding: Finding) -> Behaviour:
    """Sizes are left out, since each stack's run draws its own data."""
    judgement = finding.judgement
    phrase = signatures.of_message(judgement.error) if judgement.error else None
    return Behaviour(judgement.outcome, failure=Failure(judgement.outcome, phrase))
