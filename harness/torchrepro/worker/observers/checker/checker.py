"""Having each distinct call judged from the very inputs that it had, and some repeated ones."""

from __future__ import annotations

import contextlib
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
from torchrepro.shared.logs.check_log import COMPILED, Carrier, Cause, Level, Origin, Reach
from torchrepro.shared.logs.watch_log import Activity
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge import draws, refusals
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.observers.checker import confirming, forks, graphs, origins, sampling
from torchrepro.worker.observers.checker.company import OtherThreads
from torchrepro.worker.observers.checker.lengths import Lengths
from torchrepro.worker.observers.checker.non_finite import Tracker
from torchrepro.worker.observers.checker.origins import Origins, State
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall, Values
from torchrepro.worker.observers.checker.replays import Forward
from torchrepro.worker.observers.checker.wrong_elements import WrongElements
from torchrepro.worker.ops import descriptions, functions, judging
from torchrepro.worker.ops.descriptions import NotRecordable
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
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
    dropouts = 0
    function: LiveCall | None = None


class Checker(Observer):
    samples = True

    def __init__(self, watch: Watch, *, save_tensors: bool) -> None:
        self._watch = watch
        self._registry = CallRegistry(watch, save_tensors=save_tensors)
        self._graphs = graphs.GraphChecker(watch, self._registry)
        self._threads = OtherThreads()
        self._origins = Origins(watch)
        self._tracker = Tracker(watch, self._origins, self._threads)
        self._wrong = WrongElements(watch)
        self._sampler = sampling.Sampler()
        self._lengths = Lengths(self._sampler)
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
        self._sampler.lengths_vary = self._watch.regions.pace.lengths_vary
        was_seen = self._watch.regions.watched_steps > self._watched_steps
        self._watched_steps = self._watch.regions.watched_steps
        is_sampled = self._sampler.begin_step(step, time.monotonic(), last_was_seen=was_seen)
        is_hunted = step <= self._tracker.hunts_until and not self._tracker.is_done
        self._is_thorough = not step or is_hunted or self._watch.settings.every_call
        self._tracker.next_step()
        self._wrong.next_step()
        return self._is_thorough or is_sampled or self._wrong.are_followed

    def wants_lengths(self, lengths: set[int]) -> bool:
        self._sampler.lengths_vary = True
        return self._lengths.takes(lengths)

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._wrong.are_followed:
            with self._unfelt():
                proceed = self._wrong.through(call, proceed)
        if not refusals.computes(call.function):
            return proceed()
        self._inside.computed += 1
        written = _written(call)
        self._threads.note(writes=bool(written))
        known = self._know(call, Level.OPERATOR)
        if known is not None and known.has_dropout:
            self._inside.dropouts += 1
        elif known is None or known.is_declined or known.is_draw or known.is_faulty:
            self._inside.doubtful += 1
        if known is None:
            return proceed()
        if known.is_draw:
            return self._draw(call, known, proceed)
        tracked = self._tracked(written)
        before = list(zip(tracked, origins.states(tracked)))
        judgement = pending = None
        with self._turn(known, call) as is_due:
            if is_due and self._has_values(call, known):
                with self._checking(known):
                    part = self._part_of(known)
                    pending = judging.before(call.function, call.args, call.kwargs, part)
            result = self._run(call, known, proceed, waits=is_due)
            if pending is not None:
                judgement = self._judge(call, known, pending, result)
        self._follow(call, known, before, result, judgement, pending)
        return result

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        if not traits_of(call.name).has_values:
            return proceed()
        inside = self._inside
        computed, doubtful, dropouts = inside.computed, inside.doubtful, inside.dropouts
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
        if call.is_whole:  # Its operators ran unseen.
            self._wrong.arrive([call.args, call.kwargs], Reach.UNKNOWN)
        elif inside.computed == computed:
            if self._wrong.are_followed and not tensors_in(result):
                self._wrong.handed_out(call)
            return result
        with self._watch.unseen():
            self._registry.met(call)
            is_sound = inside.doubtful == doubtful
            if call.is_whole:
                self._check_whole(call, has_checked_parts=False)
            elif inside.dropouts != dropouts:
                self._check_without_dropout(call, is_sound=is_sound)
            elif is_sound and _is_composite(call, result, inside.computed - computed):
                self._check_whole(call, has_checked_parts=True)
        return result

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        self._wrong.arrive(call.args, Reach.UNKNOWN)
        if self._graphs.key(call) not in self._registry.known and self._skips(call, Level.GRAPH):
            return proceed()
        known = self._graphs.know(call)
        judgement = judge = None
        with self._turn(known, call) as is_due:
            if is_due:
                with self._checking(known, may_draw=True):
                    judge = self._graphs.before(call, known)
            result = self._run(call, known, proceed)
            if judge is not None:
                with self._checking(known, may_draw=True):
                    judgement = judge(result)
        self._follow(call, known, [], result, judgement, None)
        return result

    def unseen_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._tracker.keep(Forward(module, args, kwargs))

    def loss(self, tensors: Sequence[torch.Tensor]) -> None:
        self._wrong.arrive(tensors, Reach.LOSS)
        self._tracker.look(Carrier.LOSS, tensors, waits=self._is_thorough)

    def output(self, module: torch.nn.Module, result: Any) -> None:
        self._tracker.look(
            Carrier.OUTPUT, tensors_in(result)[:_MOST_OUTPUTS], waits=self._is_thorough
        )

    def before_update(self, optimizer: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        self._wrong.arrive(gradients, Reach.GRADIENT)
        self._tracker.before_update()
        if getattr(optimizer, "found_inf", None) is None:  # A gradient scaler expects overflows.
            self._tracker.look(Carrier.GRADIENT, gradients, waits=self._is_thorough)

    def forked(self) -> None:
        self._lock = threading.RLock()
        self._registry.forked()
        self._tracker.forked()

    def close(self, interrupted: bool) -> None:
        with contextlib.suppress(RuntimeError):  # After a CUDA fault, nothing arrives.
            self._tracker.collect(waits=True)
        self._wrong.close()

    def _know(self, call: LiveCall, level: Level) -> SeenCall | None:
        given = (call.function, call.args, call.kwargs)
        try:
            key: Hashable = descriptions.key(*given)
            known = self._registry.known.get(key)
            if known is None and level is Level.OPERATOR and self._is_in_a_loop(call):
                self._registry.decline(call.name, level, unchecked(Reason.LOOP), call.place)
            elif known is None and not self._skips(call, level):
                described = descriptions.describe(*given)
                known = self._registry.add(key, described.name, level, call.place(), described)
                if level is Level.OPERATOR:
                    self._refuse_if_need_be(known, OpCall.bind(*given))
        except NotRecordable as error:
            refusal = refusals.of_tensors(tensors_in(given)) or unchecked(
                Reason.NOT_PLAIN, str(error)
            )
            if level is Level.WHOLE:
                refusal = _of_a_combination(refusal)
            elif describe(call.function).traits.is_collective:
                refusal = unchecked(Reason.COLLECTIVE)
            self._registry.decline(call.name, level, refusal, call.place)
            return None
        return known

    def _skips(self, call: LiveCall, level: Level) -> bool:
        """Asked of each new call. One that differs only in a length waits to be sampled."""
        regions = self._watch.regions
        if not regions.is_resizing() or self._is_thorough or self._wrong.are_followed:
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

    def _refuse_if_need_be(self, known: SeenCall, call: OpCall) -> None:
        refusal = refusals.of_call(call)
        if refusal is None:
            return
        if refusal.reason is Reason.RANDOM and call.traits.support:
            known.is_draw = True
            return
        known.is_declined = True
        if refusal.reason is Reason.RANDOM and call.draws_dropout:
            known.has_dropout = bool(self._inside.function or self._watch.note())
        self._registry.judged(known, unchecked(Reason.DROPOUT) if known.has_dropout else refusal)

    def _has_values(self, call: LiveCall, known: SeenCall) -> bool:
        """FSDP frees a tensor's memory and keeps its shape, which `zeros_like` may ask for."""
        for each in filter(is_plain, tensors_in((call.args, call.kwargs))):
            if each.numel() and storages.of(each).nbytes() < storages.span(each).stop:
                self._registry.judged(known, unchecked(Reason.NO_VALUES, "freed tensors"))
                self._inside.doubtful += 1
                return False
        return True

    def _draw(self, call: LiveCall, known: SeenCall, proceed: Proceed) -> Any:
        """The test is cheap and faults are rare, so on a CPU every run that is seen is tested."""
        is_on_cpu = known.call is not None and known.call.device == "cpu"
        with self._turn(known, call) as is_due:
            result = self._run(call, known, proceed, waits=is_due)
            if not (is_due or is_on_cpu):
                return result
            with self._checking(known), isolation.isolated():
                bound = OpCall.bind(call.function, call.args, call.kwargs)
                judgement = refusals.of_tensors(tensors_in(result)) or draws.judge(bound, result)
                if judgement.outcome.failed and self._threads.may_write_to(bound.tensors):
                    judgement = unchecked(Reason.RANDOM)  # Copies would give other numbers.
                self._registry.judged(known, judgement)
                if judgement.outcome.failed and self._registry.is_new_line(known, call.place()):
                    self._registry.found(known, call.place(), judgement, known.call)
        return result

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
        is_due |= known.is_faulty and self._wrong.needs_every_run(known.operator)
        is_due |= self._origins.is_replaying and bool(
            functions.is_overload(operator) and _written(call)
        )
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
    def _unfelt(self, *, may_draw: bool = False) -> Iterator[None]:
        with self._lock, flags.held(self._threads.are_at_work, generators=not may_draw):
            yield

    @contextlib.contextmanager
    def _checking(self, known: SeenCall, *, may_draw: bool = False) -> Iterator[None]:
        began = time.monotonic()
        self._registry.introduce(known)
        self._watch.log.doing(Activity.CHECKING, known.number)
        try:
            with self._unfelt(may_draw=may_draw):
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
            _wait()
        self._registry.introduce(known)
        self._watch.log.doing(Activity.RUNNING, known.number)
        try:
            result = proceed()
            if waits:
                _wait()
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
                self._registry.investigate_later(known, judgement, known.call, {}, function)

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

    def _judge(
        self, call: LiveCall, known: SeenCall, pending: judging.Pending, result: Any
    ) -> Judgement:
        with self._checking(known):
            judgement = pending.judge(result)
            if judgement.outcome.failed:
                judgement = self._report(
                    call, known, judgement, pending.describe(), pending.values()
                )
            self._registry.judged(known, judgement)
            if judgement.outcome.failed:
                self._inside.doubtful += 1
                fault = self._registry.fault_at(known, call.place())
                bound = OpCall.bind(call.function, call.args, call.kwargs)
                self._wrong.begin(fault, bound, result, pending.verdicts)
        return judgement

    def _report(
        self, call: LiveCall, known: SeenCall, first: Judgement, described: Call, values: Values
    ) -> Judgement:
        """What is left of a fault once it has been tried on copies."""
        if not self._registry.is_new_line(known, place := call.place()):
            return first
        is_shared = self._threads.may_write_to(tensors_in((call.args, call.kwargs)))
        judgement = confirming.confirmed(first, described, values, is_shared=is_shared)
        if judgement.outcome.failed:
            function = self._function_of(described) if known.level is Level.OPERATOR else None
            self._registry.found(known, place, judgement, described, function)
            self._registry.investigate_later(known, judgement, described, values, function)
        return judgement

    def _check_whole(self, call: LiveCall, *, has_checked_parts: bool) -> None:
        known = self._know(call, Level.WHOLE)
        if known is None or known.call is None:
            return
        given = (call.function, call.args, call.kwargs)
        with self._turn(known, call) as is_due:
            if not is_due:
                return
            with self._checking(known):
                judgement = judging.judge_whole(*given)
                if judgement.outcome.failed:
                    values = descriptions.tensors_of(*given)
                    described = descriptions.describe(*given, with_values=True)
                    judgement = self._report(call, known, judgement, described, values)
                self._registry.judged(
                    known, _of_a_combination(judgement) if has_checked_parts else judgement
                )

    def _check_without_dropout(self, call: LiveCall, *, is_sound: bool) -> None:
        """Its kernel shows its mask to no one, so the same kernels are judged with none."""
        given = descriptions.by_parameter(call.function, call.args, call.kwargs)
        chances = given.keys() & {"dropout", "dropout_p", (traits_of(call.name).dropout or "  ")[1]}
        if not (is_sound and chances and call.note):
            self._registry.decline(call.name, Level.WHOLE, unchecked(Reason.RANDOM), call.place)
            return
        items = [(name, 0.0 if name in chances else value) for name, value in given.items()]
        args, kwargs = (
            [value for _, value in items[: len(call.args)]],
            dict(items[len(call.args) :]),
        )
        self._check_whole(replace(call, args=args, kwargs=kwargs), has_checked_parts=False)

    def _tracked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Reading a GPU's tensor waits for it, so those are read only in some steps."""
        if self._tracker.is_done:
            return []
        reads_all = self._is_thorough or self._origins.is_replaying
        return origins.readable([each for each in tensors if reads_all or not each.is_cuda])

    def _follow(
        self,
        call: LiveCall,
        known: SeenCall,
        before: list[tuple[torch.Tensor, State]],
        result: Any,
        judgement: Judgement | None,
        pending: judging.Pending | None,
    ) -> None:
        """Mark the call's NaN and Inf with their origin. `before` is for what it wrote to."""
        written = {id(tensor): tensor for tensor, _ in before}
        outputs = list(
            {**written, **{id(e): e for e in self._tracked(tensors_in(result))}}.values()
        )
        states = origins.states(outputs)
        made = max(states, default=State.FINITE)
        if made is State.FINITE:
            return
        given = (*call.args, *call.kwargs.values())
        read = [each for each in self._tracked(tensors_in(given)) if id(each) not in written]
        inputs = [*before, *zip(read, origins.states(read))]
        here = Origin(Cause.GIVEN, known.operator, call.place())
        origin = self._origins.inherited(inputs, made, here)
        if origin is None and origins.has_constant(given, made):
            origin = here
        if origin is None and judgement is None:
            if written or call.eager:
                known.is_suspect = True
            elif not known.is_declined:
                pending = judging.before(call.function, call.args, call.kwargs)
                judgement = self._judge(call, known, pending, result)
        spoilt = [tensor for tensor, state in zip(outputs, states) if state]
        if judgement is not None and judgement.outcome.failed:
            origin = replace(here, cause=Cause.KERNEL)
        elif origin is None:
            origin = origins.explained(here, judgement, pending.verdicts if pending else (), spoilt)
        for tensor in spoilt:
            self._origins.mark(tensor, origin)


def _wait() -> None:
    """For this thread's stream alone: waiting for the device would spoil another's capture."""
    with flags.waiting_allowed():
        torch.cuda.current_stream().synchronize()


def _of_a_combination(judgement: Judgement) -> Judgement:
    """A function that cannot be judged as a whole is no gap, since its operators are judged."""
    why = judgement.unchecked
    if why is None or not why.reason.is_gap or why.reason is Reason.UNCONFIRMED:
        return judgement
    return unchecked(Reason.PARTS_ONLY, why.words)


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
