"""A run that was held against a trusted one: what is still to be run, and the verdict."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from torchrepro.model.errors import Exit
from torchrepro.model.programs.coverage import UncheckedCalls
from torchrepro.model.programs.meetings import meetings
from torchrepro.model.programs.meetings.allowances import OWN_NOISE, SLIGHT, Allowance, Noise
from torchrepro.model.programs.meetings.causes import Cause, Symptom, is_scaled
from torchrepro.model.programs.meetings.meetings import Meeting
from torchrepro.model.programs.meetings.pairs import Step
from torchrepro.model.programs.meetings.recordings import Recording, coarsest
from torchrepro.model.programs.obstacles import obstacle
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs.meeting_log import Stage
from torchrepro.shared.operators.formats import FORMATS

_CONTROL_STEPS = 3
_SIDES = ("the trusted run", "it")


@dataclass(frozen=True)
class Held:
    trusted: Recording
    own: Recording
    steps: tuple[Step, ...] = ()
    noises: tuple[Noise | None, Noise | None] = (None, None)
    has_dropout: bool = True
    needs_the_compiler: bool = False
    """Whether the runs agree once neither is compiled."""

    @classmethod
    def of(cls, trusted: Recording, own: Recording, *, has_dropout: bool = True) -> Held:
        trusted = trusted.named_like(own)
        lengths = [run.length - (not run.ending.is_clean) for run in (trusted, own)]
        count = max(lengths) if trusted.ending.is_clean and own.ending.is_clean else min(lengths)
        steps = tuple(Step(trusted, own, number) for number in range(count))
        return cls(trusted, own, steps, has_dropout=has_dropout)

    @property
    def runs(self) -> tuple[Recording, Recording]:
        return self.trusted, self.own

    @functools.cached_property
    def meeting(self) -> Meeting:
        allowance = Allowance((each.format for each in self.runs), *self.noises)
        return meetings.meet(self.steps if self._is_related else (), allowance)

    @functools.cached_property
    def _is_related(self) -> bool:
        theirs, own = ({(e.name, e.shape) for _, e in r.at(0, Stage.START)} for r in self.runs)
        return bool(theirs and own) and 2 * len(theirs & own) >= min(len(theirs), len(own))

    @property
    def is_only_of_calls(self) -> bool:
        """Whether the trusted run uses torch with no model, so that runs can only meet at calls."""
        run = self.trusted
        has_torch = any(each.torch for each in run.processes)
        return run.ending.is_clean and has_torch and not run.has_a_model

    def next_control(self) -> tuple[int, int] | None:
        """Which run is to be made again with more rounding, and for how many steps. Both round."""
        cause = self.meeting.cause
        if cause is None or cause.symptom is Symptom.NO_UPDATE or self.is_interrupted:
            return None
        is_coarser = coarsest(e.format for e in self.runs) != self.trusted.format
        reach = _CONTROL_STEPS if self.meeting.steps <= _CONTROL_STEPS else len(self.steps)
        is_of_the_start = cause.symptom in (Symptom.WEIGHTS, Symptom.DATA)
        for side in (0,) if is_of_the_start else (1, 0) if is_coarser else (0, 1):
            noise = self.noises[side]
            if noise is None or noise.steps < self.meeting.steps:
                return side, reach
            if self.meeting.used > OWN_NOISE:  # The other run's noise could not make up for that.
                break
        return None

    @property
    def may_be_dropouts(self) -> bool:
        """Whether other masks could explain what differs. Equal states can give other masks."""
        if not (self.has_dropout and self.trusted.draws and self.own.draws):
            return False
        cause = self.meeting.cause
        if cause is None or not (cause.is_forward or cause.symptom is Symptom.DATA):
            return self.meeting.is_drowned or (cause is not None and self._is_blind)
        if cause.pair and is_scaled(cause.pair.distance) and cause.pair.own.stage is Stage.RESULT:
            return not cause.pair.own.rows
        plainly = max(8 * FORMATS[self.meeting.format].roundoff, 1e-3)
        is_gross = cause.pair is None or cause.pair.distance.share > plainly
        has_drawn = cause.own.step or cause.own.generators or cause.trusted.generators
        return bool(has_drawn) and (is_gross or not self.next_control())

    @property
    def _is_blind(self) -> bool:
        """Whether no result of the last step showed that the masks were the same."""
        pairs = self.steps[self.meeting.steps - 1].pairs
        return not any(e.own.stage is Stage.RESULT and e.own.is_output for e in pairs)

    @property
    def cause(self) -> Cause | None:
        found = self.meeting.cause
        if found is None or self._has_other_draws or self._unmeasured:
            return None
        return replace(
            found, patterns=found.patterns + ("only when compiled",) * self.needs_the_compiler
        )

    @property
    def _has_other_draws(self) -> bool:
        cause = self.meeting.cause
        if cause is None or not cause.is_forward or self.has_dropout:
            return False
        return cause.own.generators != cause.trusted.generators

    @property
    def _unmeasured(self) -> str | None:
        """A control that failed leaves a slight difference open."""
        cause = self.meeting.cause
        is_slight = cause and cause.pair and cause.pair.distance.share < SLIGHT
        failed = (e.failure for e in self.noises if e and e.reached < self.meeting.steps)
        return next(filter(None, failed), None) if is_slight else None

    @property
    def gaps(self) -> list[UncheckedCalls]:
        found = [*self.meeting.gaps, *(each for run in self.runs for each in run.gaps)]
        if (cause := self.meeting.cause) and self._has_other_draws:
            why = Unchecked(Reason.OTHER_DRAWS)
            found.append(UncheckedCalls(meetings.title(cause.own), why, cause.own.place))
        return found

    @property
    def is_interrupted(self) -> bool:
        controls = (each.is_interrupted for each in self.noises if each)
        return any(each.ending.interrupted for each in self.runs) or any(controls)

    @property
    def now_fails(self) -> bool:
        ending = self.own.ending
        is_known = self.trusted.ending.is_clean and not self.is_interrupted
        return is_known and bool(self.own.ranks) and not (ending.is_clean or obstacle(ending))

    @property
    def doubt(self) -> str | None:
        """Why finding no difference would prove nothing, apart from the gaps."""
        if self.is_interrupted:
            return "it was interrupted"
        for name, run in zip(_SIDES, self.runs, strict=False):
            if trouble := run.trouble:
                return trouble
            if not run.ending.is_clean:
                said = f": {run.said}" if run.said and not run.ending.failure else ""
                return f"{name} {run.ending.words}{said}"
            if not run.has_a_model:
                return f"{name} runs no model"
        if not self._is_related:
            return "the two runs have no model in common: most parameters differ in name or shape"
        if self._unmeasured:
            return f"rounding could not be measured: with more of it, a run {self._unmeasured}"
        if not self.meeting.decided and not self.cause and not self.gaps:
            return "the two runs have no result or gradient in common"
        return None

    def status(self, *, has_gaps: bool) -> Exit:
        if self.is_interrupted:
            return Exit.INTERRUPTED
        if self.cause or self.now_fails:
            return Exit.FAILED
        return Exit.UNKNOWN if self.doubt or has_gaps else Exit.OK
