"""How closely each run of a region is watched. It needs no torch.

Under both modes a step is several times slower. So a region that has run without a new call is
quiet, and runs with the operator mode off, except in the steps that an observer wants.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

_SHARE, _SHARE_ON_A_GPU = 0.025, 0.01
"""Of the time of quiet steps, for looking at each of their functions."""
_GRACE_S, _SHORT_GRACE_S = 3.0, 0.05
_LOOKOUT_S = 8e-6
"""What the function mode adds to a call that it knows, as measured on a small model."""
_MOST_REGIONS = 10_000


@dataclass(eq=False)
class Region:
    first_sizes: tuple[int, ...]
    runs: int = 0
    is_quiet: bool = False
    checked_sizes: set[tuple[int, ...]] = field(default_factory=set)


class Pace:
    def __init__(self, wants_lengths: Callable[[set[int]], bool] | None) -> None:
        """Without `wants_lengths` nothing is sampled, and other sizes make another region."""
        self.news = 0
        """A count of the calls, lines and layers that were met for the first time."""
        self.unseen_runs = 0
        self.lookouts = 0
        """A count of the known functions that were passed on unseen."""
        self.is_wanted = False
        self.is_lean = False
        """Whether even the lines of a quiet step cost too much to look at."""
        self.checks_lengths = False
        """Whether each line that has new sizes in this step is shown, with its backward pass."""
        self.lengths_vary = False
        self.samples = wants_lengths is not None
        self._wants_lengths = wants_lengths
        self._regions: dict[Hashable, Region] = {}
        self._resized_steps: set[int] = set()
        self._news_before = self._unseen_before = 0
        self._began = (time.perf_counter(), 0.0, 0)
        self._run_s = self._spent_s = 0.0
        self._lean_step_s = math.inf

    @property
    def is_steady(self) -> bool:
        """Whether nothing in this step has called for a closer look."""
        return not (self.is_wanted or self.news != self._news_before)

    @property
    def has_news(self) -> bool:
        return self.news != self._news_before

    @property
    def was_all_seen(self) -> bool:
        return self.unseen_runs == self._unseen_before

    def begin_step(self, busy_s: float, *, is_on_a_gpu: bool) -> None:
        """`busy_s` is the watch's own time so far, apart from that for checks."""
        began, self._began = self._began, (time.perf_counter(), busy_s, self.lookouts)
        if self.is_steady and not (self.was_all_seen or self.checks_lengths):
            step_s = self._began[0] - began[0]
            self._run_s += step_s
            if self.is_lean:
                self._lean_step_s = step_s
            else:  # A slower host pays more for a look, but a step may also be slow by itself.
                guess_s = busy_s - began[1] + (self.lookouts - began[2]) * _LOOKOUT_S
                self._spent_s += min(max(guess_s, step_s - self._lean_step_s), 4 * guess_s)
        grace_s = _SHORT_GRACE_S if self.lengths_vary or is_on_a_gpu else _GRACE_S
        share = _SHARE_ON_A_GPU if is_on_a_gpu else _SHARE
        self.is_lean = self.samples and self._spent_s > share * self._run_s + grace_s
        self._news_before, self._unseen_before = self.news, self.unseen_runs
        self.checks_lengths = False

    def enter(self, signature: Hashable, sizes: tuple[int, ...]) -> Region:
        key = signature if self.samples else (signature, sizes)
        if (region := self._regions.get(key)) is None:
            if len(self._regions) > _MOST_REGIONS:
                self._regions.clear()
            region = self._regions[key] = Region(sizes, checked_sizes={sizes})
        region.runs += 1
        if self._wants_lengths and sizes not in region.checked_sizes:
            self.lengths_vary = True
            if self.checks_lengths or self._wants_lengths(set(sizes) - set(region.first_sizes)):
                self.checks_lengths = True
                region.checked_sizes.add(sizes)
        return region

    def resizes_in(self, step: int) -> bool:
        """Old lines have made a new call. A second such step shows lengths that no input has."""
        if not self.lengths_vary:
            self._resized_steps.add(step)
            self.lengths_vary = len(self._resized_steps) > 1
        return self.lengths_vary
