"""Having each distinct call judged from the very inputs that it had, and some repeated ones."""

from __future__ import annotations

import contextlib
import random
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Carrier, Level, Reach
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.observers.checker import forks, graphs, sampling, sparse
from torchrepro.worker.observers.checker.company import OtherThreads
from torchrepro.worker.observers.checker.examining import Examiner, of_a_combination
from torchrepro.worker.observers.checker.kernels.checker import KernelChecker
from torchrepro.worker.observers.checker.lengths import Lengths
from torchrepro.worker.observers.checker.non_finite import origins
from torchrepro.worker.observers.checker.non_finite.origins import Explanation, Origins
from torchrepro.worker.observers.checker.non_finite.replays import Forward
from torchrepro.worker.observers.checker.non_finite.tracker import Tracker
from torchrepro.worker.observers.checker.ranks.collectives import Collectives
from torchrepro.worker.observers.checker.ranks.sharding import unreduced
from torchrepro.worker.observers.checker.reach.wrong_elements import WrongElements
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.observers.checker.state.casts import CachedCasts
from torchrepro.worker.observers.checker.state.recomputation import Recomputations
from torchrepro.worker.ops import descriptions, functions
from torchrepro.worker.ops.descriptions import NotRecordable
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, LiveKernel, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_OUTPUTS = 4
_MOST_IN_A_FORMULA = 32
"""Of one operator. Attention's backward pass, which has no loop, makes about ten."""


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
        self._examiner = Examiner(watch, self._registry, self._threads, self._wrong)
        self._inside = self._examiner.inside
        self._kernels = KernelChecker(watch, self._registry, self._examiner)
        self._unwritten = self._kernels.aftermath.unwritten
        self._collectives = Collectives(watch, self._registry)
        self._casts = CachedCasts(self._examiner.report_state)
        self._recomputations = Recomputations(watch, self._examiner.report_state)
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
        self._unwritten.next_step()
        self._casts.next_step()
        self._recomputations.next_step()
        return self._is_thorough or is_sampled or self._wrong.are_followed

    def wants_lengths(self, lengths: set[int]) -> bool:
        self._sampler.lengths_vary = True
        return self._lengths.takes(lengths)

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        self._collectives.collect(call)
        if self._wrong.are_followed:
            with self._examiner.unfelt():
                proceed = self._wrong.through(call, proceed)
        proceed = self._kernels.operator(call, proceed)
        if identities.is_custom_operator(call.function):
            self._inside.doubtful += 1
            follow = self._origins.follower(call, _written(call), self._tracked)
            return follow(proceed(), lambda: (None, ()))
        if describe(call.function).traits.is_collective:
            self._inside.doubtful += 1
            return self._collectives.operator(call, proceed)
        if not refusals.computes(call.function):
            return proceed()
        self._inside.computed += 1
        written = _written(call)
        proceed = self._casts.operator(call, self._inside.function, proceed)
        proceed = self._recomputations.operator(call, written, proceed)
        if describe(call.function).traits.dense_form and sparse.has_dense_form(call):
            self._inside.doubtful += 1  # Its function cannot be run on dense copies.
            return self._of_sparse(call, proceed)
        self._threads.note(writes=bool(written))
        known = self._know(call, Level.OPERATOR)
        if known is not None and known.has_dropout:
            self._inside.dropouts += 1
        elif known is None or known.is_declined or known.is_draw or known.is_faulty:
            self._inside.doubtful += 1
        follow = self._origins.follower(call, written, self._tracked)
        if known is None:
            return follow(proceed(), lambda: (None, ()))
        judgement = pending = None
        with self._turn(known, call) as is_due:
            if is_due and not known.is_draw:
                pending = self._examiner.before(call, known, self._part_of(known))
            result = self._examiner.run(call, known, proceed, waits=is_due)
            if pending is not None:
                judgement = self._examiner.judge(call, known, pending, result)
            # A draw's test is cheap and its faults are rare, so on a CPU each run is tested.
            elif known.is_draw and (is_due or (known.call and known.call.device == "cpu")):
                judgement = self._examiner.judge_draw(call, known, result)

        def explain() -> Explanation:
            if judgement is not None or known.is_declined or known.is_draw:
                return judgement, pending.verdicts if pending else ()
            known.is_suspect = bool(written)  # What it has overwritten is gone.
            late = None if written else self._examiner.before(call, known)
            if late is None:
                return None, ()
            return self._examiner.judge(call, known, late, result), late.verdicts

        return follow(result, explain, is_wrong=bool(judgement and judgement.outcome.failed))

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        self._collectives.collect()
        proceed = self._kernels.function(call, proceed)
        if not traits_of(call.name).has_values or identities.is_custom_operator(call.function):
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
        self._casts.returned(result)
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
                self._check_whole(call, result, has_checked_parts=False)
            elif inside.dropouts != dropouts:
                self._check_without_dropout(call, result, is_sound=is_sound)
            elif is_sound and _is_composite(call, result, inside.computed - computed):
                self._check_whole(call, result, has_checked_parts=True)
        return result

    def kernel(self, call: LiveKernel, proceed: Proceed) -> Any:
        if call.kind is not KernelKind.FUNCTION:
            self._wrong.arrive([call.args, call.kwargs], Reach.UNKNOWN)
        return self._kernels.call(call, proceed)

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        self._unwritten.arrive(call.args, Reach.UNKNOWN)
        self._wrong.arrive(call.args, Reach.UNKNOWN)
        if self._graphs.key(call) not in self._registry.known and self._skips(call, Level.GRAPH):
            return proceed()
        known = self._graphs.know(call)
        judgement = judge = None
        with self._turn(known, call) as is_due:
            if is_due:
                with self._examiner.checking(known, may_draw=True):
                    judge = self._graphs.before(call, known)
            result = self._examiner.run(call, known, proceed)
            if judge is not None:
                with self._examiner.checking(known, may_draw=True):
                    judgement = judge(result)

        def explain() -> Explanation:
            known.is_suspect = judgement is None
            return judgement, ()

        follow = self._origins.follower(call, [], self._tracked)
        return follow(result, explain, is_wrong=bool(judgement and judgement.outcome.failed))

    def before_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._tracker.keep(Forward(module, args, kwargs))

    def loss(self, tensors: Sequence[torch.Tensor]) -> None:
        self._wrong.arrive(tensors, Reach.LOSS)
        self._unwritten.arrive(tensors, Reach.LOSS)
        self._tracker.look(Carrier.LOSS, tensors, waits=self._is_thorough)

    def after_backward(self) -> None:
        if self._watch.regions.pace.was_all_seen and (count := unreduced(self._watch.models)):
            call = LiveCall(torch.autograd.backward, (), {}, self._watch.place)
            detail = f"each rank keeps its own gradient of {count} of the weights"
            self._examiner.report_state(call, Relation.UNREDUCED, detail)

    def output(self, module: torch.nn.Module, result: Any) -> None:
        self._tracker.look(
            Carrier.OUTPUT, tensors_in(result)[:_MOST_OUTPUTS], waits=self._is_thorough
        )

    def before_update(self, optimizer: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        self._wrong.arrive(gradients, Reach.GRADIENT)
        self._unwritten.arrive(gradients, Reach.GRADIENT)
        self._tracker.before_update()
        if getattr(optimizer, "found_inf", None) is None:  # A gradient scaler expects overflows.
            self._tracker.look(Carrier.GRADIENT, gradients, waits=self._is_thorough)

    def forked(self) -> None:
        self._examiner.forked()
        self._registry.forked()
        self._tracker.forked()
        self._collectives.forked()

    def close(self, interrupted: bool) -> None:
        with contextlib.suppress(RuntimeError):  # After a CUDA fault, nothing arrives.
            self._tracker.collect(waits=True)
            self._collectives.close()
        self._tracker.next_step()  # Its last batch must not count as one that the program holds.
        self._wrong.close()
        self._unwritten.next_step()

    def _of_sparse(self, call: LiveCall, proceed: Proceed) -> Any:
        """These calls have no description, and so no case."""
        tensors = tensors_in((call.args, call.kwargs))
        key = (call.function, *((each.layout, each.shape, each.dtype) for each in tensors))
        known = self._registry.known.get(key)
        if known is None and self._skips(call, Level.OPERATOR):
            return proceed()
        known = known or self._registry.add(key, call.name, Level.OPERATOR, call.place(), str(key))
        with self._turn(known, call) as is_due:
            return self._examiner.judge_sparse(call, known, proceed) if is_due else proceed()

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
                refusal = of_a_combination(refusal)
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
        if self._origins.is_replaying and functions.is_overload(operator):
            is_due |= bool(_written(call))  # It cannot be judged after it has made a NaN.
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

    def _check_whole(self, call: LiveCall, result: Any, *, has_checked_parts: bool) -> None:
        known = self._know(call, Level.WHOLE)
        if known is not None:
            with self._turn(known, call) as is_due:
                if is_due:
                    self._examiner.judge_whole(
                        call, known, result, has_checked_parts=has_checked_parts
                    )

    def _check_without_dropout(self, call: LiveCall, result: Any, *, is_sound: bool) -> None:
        """Its kernel shows its mask to no one, so the same kernels are judged with none."""
        given = descriptions.by_parameter(call.function, call.args, call.kwargs)
        _, own_name = traits_of(call.name).dropout or (0, "dropout")
        chances = given.keys() & {own_name, "dropout_p"}
        if not (is_sound and chances and call.note):
            self._registry.decline(call.name, Level.WHOLE, unchecked(Reason.RANDOM), call.place)
            return
        items = [(name, 0.0 if name in chances else value) for name, value in given.items()]
        args, kwargs = [value for _, value in items[: len(call.args)]], items[len(call.args) :]
        plain = replace(call, args=args, kwargs=dict(kwargs))
        self._check_whole(plain, result, has_checked_parts=False)

    def _tracked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Reading a GPU's tensor waits for it, so those are read only in some steps."""
        if self._tracker.is_done:
            return []
        reads_all = self._is_thorough or self._origins.is_replaying
        return origins.readable([each for each in tensors if reads_all or not each.is_cuda])


def _written(call: LiveCall) -> list[torch.Tensor]:
    operator = describe(call.function)
    writes = operator.written or operator.traits.updates_statistics
    return OpCall.bind(call.function, call.args, call.kwargs).written if writes else []


def _is_composite(call: LiveCall, result: Any, operators: int) -> bool:
    """Whether there is more to it than its operators: a backward formula, or their combination."""
    inputs, outputs = tensors_in((call.args, call.kwargs)), tensors_in(result)
    if not outputs or any(each is given for each in outputs for given in inputs):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        return any(each.requires_grad for each in outputs)
    return operators > 1 and getattr(torch.nn.functional, call.name, None) is call.function
