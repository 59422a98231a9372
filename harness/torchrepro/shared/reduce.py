"""Making a failure smaller: one search, and the passes that any subject can use.

A pass is a function that offers simpler subjects to a `Reducer`. Those of a single call are in
`shared/calls/reduction_passes.py`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torchrepro.shared.same_failure import RunResult, Sameness, same_failure

S = TypeVar("S")
R = TypeVar("R", bound=RunResult)
Arguments = Mapping[str, Any]
_MOST_ROUNDS = 4
"""Coupled sizes can lower each other by one for a long time."""


class Reducer(Generic[S, R]):
    """Holds the simplest subject that fails as the first did. No subject is run twice."""

    def __init__(
        self, start: S, failure: R, run: Callable[[S], R], least: Sameness, seconds: float
    ) -> None:
        self.best, self.result = start, failure
        self.is_complete = True
        """Whether every subject that was offered has been run. None starts after `seconds`."""
        self._failure = failure
        self._run = run
        self._least = least
        self._deadline = time.monotonic() + seconds
        self._results = {repr(start): failure}

    @property
    def runs(self) -> int:
        return len(self._results)

    def result_of(self, subject: S) -> R | None:
        """None if time ran out first."""
        key = repr(subject)
        if key not in self._results and time.monotonic() < self._deadline:
            self._results[key] = self._run(subject)
        self.is_complete &= key in self._results
        return self._results.get(key)

    def fails(self, subject: S) -> bool:
        result = self.result_of(subject)
        return result is not None and same_failure(self._failure, result, self._least)

    def keep(self, subject: S) -> bool:
        """Whether it is another subject that fails, and so is the best one now."""
        if subject == self.best or not self.fails(subject):
            return False
        self.best, self.result = subject, self._results[repr(subject)]
        return True

    def keep_first(self, subjects: Iterable[S]) -> bool:
        return any(map(self.keep, subjects))

    def keep_while(self, simpler: Callable[[S], Iterable[S]]) -> None:
        while self.keep_first(simpler(self.best)):
            pass


def trim_ends(reducer: Reducer[range, Any]) -> None:
    """Cut ever shorter pieces off either end of a range."""
    cut = (len(reducer.best) + 1) // 2
    while cut:
        if reducer.keep_first(filter(None, (reducer.best[:-cut], reducer.best[cut:]))):
            cut = min(cut, (len(reducer.best) + 1) // 2)
        else:
            cut //= 2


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
                best = size.set(best, _least_value(size, best, fails))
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


def _least_value(size: Size, arguments: Arguments, fails: Callable[[Arguments], bool]) -> int:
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
