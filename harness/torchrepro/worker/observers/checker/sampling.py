"""Which repeated calls are checked again, within a share of the run's time. It needs no torch."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

_EARLY_STEPS = 64
_FIRST_GUESS_S = 0.25
_FEWEST_OPERATORS = 10


@dataclass(frozen=True)
class Budget:
    share: float
    """Of the time that the program itself has run."""
    grace_s: float
    """On top of that, so that a short run is sampled too."""


CPU = Budget(0.10, 6.0)
GPU = Budget(0.08, 0.3)
_LOOSE_PART = 0.25
"""Calls outside any model, `backward()` or optimizer get this much of a budget besides."""


class Sampler:
    """A sampled step has one call of each operator checked, at a random place in the step."""

    def __init__(self) -> None:
        self.budget = CPU
        self.is_sampling = False
        self._random = random.Random(0)
        self._counts: Counter[Hashable] = Counter()
        self._usual_counts: Counter[Hashable] = Counter()
        self._chosen: dict[Hashable, int] = {}
        self._loose_s: dict[Hashable, float] = {}
        self._step_began: float | None = None
        self._plain_step_s = self._run_s = self._spent_s = 0.0
        self._sample_s = _FIRST_GUESS_S

    def begin_step(self, step: int, now: float, *, last_was_seen: bool) -> bool:
        """Whether this step is sampled."""
        if step > 1 and self._step_began is not None:  # The first step has a cost of its own.
            self._account(now - self._step_began)
        self._step_began = now
        if last_was_seen:
            self._usual_counts = self._counts
        self._counts = Counter()
        grace_s = self.budget.grace_s * min(1.0, step / _EARLY_STEPS)
        allowed_s = self.budget.share * self._run_s + grace_s
        self.is_sampling = step > 1 and self._spent_s + self._sample_s <= allowed_s
        counts = self._usual_counts.items() if self.is_sampling else ()
        self._chosen = {operator: self._random.randrange(count) for operator, count in counts}
        return self.is_sampling

    def _account(self, step_s: float) -> None:
        if self.is_sampling:
            self._sample_s = max(0.0, step_s - self._plain_step_s)
            self._spent_s += self._sample_s
            self._run_s += step_s - self._sample_s
        else:
            self._plain_step_s = step_s
            self._run_s += step_s

    def takes(self, operator: Hashable) -> bool:
        """Asked once for every call."""
        index = self._counts[operator]
        self._counts[operator] += 1
        return self.is_sampling and index == self._chosen.get(operator, 0)

    def takes_loose(self, operator: Hashable, run_s: float) -> bool:
        """A program may have no steps at all, so each operator also has an account of its own."""
        pool_s = _LOOSE_PART * (self.budget.share * run_s + self.budget.grace_s)
        spent_s = self._loose_s.setdefault(operator, 0.0)
        return spent_s < pool_s / max(len(self._loose_s), _FEWEST_OPERATORS)

    def charge_loose(self, operator: Hashable, seconds: float) -> None:
        self._loose_s[operator] += seconds
