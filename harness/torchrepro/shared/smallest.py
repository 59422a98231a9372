"""The search for the smallest whole numbers at which something fails. Both sides import it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Arguments = Mapping[str, Any]
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Size:
    """A whole-number argument, or one entry of an argument that is a sequence."""

    argument: str
    index: int | None = None

    @property
    def name(self) -> str:
        return self.argument if self.index is None else f"{self.argument}[{self.index}]"

    def of(self, arguments: Arguments) -> int:
        value = arguments[self.argument]
        return int(value if self.index is None else value[self.index])

    def set(self, arguments: Arguments, value: int) -> dict[str, Any]:
        if self.index is None:
            return {**arguments, self.argument: value}
        items = list(arguments[self.argument])
        items[self.index] = value
        return {**arguments, self.argument: items}


def sizes(arguments: Arguments) -> list[Size]:
    """The numbers above 1. A size of 0 is a different bug, and a negative number is no size."""
    found = []
    for name, value in arguments.items():
        if type(value) is int:
            found.append(Size(name))
        elif isinstance(value, list) and all(type(each) is int for each in value):
            found += [Size(name, index) for index in range(len(value))]
    return [each for each in found if each.of(arguments) > 1]


def smallest(start: Arguments, fails: Callable[[Arguments], bool]) -> dict[str, Any]:
    """Arguments that fail, none of whose numbers fails at one less. `fails` should remember."""
    best = dict(start)
    for size in sizes(best):  # Trying 1 for each comes first, so that later runs are small.
        if fails(size.set(best, 1)):
            best = size.set(best, 1)
    for round_ in range(_MOST_ROUNDS):
        before = best
        for size in sizes(best):
            if not round_ or fails(size.set(best, size.of(best) - 1)):
                best = size.set(best, _least(size, best, fails))
        if best == before:
            break
    return best


def doublings(least: Arguments, start: Arguments) -> Iterator[Arguments]:
    """The steps between `least` and `start`, each with every size doubled up to its start."""
    arguments = least
    while True:
        for size in sizes(start):
            arguments = size.set(arguments, min(2 * size.of(arguments), size.of(start)))
        if arguments == start:
            return
        yield arguments


def _least(size: Size, arguments: Arguments, fails: Callable[[Arguments], bool]) -> int:
    """Powers of two come first: they are cheap, divide evenly, and are where limits lie."""

    def fails_at(value: int) -> bool:
        return fails(size.set(arguments, value))

    low, high = 0, size.of(arguments)
    power = 1
    while power < high and not fails_at(power):
        low, power = power, power * 2
    high = min(high, power)
    for guess in (high - 1, low + 1):
        if low < guess < high:
            low, high = (low, guess) if fails_at(guess) else (guess, high)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fails_at(middle) else (middle, high)
    return high
