"""Which repeated calls are checked again, within a share of the run's time. It needs no torch."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

SWEPT_STEP = 32
"""Each operator is checked in this step, even if the budget must be overdrawn."""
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
GPU = Budget(0.05, 0.1)
_CHANGING_GRACE_S = 0.15
"""Where lengths change there is always more to check, so a longer grace would always be spent."""
_SHARE_OF_SAMPLES, _SHARE_OF_EDGES = 0.3, 0.6
"""Of the budget, where lengths change. Once the smaller is spent, only edges are checked."""
_LOOSE_PART = 0.25
"""Calls outside any model, `backward()` or optimizer get this much of a budget besides."""


class Sampler:
    """A sampled step has one call of some operators checked, at a random place in the step.

    They are those that have waited longest, as many as the budget has room for.
    """

    def __init__(self) -> None:
        self.budget = CPU
        self.is_sampling = self.lengths_vary = self._has_a_length = False
        self._met_a_length = self._owes_a_length = False
        self._length_s = 0.0
        self._random = random.Random(0)
        self._counts: Counter[Hashable] = Counter()
        self._usual_counts: Counter[Hashable] = Counter()
        self._single: set[Hashable] = set()
        self._chosen: dict[Hashable, int] = {}
        self._loose_s: dict[Hashable, float] = {}
        self._check_s: dict[Hashable, float] = {}
        self._last_sampled: dict[Hashable, int] = {}
        self._step_began: float | None = None
        self._plain_step_s = self._run_s = self._spent_s = self._checks_s = 0.0
        self._watching_s = _FIRST_GUESS_S
        self._unpaid: tuple[float, float] | None = None

    def begin_step(self, step: int, now: float, *, last_was_seen: bool) -> bool:
        """Whether this step is sampled."""
        if step > 1 and self._step_began is not None:  # The first step has a cost of its own.
            self._account(now - self._step_began, was_seen=last_was_seen)
        self._step_began, self._checks_s = now, 0.0
        if last_was_seen:
            self._usual_counts = self._counts
        self._counts = Counter()
        self._has_a_length = False
        grace_s = self._grace_s() * min(1.0, step / _EARLY_STEPS)
        share = self.budget.share * (_SHARE_OF_SAMPLES if self.lengths_vary else 1.0)
        left_s = share * self._run_s + grace_s - self._spent_s - self._watching_s
        due = self._due(left_s) if step > 1 else []
        is_resizing, self._met_a_length = self._met_a_length, False
        # A GPU's step takes ten times as long when all of it is watched, and a new length far less.
        if step == SWEPT_STEP and is_resizing and self.budget is GPU:
            self._owes_a_length = True
        elif step == SWEPT_STEP:
            due += [each for each in self._usual_counts if each in self._single and each not in due]
        self._chosen = {each: self._random.randrange(self._usual_counts[each]) for each in due}
        self._last_sampled.update(dict.fromkeys(due, step))
        self.is_sampling = bool(due)
        return self.is_sampling

    def _grace_s(self) -> float:
        return min(self.budget.grace_s, _CHANGING_GRACE_S if self.lengths_vary else math.inf)

    def takes_a_length(self, *, is_due: bool, is_edge: bool) -> bool:
        """For all the calls of a step. Only an edge may use what the run has earned."""
        earned_s = _SHARE_OF_EDGES * self.budget.share * self._run_s * is_edge
        has_room = self._spent_s + self._length_s < earned_s + self._grace_s()
        is_taken = is_due or has_room or self._owes_a_length
        self._has_a_length |= is_taken
        self._met_a_length, self._owes_a_length = True, False
        return is_taken

    def _due(self, left_s: float) -> list[Hashable]:
        """None, until the checks that fit are worth the cost of watching a step."""
        if left_s < 0:
            return []
        waiting = sorted(self._usual_counts, key=lambda each: self._last_sampled.get(each, 0))
        totals = list(itertools.accumulate(self._check_s.get(each, 0.0) for each in waiting))
        count = bisect.bisect_right(totals, left_s)
        is_worth_it = count == len(waiting) or left_s >= self._watching_s
        return waiting[:count] if is_worth_it else []

    def _account(self, step_s: float, *, was_seen: bool) -> None:
        """The last watched step of the start is paid for too, once a plain one shows its cost."""
        is_first = not self._run_s
        self._run_s += step_s
        if self.is_sampling:
            self._pay(step_s, self._checks_s)
            return
        if self._has_a_length:
            self._length_s = max(self._checks_s, step_s - self._plain_step_s)
            self._spent_s += self._length_s
            self._run_s -= self._length_s
            return
        self._plain_step_s = self._plain_step_s if was_seen else step_s
        if was_seen and (is_first or self._unpaid):
            self._unpaid = (step_s, self._checks_s)
        elif self._unpaid:
            self._pay(*self._unpaid)
            self._unpaid = None

    def _pay(self, step_s: float, checks_s: float) -> None:
        extra_s = max(checks_s, step_s - self._plain_step_s)
        self._watching_s = max(0.0, extra_s - checks_s)
        self._spent_s += extra_s
        self._run_s -= extra_s

    def checked(self, operator: Hashable, seconds: float) -> None:
        """What a check has cost, in any step."""
        self._checks_s += seconds
        self._check_s[operator] = (self._check_s.get(operator, seconds) + seconds) / 2

    def takes(self, operator: Hashable, *, is_single: bool = True) -> bool:
        """Asked once for every call. Composites and graphs are not single, and cost far more."""
        if is_single:
            self._single.add(operator)
        index = self._counts[operator]
        self._counts[operator] += 1
        return index == self._chosen.get(operator)

    def passes_over(self, operator: Hashable) -> bool:
        """In place of `takes`, for a call that is dropped unless it is the chosen one."""
        if self._counts[operator] == self._chosen.get(operator):
            return False
        self._counts[operator] += 1
        return True

    def takes_loose(self, operator: Hashable, run_s: float) -> bool:
        """A program may have no steps at all, so each operator also has an account of its own."""
        pool_s = _LOOSE_PART * (self.budget.share * run_s + self._grace_s())
        spent_s = self._loose_s.setdefault(operator, 0.0)
        return spent_s < pool_s / max(len(self._loose_s), _FEWEST_OPERATORS)

    def charge_loose(self, operator: Hashable, seconds: float) -> None:
        self._loose_s[operator] += seconds
