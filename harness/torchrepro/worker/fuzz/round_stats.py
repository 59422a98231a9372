"""A round's account: it runs and judges calls, and notes their effort, kernels and faults."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Callable

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.fuzzing import Round, RoundTask, Suspect
from torchrepro.shared.operators import names
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import causes, trials
from torchrepro.worker.fuzz.sampler import GRIDS
from torchrepro.worker.fuzz.trials import UnjudgedRun

_OBSERVED_EVERY = 4
"""Of a round's steps. The profiler, which tells a new kernel, costs more than a small call."""
_ELEMENTS_PER_EFFORT, _OPERATORS_PER_EFFORT = 10_000, 100
_EFFORT_OF_JUDGING = 3


class Poisoned(Exception):
    """The GPU has faulted, so no later call of this process would work."""


class RoundStats:
    def __init__(self, task: RoundTask, send: Callable[[Round], None]) -> None:
        self.task = task
        self.done = Round()
        self.seed = random.Random(task.seed).randrange(1000)
        self._send = send
        self._known = set(task.kernels)

    def begins_a_step(self) -> bool:
        self.done = replace(self.done, step=self.done.step + 1)
        return self.done.step >= self.task.first_step

    def announce(self, call: Call | None) -> None:
        if exceptions.gpu_fault():
            raise Poisoned
        running = Suspect(encode(call), self.seed, None, causes.family(call)) if call else None
        self._send(replace(self.done, running=running))

    def run(self, call: Call) -> UnjudgedRun:
        call = replace(call, compiled=False)
        self.announce(call)
        # Some kernels call an operator for each row, and the profiler would keep every one.
        is_long = any(size >= GRIDS[0] for each in call.tensors.values() for size in each.shape)
        observes = self.done.step % _OBSERVED_EVERY == 0 and not is_long
        found = trials.run(call, self.seed, observes=observes)
        self.spend(_effort(call, found))
        if new := sorted(found.kernels - self._known):
            self._known.update(new)
            self.done = replace(self.done, kernels=(*self.done.kernels, *new))
        return found

    def judge(self, call: Call, ran: UnjudgedRun) -> Judgement:
        """A reference that crashes or is slow says nothing of the call, which has run already."""
        self.announce(None)
        self.spend(_EFFORT_OF_JUDGING * _effort(call, ran))
        return trials.judge(call, self.seed)

    def run_and_judge(self, call: Call) -> Judgement:
        """For a call that is too slow to run twice. It is to blame only until it has run."""
        self.announce(call)
        return trials.judge(call, self.seed, on_return=self._clear)

    def _clear(self) -> None:
        self._send(replace(self.done, running=None))

    def spend(self, effort: float) -> None:
        self.done = replace(self.done, effort=self.done.effort + effort)

    def count(self, call: Call, found: Judgement) -> None:
        done = self.done
        if not (found.outcome.ran or found.unchecked):
            self.done = replace(done, refused=done.refused + 1)
            return
        operator = call.operator.removesuffix(names.PAST_2G) if call.source else call.operator
        is_drawn = found.reason is Reason.DRAWN
        waived = [found.reason.key] if found.reason and found.reason.is_waiver else []
        self.done = done = replace(
            done,
            calls=done.calls + 1,
            checked=done.checked + (found.checked or found.outcome.failed or is_drawn),
            waived=(*done.waived, *waived),
            operators=tuple(dict.fromkeys([*done.operators, operator])),
        )
        if found.outcome.failed:
            self._clear()  # Naming the cause runs references.
            cause = causes.of(call, found, lambda each: trials.judge(each, self.seed))
            if all(cause != each.cause for each in done.suspects):
                suspect = Suspect(encode(call), self.seed, encode(found), cause)
                self.done = replace(done, suspects=(*done.suspects, suspect))
            self.spend(10 * _effort(call, UnjudgedRun()))

    def rng(self, purpose: object) -> random.Random:
        return random.Random(f"{self.task.seed} {purpose}")


def elements(call: Call, ran: UnjudgedRun) -> int:
    sizes = [each.count for each in call.tensors.values()]
    return max([*sizes, *(each.numel() for each in ran.results.values())], default=0)


def _effort(call: Call, ran: UnjudgedRun) -> float:
    return 1 + elements(call, ran) / _ELEMENTS_PER_EFFORT + ran.operators / _OPERATORS_PER_EFFORT
