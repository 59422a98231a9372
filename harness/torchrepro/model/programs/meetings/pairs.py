"""Putting one step of two runs side by side: example by example, and parameter by parameter."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchrepro.model.programs.meetings import distances
from torchrepro.model.programs.meetings.distances import Distance, Values
from torchrepro.model.programs.meetings.recordings import Noted, Recording
from torchrepro.shared.logs.meeting_log import Sketch, Stage

Key = tuple[Stage, str, str]
Call = tuple[int, int]
"""A rank, and a call of a model on it."""
Example = tuple[Call, int]

BACKWARD = (Stage.UPSTREAM, Stage.DOWNSTREAM)
GRADIENTS = (Stage.UNCLIPPED, Stage.GRADIENT)
_OF_EXAMPLES = (Stage.DATA, Stage.INPUT, Stage.RESULT, Stage.PADDING, *BACKWARD)
_KEY_WIDTH = 8
_SAME_EXAMPLE = 0.02
"""One run may have cast its data to bfloat16."""
_MOST_MISSES = 200


@dataclass(frozen=True)
class Pair:
    trusted: Sketch
    own: Sketch
    distance: Distance
    rank: int = 0
    weights: float = 0.0
    """For an update, the norm of the weights that it changed."""

    @property
    def key(self) -> Key:
        return key_of(self.own)


def key_of(sketch: Sketch) -> Key:
    return sketch.stage, sketch.name, sketch.item


class Step:
    def __init__(self, trusted: Recording, own: Recording, number: int) -> None:
        self.trusted, self.own, self.number = trusted, own, number
        self.scales: dict[Example, float] = {}
        """Each example's gradients are this many times the trusted ones from their very start."""
        self.inputs = [
            {(rank, e.call): e for rank, e in run.at(number, Stage.DATA) if not e.item}
            for run in (trusted, own)
        ]
        self.examples, self.lacking, self.strange = _matched(*self.inputs)
        """The trusted run's example for each of the other's, and those that only one run has."""
        self.is_learning = all(run.at(number, Stage.LOSS) for run in (trusted, own))
        self.is_cut = number in trusted.cut_steps | own.cut_steps
        updates = (*trusted.updates.get(number, ()), *own.updates.get(number, ()))
        self.overflowed = any(each.overflowed for each in updates)

    @functools.cached_property
    def pairs(self) -> list[Pair]:
        """Those of examples are in the order in which the run under test met them."""
        found = [*self._of_examples(), *self._of_losses()]
        for stage in (Stage.START, Stage.DROPOUT, *GRADIENTS, Stage.WEIGHTS, Stage.BUFFER):
            found += self._of_parameters(stage)
        skipped = (*BACKWARD, *GRADIENTS) if self.overflowed else ()
        return [each for each in found if each.own.stage not in skipped]

    @functools.cached_property
    def is_split_alike(self) -> bool:
        """Whether both have as many ranks, and as many backward passes on each."""
        ranks = ([r for r, _ in e.at(self.number, Stage.LOSS)] for e in (self.trusted, self.own))
        return next(ranks) == next(ranks)

    def _of_examples(self) -> Iterator[Pair]:
        theirs: dict[tuple[Call, Key], Sketch] = {
            ((rank, each.call), key_of(each)): each
            for rank, each in self.trusted.at(self.number, *_OF_EXAMPLES)
        }
        for rank, own in self.own.at(self.number, *_OF_EXAMPLES):
            if (call := (rank, own.call)) in self.astray:
                continue
            if (twin := self._twins.get(call)) and (other := theirs.get((twin, key_of(own)))):
                is_whole = not (own.rows or other.rows)
                if is_whole and own.shape == other.shape and own.stage not in BACKWARD:
                    yield Pair(
                        other, own, Distance.between(*map(distances.values_of, (other, own))), rank
                    )
            if own.rows and (pair := self._of_rows(call, own, theirs)):
                yield pair

    def _of_rows(
        self, call: Call, own: Sketch, theirs: dict[tuple[Call, Key], Sketch]
    ) -> Pair | None:
        rows_of, first = functools.cache(lambda at: distances.rows_of(theirs[at])), None
        trusted: list[float] = []
        mine: list[float] = []
        for number, row in enumerate(distances.rows_of(own)):
            if (example := self.examples.get((call, number))) is None:
                continue
            other = theirs.get(at := (example[0], key_of(own)))
            if other is None or not other.rows or other.shape != own.shape:
                continue
            first, twin = first or other, rows_of(at)[example[1]]
            twin, row = distances.narrowed(twin, len(row)), distances.narrowed(row, len(twin))
            if own.stage in BACKWARD:  # A micro-batch's mean has a smaller divisor.
                if (call, number) not in self.scales and any(row) and any(twin):
                    self.scales[call, number] = math.hypot(*row) / math.hypot(*twin)
                scale = self.scales.get((call, number), 1.0)
                row = [each / scale for each in row]
            trusted += twin
            mine += row
        return Pair(first, own, Distance.between(trusted, mine), call[0]) if first else None

    @functools.cached_property
    def _twins(self) -> dict[Call, Call]:
        """Calls with the very same examples, whose other tensors can be compared too."""
        found = {}
        for call, first in self.inputs[1].items():
            theirs = [self.examples.get((call, number)) for number in range(first.rows)]
            if theirs[0] and theirs == [
                (theirs[0][0], number) for number in range(self.inputs[0][theirs[0][0]].rows)
            ]:
                found[call] = theirs[0][0]
        return found

    @functools.cached_property
    def astray(self) -> set[Call]:
        """The calls from where the runs stop making the same ones, as after another token.

        Their inputs can be alike by chance, though a cache of earlier ones is not.
        """
        calls = list(zip(*self.inputs, strict=False))
        same = len(list(itertools.takewhile(lambda e: self._twins.get(e[1]) == e[0], calls)))
        is_shuffled = not same or self.is_learning or len(self.trusted.ranks) != len(self.own.ranks)
        return set() if is_shuffled else {own for _, own in calls[same:]}

    def _of_losses(self) -> Iterator[Pair]:
        """Gradients add up over micro-batches, and are averaged over ranks."""
        sides = [run.at(self.number, Stage.LOSS) for run in (self.trusted, self.own)]
        if all(sides):
            totals = (
                [sum(distances.values_of(e)[0] for _, e in side) / len({r for r, _ in side})]
                for side in sides
            )
            firsts = (
                replace(side[0][1], has_nan=any(e.has_nan for _, e in side)) for side in sides
            )
            yield Pair(next(firsts), next(firsts), Distance.between(*totals))

    def _of_parameters(self, stage: Stage) -> Iterator[Pair]:
        theirs, mine = (self._held(run, stage) for run in (self.trusted, self.own))
        for key in (each for each in mine if each[1] not in self._reshaped):
            for rank, (own, values) in mine[key].items() if key in theirs else ():
                other, trusted = theirs[key].get(rank) or next(iter(theirs[key].values()))
                if other.shape != own.shape and values and trusted:
                    continue
                size = math.hypot(*distances.values_of(own)) if stage is Stage.WEIGHTS else 0.0
                yield Pair(other, own, Distance.between(trusted, values), rank, size)

    @functools.cached_property
    def _reshaped(self) -> set[str]:
        """The parameters of which a rank holds a part, with nothing to say which."""
        starts = (each for run in (self.trusted, self.own) for _, each in run.at(0, Stage.START))
        shapes = Counter(name for name, _ in {(each.name, each.shape) for each in starts})
        return {name for name, count in shapes.items() if count > 1}

    def _held(self, run: Recording, stage: Stage) -> dict[Key, dict[int, tuple[Sketch, Values]]]:
        """The last sketch of each parameter on each rank. For weights, what the step changed."""
        found: dict[Key, dict[int, tuple[Sketch, Values]]] = defaultdict(dict)
        before = _weights_before(run, self.number) if stage is Stage.WEIGHTS else None
        for rank, each in run.at(self.number, stage):
            values = distances.values_of(each) if all(each.shape) else ()
            if before is not None:
                if (earlier := before.get((rank, each.name))) is None:
                    continue
                values = distances.minus(values, distances.values_of(earlier))
            found[key_of(each)][rank] = each, values
        if stage in GRADIENTS and any(each.reduces for each in run.updates.get(self.number, ())):
            for key, ranks in found.items():
                whole = distances.mean([values for _, values in ranks.values()])
                found[key] = {rank: (each, whole) for rank, (each, _) in ranks.items()}
        return found


def _weights_before(run: Recording, step: int) -> dict[tuple[int, str], Sketch]:
    earlier: list[Noted] = []
    for number in range(step + 1):
        earlier += run.at(number, Stage.START, *[Stage.WEIGHTS] * (number < step))
    return {(rank, each.name): each for rank, each in earlier}


def _matched(
    theirs: dict[Call, Sketch], own: dict[Call, Sketch]
) -> tuple[dict[Example, Example], set[Example], set[Example]]:
    """By their values, since a sampler deals examples out as it likes. Twins go in their order."""
    pool = dict(_examples(theirs))
    alike: dict[object, list[Example]] = defaultdict(list)
    for example, (shape, row) in pool.items():
        alike[shape, _rounded(row)].append(example)
    found: dict[Example, Example] = {}
    strange: set[Example] = set()
    for example, (shape, row) in _examples(own):
        if twins := alike.get((shape, _rounded(row))):
            found[example] = twins[0]
            twins.append(twins.pop(0))
            continue
        near = ((math.dist(row, v[1]), k) for k, v in pool.items() if v[0] == shape)
        error, nearest = min(
            near if len(strange) < _MOST_MISSES else (), default=(math.inf, example)
        )
        if error <= _SAME_EXAMPLE * math.hypot(*row):
            found[example] = nearest
        else:
            strange.add(example)
    met = set(found.values())
    return found, {e for twins in alike.values() if met.isdisjoint(twins) for e in twins}, strange


def _examples(inputs: dict[Call, Sketch]) -> Iterator[tuple[Example, tuple[object, Values]]]:
    for call, sketch in inputs.items():
        for number, row in enumerate(distances.rows_of(sketch)):
            key = (*distances.narrowed(row, _KEY_WIDTH), *[0.0] * _KEY_WIDTH)[:_KEY_WIDTH]
            yield (call, number), ((sketch.shape, sketch.learns), key)


def _rounded(row: Values) -> str:
    return " ".join(f"{each:.4g}" for each in row)
