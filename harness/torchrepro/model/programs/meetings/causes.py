"""Which of a step's differences is the cause of the others, and what its pattern is."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from torchrepro.model.programs.meetings.allowances import Allowance
from torchrepro.model.programs.meetings.distances import Distance, values_of
from torchrepro.model.programs.meetings.pairs import BACKWARD, GRADIENTS, Call, Pair, Step
from torchrepro.shared.logs.meeting_log import Sketch, Stage, Uncleared
from torchrepro.shared.operators.formats import is_float

_GROSS = 0.5
_WORDS = {2.0: "twice", 0.5: "half", -1.0: "the negative of"}


class Symptom(Enum):
    WEIGHTS = "starts from other weights"
    DATA = "sees other data"
    INPUT = "gets other inputs"
    DROPOUT = "has another rate of dropout"
    RESULT = "gives another result"
    LOSS = "differs"
    BACKWARD = "passes another gradient back"
    GRADIENT = "has another gradient"
    UPDATE = "gets another update"
    NO_UPDATE = "is never updated"
    BUFFER = "holds other values"


@dataclass(frozen=True)
class Cause:
    symptom: Symptom
    trusted: Sketch
    own: Sketch
    detail: str
    patterns: tuple[str, ...] = ()
    pair: Pair | None = None

    @property
    def is_forward(self) -> bool:
        return self.symptom in (Symptom.INPUT, Symptom.RESULT, Symptom.LOSS)


class Differences:
    """Those of one step in which something differs that decides."""

    def __init__(self, step: Step, differing: Sequence[Pair], allowance: Allowance) -> None:
        self._allowance = allowance
        self._step, self._differing, self._all = step, differing, set(map(id, differing))

    def _at(self, *stages: Stage) -> list[Pair]:
        return [each for each in self._differing if each.own.stage in stages]

    def first(self) -> Cause:
        ways = [self._forward, self._loss, self._backward, self._gradient, self._update]
        if not self._at(*GRADIENTS):
            ways.remove(self._backward)
        return next(filter(None, (way() for way in ways)))

    def inside(self) -> Cause | None:
        return self._forward() or self._backward()

    def _cause(self, symptom: Symptom, pair: Pair, noun: str, *patterns: str | None) -> Cause:
        alike = [each for each in self._step.pairs if each.key == pair.key]
        wrong = {each.rank for each in alike if id(each) in self._all}
        if right := {each.rank for each in alike} - wrong:
            patterns += (f"rank {min(wrong)} differs from rank {min(right)}",)
        elif others := [e.rank for e in alike if e.own.call < 0 and _is_apart(e.own, pair.own)]:
            patterns += (f"rank {others[0]} differs from rank {pair.rank}",)
        words = detail(pair, noun, is_a_scale=self._allowance.is_a_slight_scale(pair))
        return Cause(symptom, pair.trusted, pair.own, words, tuple(filter(None, patterns)), pair)

    def _of_the_module(self, cause: Cause, name: str) -> Cause:
        """Blames the innermost module that holds `name`, for what its own code did."""
        assert cause.pair
        call = (cause.pair.rank, cause.own.call)
        own = (each for each in self._step.pairs if (each.rank, each.own.call) == call)
        results = (e for e in own if e.own.stage is Stage.RESULT and _holds(e.own.name, name))
        blamed = max(results, key=lambda each: len(each.own.name), default=cause.pair)
        drawn = ((blamed.trusted, cause.trusted), (blamed.own, cause.own))
        trusted, mine = (replace(each, generators=first.generators) for each, first in drawn)
        return replace(cause, trusted=trusted, own=mine)

    def _forward(self) -> Cause | None:
        padded = None
        for pair in self._at(Stage.DATA, Stage.DROPOUT, Stage.INPUT, Stage.RESULT, Stage.PADDING):
            if pair.own.stage is Stage.DATA:
                return self._cause(Symptom.INPUT, pair, pair.own.item or "input")
            if pair.own.stage is Stage.DROPOUT:
                return self._cause(Symptom.DROPOUT, pair, "rate")
            if pair.own.stage is Stage.PADDING:
                padded = padded or pair
            elif not (self._is_undone(pair) or self._is_the_loss(pair)):
                if padded and pair.own.shape[:1] != (-1,) and padded.key[1] != pair.key[1]:
                    break
                if pair.own.stage is Stage.INPUT:
                    found = self._cause(Symptom.RESULT, pair, f"input of {pair.own.name}")
                    return self._of_the_module(found, pair.own.name.rpartition(".")[0])
                return self._cause(Symptom.RESULT, pair, pair.own.item)
        if padded and (self._at(Stage.RESULT) or self._at(Stage.LOSS)):
            return self._cause(Symptom.RESULT, padded, padded.own.item, "only in padded rows")
        return None

    def _is_the_loss(self, pair: Pair) -> bool:
        """A model's own loss may be scaled before `backward()`, which has the one that counts."""
        own = pair.own
        return (
            own.is_output
            and own.learns
            and self._step.is_learning
            and not (own.rows or own.shape)
            and bool(self._at(Stage.LOSS, *GRADIENTS))
        )

    def _is_undone(self, pair: Pair) -> bool:
        """A gross difference that ends in the next module out is only work done elsewhere."""
        outer = (
            each
            for each in self._step.pairs
            if each.own.stage is Stage.RESULT
            and (each.rank, each.own.call) == (pair.rank, pair.own.call)
            and _is_inside(pair.own.name, each.own.name)
        )
        nearest = max(outer, key=lambda each: len(each.own.name), default=None)
        return bool(pair.distance.share > _GROSS and nearest and id(nearest) not in self._all)

    def _loss(self) -> Cause | None:
        """Runs that split a step otherwise may scale their losses so too, and undo that later."""
        losses, scale = self._at(Stage.LOSS), self._common_scale()
        for pair in losses:
            follows = scale is None or math.isclose(scale, 1 + pair.distance.gain, rel_tol=0.05)
            if follows or self._step.is_split_alike:
                return self._cause(Symptom.LOSS, pair, "loss", self._weighting(), self._scaling())
        return None

    def _backward(self) -> Cause | None:
        found = self._at(*BACKWARD)
        if not found:
            return None
        first = found[0]
        # These modules read the tensor whose gradient is the first to differ.
        twins = [e for e in found if e.own.values == first.own.values]
        readers = [e.own.name for e in twins if e.own.stage is Stage.DOWNSTREAM]
        readers = [e for e in readers if not any(_is_inside(other, e) for other in readers)]
        if readers:
            name = readers[0] if len(readers) == 1 else _holder(readers)
        elif any(each.own.is_output for each in twins):
            loss = next((e for e in self._step.pairs if e.own.stage is Stage.LOSS), first)
            words = detail(first, "gradient of the model's result")
            return Cause(Symptom.BACKWARD, loss.trusted, loss.own, words, (), first)
        else:
            name = min((each.own.name for each in twins), key=len).rpartition(".")[0]
        noun = "its input" if readers == [name] else f"{first.own.name}'s {first.own.item}"
        return self._of_the_module(
            self._cause(Symptom.BACKWARD, first, f"gradient of {noun}"), name
        )

    def _gradient(self) -> Cause | None:
        found = self._at(Stage.UNCLIPPED) or self._at(Stage.GRADIENT)
        if not found:
            return None
        # The backward pass reaches the last parameter first.
        pair = min(reversed(found), key=lambda each: each.rank)
        is_clipped = any(each.own.stage is Stage.UNCLIPPED for each in self._step.pairs)
        when = "only after clipping" if is_clipped and not self._at(Stage.UNCLIPPED) else None
        if not all(pair.own.shape):
            return self._cause(Symptom.NO_UPDATE, pair, "gradient")
        mark, step = Uncleared(self._step.number), self._step
        if mark in step.own.all(Uncleared) and mark not in step.trusted.all(Uncleared):
            when = "the last step's gradients were not cleared"
        patterns = (self._weighting(), self._scaling(), when)
        return self._cause(Symptom.GRADIENT, pair, "gradient", *patterns)

    def _update(self) -> Cause | None:
        for pair in self._at(Stage.WEIGHTS):
            symptom = Symptom.UPDATE if pair.distance.own else Symptom.NO_UPDATE
            return self._cause(symptom, pair, "update", "its gradient agrees")
        return next((self._cause(Symptom.BUFFER, e, "buffer") for e in self._differing), None)

    def _common_scale(self) -> float | None:
        """That of all gradients, if they have one."""
        stage = Stage.UNCLIPPED if self._at(Stage.UNCLIPPED) else Stage.GRADIENT
        found = [
            e.distance for e in self._step.pairs if e.own.stage is stage and e.distance.trusted
        ]
        scale = statistics.median(each.gain for each in found) if self._at(stage) and found else 0
        fit = [e for e in found if is_scaled(e) and math.isclose(e.gain, scale, rel_tol=0.1)]
        return 1 + scale if len(fit) > 0.75 * len(found) else None

    def _scaling(self) -> str | None:
        scale = self._common_scale()
        return None if scale is None else f"every gradient is {times(scale)} the trusted gradient"

    def _weighting(self) -> str | None:
        """Within each micro-batch all examples have one factor, but the micro-batches have not."""
        parts: dict[tuple[Call, Call], list[float]] = defaultdict(list)
        for example, scale in self._step.scales.items():
            parts[example[0], self._step.examples[example][0]].append(scale)
        means = [statistics.fmean(each) for each in parts.values()]
        within = max((max(each) / min(each) - 1 for each in parts.values()), default=0.0)
        if len(means) < 2 or max(means) / min(means) - 1 < max(3 * within, 0.01):
            return None
        usual = statistics.fmean(means)
        return (
            f"micro-batches or ranks weigh from {min(means) / usual:.2f} to "
            f"{max(means) / usual:.2f} times their share, as in a mean of means"
        )


def is_scaled(distance: Distance) -> bool:
    return 3 * distance.residue < abs(distance.gain) * distance.trusted


def detail(pair: Pair, noun: str, *, is_a_scale: bool = False) -> str:
    """It may be posted, so it holds no element's value."""
    distance = pair.distance
    if pair.own.has_nan != pair.trusted.has_nan:
        return f"the {noun} has NaN only in {'this' if pair.own.has_nan else 'the trusted'} run"
    if not (distance.own and distance.trusted):
        return f"the {noun} is zero or missing in {'the trusted' if distance.own else 'this'} run"
    if not is_float(pair.own.dtype) and distance.count > 1:
        return f"its {noun} holds other numbers"
    if is_a_scale or is_scaled(distance):
        return f"the {noun} is {times(1 + distance.gain)} the trusted {noun.partition(' ')[0]}"
    percent = 100 * distance.error / distance.trusted
    return f"the {noun} is off by {percent:{'.2g' if percent < 10 else ',.0f'}}%"


def times(scale: float) -> str:
    words = next((v for k, v in _WORDS.items() if math.isclose(scale, k, rel_tol=0.01)), None)
    digits = max(3, 2 - math.floor(math.log10(abs(scale - 1) or 1)))
    return words or f"{scale:{f'.{digits}g' if scale < 100 else ',.0f'}} times"


def _is_apart(one: Sketch, other: Sketch) -> bool:
    return (
        one.stage is not Stage.LOSS and Distance.between(*map(values_of, (one, other))).share > 1e-3
    )


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and _holds(outer, name)


def _holds(outer: str, name: str) -> bool:
    return name == outer or (name.startswith(f"{outer}.") if outer else not name.startswith("#"))


def _holder(names: Sequence[str]) -> str:
    outer = names[0]
    while outer and not all(_holds(outer, each) for each in names):
        outer = outer.rpartition(".")[0]
    return outer
