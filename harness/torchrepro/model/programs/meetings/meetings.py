"""Whether a run is the trusted one up to rounding: its first cause, or what stays unknown.

What the runs come to decides: gradients, updates, and the results that nothing learns from. The
modules inside only locate a difference, since two runs may share their work out in other ways.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchrepro.model.programs.coverage import UncheckedCalls
from torchrepro.model.programs.meetings import causes
from torchrepro.model.programs.meetings.allowances import Allowance
from torchrepro.model.programs.meetings.causes import Cause, Differences, Symptom
from torchrepro.model.programs.meetings.pairs import BACKWARD, GRADIENTS, Key, Pair, Step, key_of
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs.meeting_log import Sketch, Stage

_DECIDING = (*GRADIENTS, Stage.WEIGHTS, Stage.BUFFER, Stage.DROPOUT)
_INSIDE = (Stage.INPUT, Stage.RESULT, Stage.PADDING, *BACKWARD)
_OF_A_TIE = 0.03
"""One element of a thousand. Among fewer, a tie is all but unheard of."""
_PLAINLY = 3.0
_AS_FAR_AS_ZEROS = 0.5
"""Noise of this share leaves an allowance that zeros would pass."""


@dataclass
class Meeting:
    format: str
    steps: int = 0
    """As far as the runs were compared."""
    points: int = 0
    decided: int = 0
    cause: Cause | None = None
    used: float = 0.0
    """How many times its allowance the furthest point that decides has used in that step."""
    effects: int = 0
    """The other points that differ in that step."""
    gaps: list[UncheckedCalls] = field(default_factory=list)
    harmless: dict[Key, Pair] = field(default_factory=dict)
    """Differences in steps that came to the same."""
    ties: int = 0
    """The steps whose gradients differ as they do when a near tie falls the other way."""
    closest: float = 0.0
    """The largest share of its allowance that a point used, among those that decide."""

    def leave(self, sketch: Sketch, reason: Reason) -> None:
        self.gaps.append(UncheckedCalls(title(sketch), Unchecked(reason), sketch.place))

    @property
    def is_drowned(self) -> bool:
        return any(each.why.reason is Reason.UNREPEATABLE for each in self.gaps)


def title(sketch: Sketch) -> str:
    return "the loss" if sketch.stage is Stage.LOSS else sketch.name or "the model"


def meet(steps: Sequence[Step], allowance: Allowance) -> Meeting:
    """It ends at the first step that differs, since the weights may part there."""
    found = Meeting(allowance.format)
    for step in steps:
        used = {id(each): allowance.used(each) for each in step.pairs}
        differing = [each for each in step.pairs if used[id(each)] > 1]
        deciding = [each for each in step.pairs if _decides(step, each, allowance)]
        found.steps += 1
        found.points, found.decided = found.points + len(used), found.decided + len(deciding)
        if not allowance.repeats:
            found.leave(next(iter(step.inputs[0].values()), step.pairs[0].own), Reason.UNREPEATABLE)
            break
        found.cause = _other_start(step, differing) or _never_updated(step)
        beyond = [each for each in deciding if used[id(each)] > 1]
        if beyond and allowance.chooses and _is_a_near_tie(beyond, step, steps, allowance):
            found.ties += 1
            deciding = [each for each in deciding if used[id(each)] <= 1]
        elif wrong := set(map(id, beyond)):
            new = [
                each for each in differing if each.key not in found.harmless or id(each) in wrong
            ]
            found.cause = (
                found.cause or _other_data(step) or Differences(step, new, allowance).first()
            )
            found.used = max(used[each] for each in wrong)
            found.effects = len({each.key for each in new}) - 1
        elif not (step.number or step.is_learning or step.astray):
            found.cause = found.cause or _other_data(step)
        if found.cause:
            break
        found.closest = max([found.closest, *(used[id(each)] for each in deciding)])
        found.harmless = {each.key: each for each in differing} | found.harmless
        for each in _unmatched_calls(step):
            found.leave(each, Reason.UNMATCHED)
        lost = [(each, Reason.UNMATCHED) for each in _unmatched_gradients(step)]
        lost += [(each.own, Reason.NAN_IN_BOTH) for each in deciding if each.own.has_nan][:1]
        lost += [(deciding[0].own, Reason.UNREPEATABLE)] if _is_drowned(deciding, allowance) else []
        for each, reason in lost:
            found.leave(each, reason)
        if lost:
            break
    if steps and all(each.overflowed for each in steps if each.is_learning):
        for _, each in steps[0].own.at(0, Stage.LOSS)[:1]:
            found.leave(each, Reason.OVERFLOWED)
    return found


def locate(steps: Sequence[Step], *, has_changed: bool) -> Cause | None:
    """For runs in lockstep, where each call that both make has put their rounding right again."""
    for step in steps:
        allowance = Allowance((step.trusted.format, step.own.format), None, None)
        inner = [each for each in step.pairs if each.own.stage in _INSIDE]
        slight = [each for each in inner if allowance.is_a_slight_scale(each)]
        if has_changed or slight:
            differing = [e for e in inner if e in slight or allowance.used(e) > _PLAINLY]
            if cause := Differences(step, differing, allowance).inside():
                return cause
    return None


def _decides(step: Step, pair: Pair, allowance: Allowance) -> bool:
    own = pair.own
    if own.stage is Stage.LOSS:
        return step.is_split_alike
    is_output = own.stage is Stage.RESULT and own.is_output
    if own.stage in _DECIDING or (is_output and not (own.learns and step.is_learning)):
        return True
    # A gross difference would show in the gradients, but their rounding can hide this one.
    return allowance.is_a_slight_scale(pair)


def _is_a_near_tie(
    beyond: list[Pair], step: Step, steps: Sequence[Step], allowance: Allowance
) -> bool:
    """One element on the other side of a kink moves gradients a little, and in that step alone."""
    if any(e.own.stage not in GRADIENTS or e.distance.share > _OF_A_TIE for e in beyond):
        return False
    keys = {each.key for each in beyond}
    others = (*steps[step.number + 1 :], *reversed(steps[: step.number]))
    again = next(filter(None, ([e for e in each.pairs if e.key in keys] for each in others)), [])
    return bool(again) and all(allowance.used(each) <= 1 for each in again)


def _is_drowned(deciding: list[Pair], allowance: Allowance) -> bool:
    sized = [e for e in deciding if e.own.stage is not Stage.WEIGHTS and e.distance.size]
    shares = [allowance.noise(each) / each.distance.size for each in sized]
    return bool(shares) and statistics.median(shares) > _AS_FAR_AS_ZEROS


def _other_start(step: Step, differing: list[Pair]) -> Cause | None:
    found = [each for each in differing if each.own.stage is Stage.START]
    if not found:
        return None
    count = len({each.key for each in step.pairs if each.own.stage is Stage.START})
    first, ranks = found[0], {each.rank for each in found}
    patterns = [f"{len({each.key for each in found}):,} of {count:,} parameters and buffers differ"]
    patterns += [f"rank {min(ranks)} differs from rank 0"] * (0 not in ranks)
    words = causes.detail(first, "value")
    return Cause(Symptom.WEIGHTS, first.trusted, first.own, words, tuple(patterns), first)


def _never_updated(step: Step) -> Cause | None:
    """A parameter that both runs have, and that only one of them hands to an optimizer."""
    runs = (step.trusted, step.own)
    if any(run.is_compiled and not run.updates for run in runs):  # A graph may hold the update.
        return None
    known = [{e.name: e for _, e in run.at(0, Stage.START)} for run in runs]
    moved = [{e.name: e for _, e in run.at(step.number, Stage.WEIGHTS)} for run in runs]
    for side in (0, 1) if all(run.at(step.number, Stage.LOSS) for run in runs) else ():
        learnt = {e.name for _, e in runs[side].at(step.number, Stage.GRADIENT) if all(e.shape)}
        names = [e for e in moved[side] if e in known[1 - side] and e not in moved[1 - side]]
        names = [each for each in names if each in learnt]
        # One that keeps copies of the weights updates those.
        if names and moved[1 - side].keys() <= known[side].keys():
            sketches = moved[side][names[0]], replace(known[1 - side][names[0]], step=step.number)
            count = (f"as are {len(names) - 1:,} more",) if names[1:] else ()
            if side:
                words = "the trusted run never updates it"
                return Cause(Symptom.UPDATE, *sketches[::-1], words, count)
            return Cause(Symptom.NO_UPDATE, *sketches, "no optimizer's step has it", count)
    return None


def _other_data(step: Step) -> Cause | None:
    """Inputs of other shapes may be the same data, padded or packed in another way."""
    theirs, own = step.inputs
    kinds = [{call: (e.shape, e.learns) for call, e in side.items()} for side in step.inputs]
    shared = set(kinds[0].values()) & set(kinds[1].values())
    counts = [sum(each.rows for each in side.values()) for side in step.inputs]
    lost = sum(kinds[0][call] in shared for call, _ in step.lacking)
    strange = sum(kinds[1][call] in shared and call not in step.astray for call, _ in step.strange)
    if step.is_cut or not (strange or (lost and not step.astray)):
        return None
    words = f"{strange:,} of its {counts[1]:,} examples are not the trusted run's"
    words = words if strange else f"it lacks {lost:,} of the trusted run's {counts[0]:,} examples"
    return Cause(Symptom.DATA, next(iter(theirs.values())), next(iter(own.values())), words)


def _unmatched_gradients(step: Step) -> Iterator[Sketch]:
    met = {each.key for each in step.pairs}
    for run in () if step.overflowed else (step.trusted, step.own):
        gradients = [e for _, e in run.at(step.number, Stage.GRADIENT) if all(e.shape)]
        yield from (each for each in gradients if key_of(each) not in met)
        if not gradients:
            yield from (each for _, each in run.at(step.number, Stage.LOSS)[:1])


def _unmatched_calls(step: Step) -> Iterator[Sketch]:
    """Those whose results would decide, but for examples or a model that only one run has."""
    met = {each.key[:2] for each in step.pairs}
    for run, alone in ((step.trusted, step.lacking), (step.own, step.strange)):
        calls = {call for call, _ in alone if not step.is_cut} | step.astray
        for rank, each in run.at(step.number, Stage.RESULT):
            is_alone = (rank, each.call) in calls or (each.stage, each.name) not in met
            if is_alone and each.is_output and not (each.learns and step.is_learning):
                yield each
