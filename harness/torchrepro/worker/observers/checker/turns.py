"""Which steps are watched, and which runs of a call are judged."""

from __future__ import annotations

import contextlib
import random
import time
from collections import Counter
from collections.abc import Hashable, Iterator

import torch

from torchrepro.shared.calls.judgements import unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Level
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.observers.checker import sampling
from torchrepro.worker.observers.checker.lengths import Lengths
from torchrepro.worker.observers.checker.non_finite.origins import Origins
from torchrepro.worker.observers.checker.reach.wrong_elements import WrongElements
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import functions
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_FIRST_RUNS = 4
"""A gradient penalty comes after a model's runs on real and on made-up samples."""


class Turns:
    def __init__(
        self, watch: Watch, registry: CallRegistry, origins: Origins, wrong: WrongElements
    ) -> None:
        self.is_thorough = True
        """Whether this step has every new call judged, whatever that costs."""
        self._watch, self._registry, self._origins, self._wrong = watch, registry, origins, wrong
        self._sampler = sampling.Sampler()
        self._lengths = Lengths(self._sampler)
        self._random = random.Random(0)
        self._lines: set[tuple[int, str]] = set()
        self._runs: Counter[Hashable] = Counter()
        self._began = time.monotonic()
        self._watched_steps = 0

    def begin_step(self, step: int, *, is_hunted: bool) -> bool:
        """Says whether the step is to be watched."""
        if torch.cuda.is_initialized():
            self._sampler.budget = sampling.GPU
        self._sampler.lengths_vary = self._watch.regions.pace.lengths_vary
        was_seen = self._watch.regions.watched_steps > self._watched_steps
        self._watched_steps = self._watch.regions.watched_steps
        is_sampled = self._sampler.begin_step(step, time.monotonic(), last_was_seen=was_seen)
        self.is_thorough = not step or is_hunted or self._watch.settings.every_call
        return self.is_thorough or is_sampled

    def takes_lengths(self, lengths: set[int]) -> bool:
        self._sampler.lengths_vary = True
        return self._lengths.takes(lengths)

    def skips(self, call: LiveCall, level: Level) -> bool:
        """Asked of each new call. One that differs only in a length waits to be sampled."""
        regions = self._watch.regions
        if not regions.is_resizing() or self.is_thorough or self._wrong.are_followed:
            return False
        name, operator = (COMPILED, COMPILED) if call.eager else (call.name, call.function)
        # A function adds only a formula to its operators, and that is the same at any length.
        is_kernel = level is not Level.WHOLE or call.is_whole or bool(traits_of(name).dropout)
        is_due = regions.pace.checks_lengths and is_kernel
        if is_due and self._lengths.takes_call(operator, is_backward=bool(regions.backward_frame)):
            return False
        if is_passed := self._sampler.passes_over(operator):
            self._registry.decline(name, level, unchecked(Reason.SAMPLED), call.place)
        return is_passed

    @contextlib.contextmanager
    def turn(self, known: SeenCall, call: LiveCall) -> Iterator[bool]:
        """Says whether this run of a call is to be judged, and charges the sampler for it."""
        if known.is_declined:
            yield False
            return
        operator = COMPILED if call.eager else call.function
        is_due = self._sampler.takes(operator, is_single=functions.is_overload(operator))
        is_due |= self._watch.settings.every_call
        is_due |= known.is_suspect or not known.is_judged
        is_due |= known.is_faulty and self._registry.is_new_line(known, call.place())
        is_due |= known.is_faulty and self._wrong.needs_every_run(known.operator)
        if self._origins.is_replaying and functions.is_overload(operator):
            is_due |= bool(written_by(call))  # It cannot be judged after it has made a NaN.
        spent_s = self._watch.overhead_s
        if self._watch.regions.is_inside or call.eager:
            yield is_due
            if is_due:
                self._sampler.checked(operator, self._watch.overhead_s - spent_s)
            return
        line = (known.number, call.place().line)  # Another line may be another test's values.
        is_due |= line not in self._lines
        self._lines.add(line)
        if is_due or not self._sampler.takes_loose(operator, self._run_s()):
            yield is_due
            return
        yield True
        self._sampler.charge_loose(operator, self._watch.overhead_s - spent_s)

    def is_early(self, relation: Relation, call: LiveCall, known: SeenCall | None = None) -> bool:
        """Whether this run is held to a relation, as the first few of `known` or its line are."""
        place = call.place()
        key = (relation, known.number if known else (call.name, place.line, place.inside))
        self._runs[key] += 1
        most = _FIRST_RUNS if self.is_thorough or known else 1
        return self._runs[key] <= most or self._watch.settings.every_call

    def part_of(self, known: SeenCall) -> random.Random | None:
        """What picks a part of a call, if it was right as a whole and is only being sampled."""
        is_sample = known.is_checked and not (known.is_suspect or known.is_faulty)
        return self._random if is_sample and not self.is_thorough else None

    def _run_s(self) -> float:
        return time.monotonic() - self._began - self._watch.overhead_s


def written_by(call: LiveCall) -> list[torch.Tensor]:
    operator = describe(call.function)
    writes = operator.written or operator.traits.updates_statistics
    return OpCall.bind(call.function, call.args, call.kwargs).written if writes else []
