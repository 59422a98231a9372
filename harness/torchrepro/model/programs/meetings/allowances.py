"""How far rounding may move each point. It is one allowance for all steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torchrepro.model.programs.meetings.distances import Distance
from torchrepro.model.programs.meetings.pairs import Key, Pair, Step
from torchrepro.model.programs.meetings.recordings import Recording, coarsest
from torchrepro.shared.logs.meeting_log import LEAST_NOISE, Chooses, Stage
from torchrepro.shared.operators.formats import FORMATS

_SPREADS = 3.0
_FEW = 16
"""So few numbers can all but cancel, or have next to no noise, by chance."""
OWN_NOISE = 16.0
"""The run under test may be this much noisier than the trusted one. More is no rounding."""
_OF_AN_UPDATE = 1e-4
"""Adam's correction of its bias is this far off where it is computed in float32."""
_LEAST_SCALE = 2e-6
SLIGHT = 0.1


class Noise:
    """What a control's rounding did to each point, in the steps that it ran."""

    def __init__(self, control: Recording, bases: Sequence[Recording], steps: int) -> None:
        """It runs uncompiled, so a compiler's fault must not pass for noise: the nearer counts."""
        self.format, self.steps, ending = control.format, steps, control.ending
        self.reached = control.length - (not ending.is_clean)
        self.failure = None if ending.is_clean else ending.words
        self.chooses = bool(control.all(Chooses))
        self.is_interrupted = ending.interrupted
        self.repeats = True
        """Whether it started from the weights of its base, and saw the same data."""
        self._moved: dict[Key, list[Pair]] = {}
        for base in bases:
            moved: dict[Key, list[Pair]] = defaultdict(list)
            for number in range(min(self.reached, base.length)):
                step = Step(base, control, number)
                if base is bases[0] and not number:
                    starts = (e.distance.share for e in step.pairs if e.own.stage is Stage.START)
                    is_strange = any(call not in step.astray for call, _ in step.strange)
                    self.repeats = max(starts, default=0) < LEAST_NOISE and not is_strange
                for pair in step.pairs:
                    moved[pair.key].append(pair)
            for key, found in moved.items():
                self._moved[key] = min(self._moved.get(key, found), found, key=_share)

    def _like(self, pair: Pair) -> list[Distance]:
        """One call on odd inputs, such as zeros, must not widen the allowance of the others."""
        found, call = self._moved.get(pair.key, []), (pair.own.step, pair.own.call)
        if found and pair.own.call >= 0 and pair.distance.count >= _FEW:
            usual = sorted(found, key=lambda each: each.distance.share)[len(found) // 2]
            found = [usual, *(each for each in found if (each.own.step, each.own.call) == call)]
        return [each.distance for each in found]

    def scale_at(self, pair: Pair) -> float:
        return max((abs(each.gain) for each in self._like(pair)), default=0.0)

    def at(self, pair: Pair) -> float:
        found, distance = self._like(pair), pair.distance
        # A gradient that is zero but for rounding has no size for its noise to be a share of.
        errors = [each.error for each in found if distance.count < _FEW or each.share > 0.5]
        return max([0.0, *errors, *(each.share * distance.size for each in found)])


class Allowance:
    def __init__(self, formats: Iterable[str], trusted: Noise | None, own: Noise | None) -> None:
        self._trusted, self._own = trusted, own
        self._noises = [each for each in (trusted, own) if each]
        self.chooses = any(each.chooses for each in self._noises)
        self.repeats = trusted is None or trusted.repeats
        self.format = coarsest([*formats, *(each.format for each in self._noises)])

    def noise(self, pair: Pair) -> float:
        trusted, own = (each.at(pair) if each else 0.0 for each in (self._trusted, self._own))
        if trusted and self._trusted and self._own:
            coarser = max(_unit(self._own.format) / _unit(self._trusted.format), 1.0)
            own = min(own, OWN_NOISE * coarser * trusted)
        return max(trusted, own)

    def used(self, pair: Pair) -> float:
        """The share of its allowance that a point uses, by the strictest test."""
        distance, stage = pair.distance, pair.own.stage
        if pair.own.has_nan != pair.trusted.has_nan:
            return math.inf
        if not distance.error:
            return 0.0
        stored = coarsest([pair.own.dtype, pair.trusted.dtype])
        noise = self.noise(pair) * (1 + 2 / math.sqrt(distance.count))
        if stage in (Stage.START, Stage.DROPOUT) or (stage is Stage.DATA and not pair.own.item):
            return distance.share / (2 * _unit(stored))
        if stage is Stage.WEIGHTS:
            return distance.error / (_SPREADS * noise + _of_an_update(pair, stored))
        least = self._least(distance)
        as_a_whole = distance.error / max(_SPREADS * noise, least)
        scaled = abs(distance.gain) * distance.trusted / max(_SPREADS / 2 * noise, least)
        return max(as_a_whole, scaled if distance.count >= _FEW else 0.0, self._used_by_scale(pair))

    def is_a_slight_scale(self, pair: Pair) -> bool:
        """Whether it is off by a few percent at most, and apart from that only by rounding."""
        distance = pair.distance
        if self._used_by_scale(pair) <= 1 or distance.share > SLIGHT:
            return False
        return distance.residue < max(_SPREADS * self.noise(pair), self._least(distance))

    def _least(self, distance: Distance) -> float:
        return 4 * _unit(self.format) * distance.size

    def _used_by_scale(self, pair: Pair) -> float:
        """Rounding moves a result's elements up and down alike, so a scale shows far below it."""
        distance = pair.distance
        if (
            pair.own.stage not in (Stage.INPUT, Stage.RESULT)
            or distance.count < _FEW
            or not distance.trusted
        ):
            return 0.0
        roundoff, rest = FORMATS[self.format].roundoff, distance.residue / distance.trusted
        # The errors of one row share its normaliser. In float32 those of a long sum lean one way.
        share = (0.25 if roundoff > LEAST_NOISE else 3.0) + 6 / math.sqrt(distance.count)
        measured = (_SPREADS * each.scale_at(pair) for each in self._noises)
        return abs(distance.gain) / max(1.5 * roundoff, _LEAST_SCALE, share * rest, *measured)


def _of_an_update(pair: Pair, stored: str) -> float:
    distance, of_storing = pair.distance, FORMATS[stored].roundoff * pair.weights
    if stored == "float32":
        of_storing *= 4
    elif pair.own.dtype == pair.trusted.dtype:  # Both lose the same small changes.
        of_storing = min(of_storing, 0.3 * distance.size)
    return of_storing + max(_OF_AN_UPDATE, 4 * FORMATS[stored].roundoff) * distance.size


def _share(found: Sequence[Pair]) -> float:
    return max(each.distance.share for each in found)


def _unit(name: str) -> float:
    return max(FORMATS[name].roundoff, LEAST_NOISE)
