"""How far apart two tensors are, by their sketches."""

from __future__ import annotations

import base64
import math
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.shared.logs.meeting_log import Sketch

Values = Sequence[float]


@dataclass(frozen=True)
class Distance:
    trusted: float
    own: float
    error: float
    """The norms of the two, and of their difference."""
    count: int

    @classmethod
    def between(cls, trusted: Values, own: Values) -> Distance:
        """No values stand for zeros, as a missing gradient does."""
        trusted, own = tuple(trusted or [0.0] * len(own)), tuple(own or [0.0] * len(trusted))
        count = len(trusted) - trusted.count(0.0)
        return cls(math.hypot(*trusted), math.hypot(*own), math.dist(trusted, own), max(count, 1))

    @property
    def size(self) -> float:
        return max(self.trusted, self.own)

    @property
    def share(self) -> float:
        """The error, relative to the larger of the two."""
        return self.error / self.size if self.error else 0.0

    @property
    def gain(self) -> float:
        """By how much the trusted values must be scaled up to come nearest."""
        if not self.trusted:
            return 0.0
        return (self.own**2 - self.trusted**2 - self.error**2) / (2 * self.trusted**2)

    @property
    def residue(self) -> float:
        """The error that no scale explains."""
        return math.sqrt(max(self.error**2 - (self.gain * self.trusted) ** 2, 0.0))


def values_of(sketch: Sketch) -> Values:
    return array("f", base64.b64decode(sketch.values))


def rows_of(sketch: Sketch) -> list[Values]:
    values = values_of(sketch)
    width = len(values) // (sketch.rows or 1)
    return [values[start : start + width] for start in range(0, len(values), width)]


def narrowed(row: Values, width: int) -> Values:
    """What a sketch with fewer sums would have held."""
    while len(row) > width:
        half = len(row) // 2
        row = list(map(operator.add, row[:half], row[half:]))
    return row


def minus(one: Values, other: Values) -> Values:
    return list(map(operator.sub, one, other))


def mean(several: Sequence[Values]) -> Values:
    return [sum(each) / len(several) for each in zip(*several, strict=False)]
