"""Which calls of compiled code are held against their source, within a share of the run's time."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch

from torchrepro.worker.observers.checker import sampling
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.registry import SeenCall
from torchrepro.worker.watch import modes, nodes
from torchrepro.worker.watch.watch import Watch

_ALWAYS = 2
"""The time of a first check says little, since it includes imports."""
_FIRST_CALLS, _CHEAP_S = 4, 0.5
"""So many calls from each line are checked, if a check takes less than this."""
_PART_OF_A_BUDGET = 0.4
_GROWTH = 1.25
"""Half of the time is kept for calls that are spaced so, and reach to the end of a short run."""


@dataclass
class Account:
    known: SeenCall
    lines: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    calls: int = 0
    last_checked: int = 0
    check_s: float = 0.0


class Pacer:
    def __init__(self, watch: Watch, examiner: Examiner) -> None:
        self._watch, self._examiner = watch, examiner
        self._began, self._spent_s = time.monotonic(), 0.0

    def is_due(self, account: Account, line: Hashable) -> bool:
        account.calls += 1
        account.lines[line] += 1
        is_early = account.lines[line] <= _FIRST_CALLS and account.check_s < _CHEAP_S
        if not (is_early or account.calls <= _ALWAYS or self._watch.settings.every_call):
            budget = sampling.GPU if torch.cuda.is_initialized() else sampling.CPU
            run_s = time.monotonic() - self._began - self._watch.overhead_s
            earned_s = _PART_OF_A_BUDGET * (budget.share * run_s + budget.grace_s)
            is_spaced = account.calls >= _GROWTH * account.last_checked
            if self._spent_s + account.check_s > earned_s / (1 if is_spaced else 2):
                return False
            self._spent_s += account.check_s
        account.last_checked = account.calls
        return True

    @contextlib.contextmanager
    def checking(self, account: Account, *, is_new: bool = False) -> Iterator[None]:
        began, count = time.monotonic(), nodes.count()
        try:
            with self._examiner.checking(account.known), modes.only([]):
                yield
        finally:
            account.check_s = time.monotonic() - began + (0 if is_new else account.check_s)
            # The watch would take a step with more nodes for one with a new branch.
            self._watch.regions.thread.nodes_before += nodes.count() - count
