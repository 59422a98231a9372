"""What is new for one program on another stack, and whether the move is safe for it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import Failure
from torchrepro.model.changes import transitions
from torchrepro.model.changes.transitions import Behaviour, Transition
from torchrepro.model.errors import Exit
from torchrepro.model.programs.checks import Checked, Finding
from torchrepro.model.programs.followed_runs import Followed
from torchrepro.shared.logs.lockstep_log import Divergence, Part, Warned
from torchrepro.shared.messages.outcomes import Outcome


@dataclass(frozen=True)
class Gate:
    old: Checked
    new: Checked
    followed: Followed | None = None
    """None if the runs could not be followed."""

    def is_new(self, finding: Finding) -> bool:
        before = _at_the_same_place(finding, self.old)
        then = _behaviour(before) if before else Behaviour(Outcome.PASS)
        return transitions.between(then, _behaviour(finding)) in transitions.NEW_FAILURES

    @property
    def new_faults(self) -> list[Finding]:
        return list(filter(self.is_new, self.new.findings))

    @property
    def fixed(self) -> list[Finding]:
        """A run that ended early may only not have got as far."""
        gone = [each for each in self.old.findings if not _at_the_same_place(each, self.new)]
        return gone if self.new.ending.is_clean else []

    @property
    def now_fails(self) -> bool:
        """Whether the program ends badly where it did not, other than in a faulty call."""
        old, new = self.old.ending, self.new.ending
        if new.is_clean or new.interrupted or old.interrupted:
            return False
        if any(each.judgement.outcome is not Outcome.WRONG for each in self.new_faults):
            return False
        return old.is_clean or self.new.coverage.calls < self.old.coverage.calls // 2

    @functools.cached_property
    def changes(self) -> list[Divergence]:
        """The first at each line, but for those of a call that is faulty on either stack."""
        findings = [*self.old.faults, *self.new.faults]
        first: dict[str, Divergence] = {}
        for each in self.followed.divergences if self.followed else ():
            if not any(_explains(finding, each) for finding in findings):
                first.setdefault(each.blamed.place.line, each)
        return list(first.values())

    @property
    def new_warnings(self) -> list[Warned]:
        def kind(warning: Warned) -> tuple[str, str]:
            return warning.category, signatures.of_message(warning.text)

        seen = set(map(kind, self.old.warnings))
        return list({kind(e): e for e in self.new.warnings if kind(e) not in seen}.values())

    @property
    def doubt(self) -> str | None:
        if why := self.new.doubt:
            return f"on the new stack {why}"
        if why := self.old.trouble or self.old.gap:
            return f"on the old stack {why}"
        if self.followed is None:
            return "the two runs were not followed"
        return self.followed.doubt(self.old.ending, self.new.ending)

    @property
    def is_interrupted(self) -> bool:
        runs = (self.followed.lead, self.followed.follower) if self.followed else ()
        return any(each.ending.interrupted for each in (self.old, self.new, *runs))

    @property
    def status(self) -> Exit:
        if self.is_interrupted:
            return Exit.INTERRUPTED
        is_worse = self.new_faults or self.now_fails or self.changes
        found = Transition.BROKE if is_worse else Transition.STILL_PASSES
        return transitions.safety([found], is_complete=not self.doubt)


def _explains(finding: Finding, divergence: Divergence) -> bool:
    """A result comes from one call. Gradients and weights come from any call of their line."""
    is_one_call = divergence.part is Part.RESULT and not divergence.origin
    is_same_call = not is_one_call or finding.subject == divergence.blamed.operator
    return is_same_call and finding.place.line == divergence.blamed.place.line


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
