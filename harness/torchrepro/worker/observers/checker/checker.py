"""Having each distinct call judged from the very inputs that it had, and some repeated ones."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls import stack_errors
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Cause, Level, Origin
from torchrepro.shared.logs.watch_log import Activity
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.observers.checker import forks, graphs, non_finite, sampling
from torchrepro.worker.observers.checker.non_finite import State, Tracker
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import descriptions, functions, judging
from torchrepro.worker.ops.descriptions import NotRecordable
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import places
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_OUTPUTS = 4
_MOST_IN_A_FORMULA = 32
"""Of one operator. Attention's backward pass, which has no loop, makes about ten."""


class _Inside(threading.local):
    """Running counts of this thread's operators, which tell what a function was made of."""

    computed = 0
    doubtful = 0
    function: LiveCall | None = None


class Checker(Observer):
    def __init__(self, watch: Watch, *, save_tensors: bool) -> None:
        self._watch = watch
        self._registry = CallRegistry(watch, save_tensors=save_tensors)
        self._graphs = graphs.GraphChecker(watch, self._registry)
        self._tracker = Tracker(watch)
        self._sampler = sampling.Sampler()
        self._random = random.Random(0)
        self._inside = _Inside()
        self._lock = threading.RLock()
        self._lines: set[tuple[int, str]] = set()
        self._calls_by_formula: Counter[tuple[int, Any]] = Counter()
        self._began = time.monotonic()
        self._is_thorough = True
        self._watched_steps = 0
        forks.make_safe()

    def wants(self, step: int) -> bool:
        if torch.cuda.is_initialized():
            self._sampler.budget = sampling.GPU
        was_seen = self._watch.regions.watched_steps > self._watched_steps
        self._watched_steps = self._watch.regions.watched_steps
        is_sampled = self._sampler.begin_step(step, time.monotonic(), last_was_seen=was_seen)
        is_hunted = step <= self._tracker.hunts_until and not self._tracker.is_done
        self._is_thorough = not step or is_hunted or self._watch.settings.every_call
        return self._is_thorough or is_sampled

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if not refusals.computes(call.function):
            return proceed()
        self._inside.computed += 1
        known = self._know(call, Level.OPERATOR)
        if known is None or known.is_declined:
            self._inside.doubtful += 1
        if known is None:
            return proceed()
        written = self._tracked(_written(call))
        before = list(zip(written, non_finite.states(written)))
        judgement = pending = None
        with self._turn(known, call) as is_due:
            if is_due:
                with self._checking(known):
                    part = self._part_of(known)
                    pending = judging.before(call.function, call.args, call.kwargs, part)
            result = self._run(call, known, proceed, waits=is_due)
            if pending is not None:
                judgement = self._judge(call, known, pending, result)
        self._follow(call, known, before, result, judgement)
        return result

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        if not traits_of(call.name).has_values:
            return proceed()
        inside = self._inside
        computed, doubtful = inside.computed, inside.doubtful
        with self._watch.unseen():
            call.note = self._registry.described(call)
        outer, inside.function = inside.function, call
        try:
            result = proceed()
        except Exception:
            self._registry.met(call)
            raise
        finally:
            inside.function = outer
        if inside.computed == computed and not call.is_whole:
            return result
        with self._watch.unseen():
            self._registry.met(call, result)
            is_sound = inside.doubtful == doubtful
            if call.is_whole or (
                is_sound and _is_composite(call, result, inside.computed - computed)
            ):
                self._check_whole(call)
        return result

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        known = self._graphs.know(call)
        judgement = judge = None
        with self._turn(known, call) as is_due:
            if is_due:
                with self._checking(known):
                    judge = self._graphs.before(call, known)
            result = self._run(call, known, proceed)
            if judge is not None:
                with self._checking(known):
                    judgement = judge(result)
        self._follow(call, known, [], result, judgement)
        return result

    def loss(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tracker.look("the loss", tensors, State.INF, waits=self._is_thorough)

    def output(self, module: torch.nn.Module, result: Any) -> None:
        outputs = tensors_in(result)[:_MOST_OUTPUTS]
        self._tracker.look("the model's output", outputs, State.NAN, waits=self._is_thorough)

    def before_update(self, optimizer: Any) -> None:
        if getattr(optimizer, "found_inf", None) is None:  # A gradient scaler expects overflows.
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
            self._tracker.look("a gradient", gradients, State.INF, waits=self._is_thorough)

    def forked(self) -> None:
        self._lock = threading.RLock()
        self._registry.forked()
        self._tracker.forked()

    def close(self, interrupted: bool) -> None:
        with contextlib.suppress(RuntimeError):  # After a CUDA fault, nothing arrives.
            self._tracker.collect(waits=True)
        if not interrupted:
            with graphs.compiling_in_this_thread():
                self._registry.finish()

    def _know(self, call: LiveCall, level: Level) -> SeenCall | None:
        given = (call.function, call.args, call.kwargs)
        try:
            key: Hashable = descriptions.key(*given)
            known = self._registry.known.get(key)
            if known is None and level is Level.OPERATOR and self._is_in_a_loop(call):
                self._registry.decline(call.name, level, unchecked(Reason.LOOP), call.place)
            elif known is None:
                described = descriptions.describe(*given)
                known = self._registry.add(key, described.name, level, call.place(), described)
                if level is Level.OPERATOR and (refusal := refusals.of_call(OpCall.bind(*given))):
                    known.is_declined = True
                    self._registry.judged(known, refusal)
        except NotRecordable as error:
            refusal = unchecked(Reason.NOT_PLAIN, str(error))
            if level is Level.OPERATOR and describe(call.function).traits.is_collective:
                refusal = unchecked(Reason.COLLECTIVE)
            self._registry.decline(call.name, level, refusal, call.place)
            return None
        return known

    def _is_in_a_loop(self, call: LiveCall) -> bool:
        """Asked of each new call. Some backward formulas make one for each position of an axis."""
        if (function := self._watch.note()) is None:
            return False
        self._calls_by_formula[id(function), call.function] += 1
        return self._calls_by_formula[id(function), call.function] > _MOST_IN_A_FORMULA

    @contextlib.contextmanager
    def _turn(self, known: SeenCall, call: LiveCall) -> Iterator[bool]:
        """Says whether this run of a call is to be judged, and charges the sampler for it."""
        if known.is_declined:
            yield False
            return
        operator = COMPILED if call.eager else call.function
        is_due = self._sampler.takes(operator, is_single=functions.is_overload(operator))
        is_due |= self._watch.settings.every_call
        is_due |= known.is_suspect or not known.is_judged
        is_due |= known.is_faulty and self._registry.is_new_line(known, call.place())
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

    def _part_of(self, known: SeenCall) -> random.Random | None:
        """What picks a part of a call, if it was right as a whole and is only being sampled."""
        is_sample = known.is_checked and not (known.is_suspect or known.is_faulty)
        return self._random if is_sample and not self._is_thorough else None

    def _run_s(self) -> float:
        return time.monotonic() - self._began - self._watch.overhead_s

    @contextlib.contextmanager
    def _checking(self, known: SeenCall) -> Iterator[None]:
        began = time.monotonic()
        self._registry.introduce(known)
        self._watch.log.doing(Activity.CHECKING, known.number)
        try:
            with self._lock:
                yield
        finally:
            self._watch.log.doing(Activity.NONE)
            self._watch.overhead_s += time.monotonic() - began

    def _run(
        self, call: LiveCall, known: SeenCall, proceed: Proceed, *, waits: bool = False
    ) -> Any:
        # CUDA reports a fault late, and an earlier kernel's must not be blamed on this call.
        waits = waits and known.call is not None and known.call.device == "cuda"
        if waits:
            torch.cuda.synchronize()
        self._registry.introduce(known)
        self._watch.log.doing(Activity.RUNNING, known.number)
        try:
            result = proceed()
            if waits:
                torch.cuda.synchronize()
            return result
        except Exception as error:
            self._raised(call, known, places.message(error))
            raise
        finally:
            self._watch.log.doing(Activity.NONE)

    def _raised(self, call: LiveCall, known: SeenCall, message: str) -> None:
        if not stack_errors.is_the_stacks(message):
            self._registry.judged(known, unchecked(Reason.RAISED))
            return
        judgement, place = Judgement(Outcome.ERROR, error=message), call.place()
        self._registry.judged(known, judgement)
        if self._registry.is_new_line(known, place):
            function = self._function_of(known.call)
            self._registry.found(known, place, judgement, known.call, function)
            if known.call is not None:
                self._registry.investigate_later(known, judgement, known.call, dict, function)

    def _function_of(self, operator: Call | None) -> Call | None:
        """The public function that an operator is a part of, in its forward or backward pass."""
        if operator is None:
            return None
        if (live := self._inside.function) is not None:
            if live.note is None:
                return None
            given = descriptions.tensors_of(live.function, live.args, live.kwargs)
            with contextlib.suppress(RuntimeError):  # After a CUDA fault, no value can be read.
                return (
                    live.note if live.note.written else descriptions.noting_values(live.note, given)
                )
            return live.note
        found: Call | None = self._watch.note()
        first = next(iter(operator.tensors.values()), None)
        if found is None or first is None:
            return found
        return replace(found, gradients={"0": replace(first, values=None, storage=None)})

    def _judge(self, call: LiveCall, known: SeenCall, pending: Any, result: Any) -> Judgement:
        with self._checking(known):
            judgement: Judgement = pending.judge(result)
            self._registry.judged(known, judgement)
            if judgement.outcome.failed:
                self._inside.doubtful += 1
                if self._registry.is_new_line(known, place := call.place()):
                    described = pending.describe()
                    function = self._function_of(described)
                    self._registry.found(known, place, judgement, described, function)
                    self._registry.investigate_later(
                        known, judgement, described, pending.values, function
                    )
        return judgement

    def _check_whole(self, call: LiveCall) -> None:
        known = self._know(call, Level.WHOLE)
        if known is None or call.note is None:
            return
        given = (call.function, call.args, call.kwargs)
        with self._turn(known, call) as is_due:
            if not is_due:
                return
            with self._checking(known):
                judgement = judging.judge_whole(*given)
                self._registry.judged(known, judgement)
                if judgement.outcome.failed and self._registry.is_new_line(known, call.place()):
                    described = descriptions.noting_values(
                        call.note, descriptions.tensors_of(*given)
                    )
                    self._registry.found(known, call.place(), judgement, described)
                    values = functools.partial(descriptions.tensors_of, *given)
                    self._registry.investigate_later(known, judgement, described, values)

    def _tracked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Reading a GPU's tensor waits for it, so those are read only in some steps."""
        if self._tracker.is_done:
            return []
        return non_finite.readable([e for e in tensors if self._is_thorough or not e.is_cuda])

    def _follow(
        self,
        call: LiveCall,
        known: SeenCall,
        before: list[tuple[torch.Tensor, State]],
        result: Any,
        judgement: Judgement | None,
    ) -> None:
        """Mark the call's NaN and Inf with their origin. `before` is for what it wrote to."""
        written = {id(tensor): tensor for tensor, _ in before}
        outputs = list(
            {**written, **{id(e): e for e in self._tracked(tensors_in(result))}}.values()
        )
        states = non_finite.states(outputs)
        made = max(states, default=State.FINITE)
        if made is State.FINITE:
            return
        given = (*call.args, *call.kwargs.values())
        read = [each for each in self._tracked(tensors_in(given)) if id(each) not in written]
        inputs = [*before, *zip(read, non_finite.states(read))]
        here = functools.partial(Origin, operator=known.operator, place=call.place())
        origin = self._tracker.inherited(inputs, made, here(Cause.GIVEN))
        if origin is None and made is State.INF and non_finite.has_constant(given):
            origin = here(Cause.GIVEN)
        if origin is None and judgement is None:
            if written or call.eager:
                known.is_suspect = True
            elif not known.is_declined:
                pending = judging.before(call.function, call.args, call.kwargs)
                judgement = self._judge(call, known, pending, result)
        if judgement is not None and judgement.outcome.failed:
            origin = here(Cause.KERNEL)
        elif origin is None:
            is_right = judgement is not None and (
                judgement.checked
                or judgement.overflows
                or judgement.reason is Reason.NAN_IN_REFERENCE
            )
            origin = here(Cause.MATHEMATICS if is_right else Cause.UNJUDGED)
        for tensor, state in zip(outputs, states):
            if state:
                self._tracker.mark(tensor, origin)


def _written(call: LiveCall) -> list[torch.Tensor]:
    writes = describe(call.function).written
    return OpCall.bind(call.function, call.args, call.kwargs).written if writes else []


def _is_composite(call: LiveCall, result: Any, operators: int) -> bool:
    """Whether there is more to it than its operators: a backward formula, or their combination."""
    inputs, outputs = tensors_in((call.args, call.kwargs)), tensors_in(result)
    if not outputs or any(each is given for each in outputs for given in inputs):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        return any(each.requires_grad for each in outputs)
    return operators > 1 and getattr(torch.nn.functional, call.name, None) is call.function
