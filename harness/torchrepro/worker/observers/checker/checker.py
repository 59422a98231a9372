"""Having each distinct call judged from the very inputs that it had, and some repeated ones."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.logs.check_log import Carrier, Level, Reach
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import describe
from torchrepro.worker.observers.checker import forks, graphs
from torchrepro.worker.observers.checker.company import OtherThreads
from torchrepro.worker.observers.checker.densities import Densities
from torchrepro.worker.observers.checker.equivalents.routing import Equivalents
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.kernels.checker import KernelChecker
from torchrepro.worker.observers.checker.non_finite import origins
from torchrepro.worker.observers.checker.non_finite.origins import Explanation, Origins
from torchrepro.worker.observers.checker.non_finite.replays import Forward
from torchrepro.worker.observers.checker.non_finite.tracker import Tracker
from torchrepro.worker.observers.checker.python_functions import PythonFunctions
from torchrepro.worker.observers.checker.ranks.agreements import Agreements
from torchrepro.worker.observers.checker.ranks.collectives import Collectives
from torchrepro.worker.observers.checker.ranks.lost_writes import LostWrites
from torchrepro.worker.observers.checker.ranks.meetings import Meetings
from torchrepro.worker.observers.checker.ranks.replicas import Replicas
from torchrepro.worker.observers.checker.ranks.sharded_calls import ShardedCalls
from torchrepro.worker.observers.checker.ranks.sharding import ShardedWeights
from torchrepro.worker.observers.checker.reach.wrong_elements import WrongElements
from torchrepro.worker.observers.checker.recognising import Recogniser
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.observers.checker.state.casts import CachedCasts
from torchrepro.worker.observers.checker.state.recomputation import Recomputations
from torchrepro.worker.observers.checker.state.unwritten_memory import UnwrittenMemory
from torchrepro.worker.observers.checker.turns import Turns, written_by
from torchrepro.worker.observers.checker.whole_functions import WholeFunctions
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, LiveKernel, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_OUTPUTS = 4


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
        self._turns = Turns(watch, self._registry, self._origins, self._wrong)
        self._examiner = Examiner(watch, self._registry, self._threads, self._wrong)
        self._inside = self._examiner.inside
        self._kernels = KernelChecker(watch, self._registry, self._examiner)
        self.overwrites = self._kernels.aftermath.overwrites
        self._unwritten = self._kernels.aftermath.unwritten
        self._memory = UnwrittenMemory(watch, self._registry, self._examiner, self._unwritten)
        self._meetings = Meetings(watch, self._registry)
        self._collectives = Collectives(
            watch, self._registry, self._meetings, self._examiner.report_state
        )
        self.agreements = Agreements(watch, self._registry, self._meetings)
        self._replicas = Replicas(watch, self.agreements)
        self._sharded = ShardedCalls(watch, self._registry, self._meetings)
        self._weights = ShardedWeights(watch, self.agreements, self._examiner.report_state)
        self._lost_writes = LostWrites(self._examiner.report_state)
        self._casts = CachedCasts(self._examiner.report_state)
        self._recomputations = Recomputations(watch, self._examiner.report_state)
        self._equivalents = Equivalents(watch, self._registry, self._turns, self._examiner)
        self._calls = Recogniser(watch, self._registry, self._turns, self._inside)
        self._functions = WholeFunctions(
            watch,
            self._registry,
            self._calls,
            self._turns,
            self._examiner,
            self._wrong,
            self._casts,
        )
        self.shared = self._registry, self._examiner
        """With the observers of compiled code."""
        densities = Densities(watch, self._examiner, self._turns)
        self._python = PythonFunctions(
            watch, self._equivalents.constructor, self._sharded.redistribute, densities.method
        )
        forks.make_safe()

    def wants(self, step: int) -> bool:
        is_hunted = step <= self._tracker.hunts_until and not self._tracker.is_done
        is_due = self._turns.begin_step(step, is_hunted=is_hunted)
        self._tracker.next_step()
        self._wrong.next_step()
        self._unwritten.next_step()
        self._casts.next_step()
        self._recomputations.next_step()
        return is_due or self._wrong.are_followed

    def wants_lengths(self, lengths: set[int]) -> bool:
        return self._turns.takes_lengths(lengths)

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        self._collectives.before_operator(call)
        self._lost_writes.operator(call)
        if self._kernels.frame:
            return self._operator(call, proceed)
        return self._memory.operator(call, lambda: self._operator(call, proceed))

    def _operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._wrong.are_followed:
            with self._examiner.unfelt():
                proceed = self._wrong.through(call, proceed)
        proceed = self._kernels.operator(call, proceed)
        if identities.is_custom_operator(call.function):
            self._inside.doubtful += 1
            follow = self._origins.follower(call, written_by(call), self._tracked)
            return follow(proceed(), lambda: (None, ()))
        if describe(call.function).traits.is_collective:
            self._inside.doubtful += 1
            self._replicas.collective()
            return self._collectives.operator(call, proceed)
        if not refusals.computes(call.function):
            return proceed()
        self._inside.computed += 1
        written = written_by(call)
        proceed = self._casts.operator(call, self._inside.function, proceed)
        proceed = self._recomputations.operator(call, written, proceed)
        if judged := self._equivalents.operator(call, proceed):
            self._inside.doubtful += 1  # Its function cannot be run on plain copies.
            return judged()
        self._threads.note(writes=bool(written))
        known = self._calls.know(call, Level.OPERATOR)
        if known is not None and known.has_dropout:
            self._inside.dropouts += 1
        elif known is None or known.is_declined or known.is_draw or known.is_faulty:
            self._inside.doubtful += 1
            self._inside.draws += bool(known and known.is_draw)
        follow = self._origins.follower(call, written, self._tracked)
        if known is None:
            return follow(proceed(), lambda: (None, ()))
        judgement = pending = None
        with self._turns.turn(known, call) as is_due:
            if is_due and not known.is_draw:
                pending = self._examiner.before(call, known, self._turns.part_of(known))
            result = self._examiner.run(call, known, proceed, waits=is_due)
            if pending is not None:
                judgement = self._examiner.judge(call, known, pending, result)
            # A draw's test is cheap and its faults are rare, so on a CPU each run is tested.
            elif known.is_draw and (is_due or (known.call and known.call.device == "cpu")):
                judgement = self._examiner.judge_draw(call, known, result, is_due=is_due)
            elif known.is_declined and self._turns.is_early(Relation.DROPOUT_MASK, call, known):
                self._examiner.judge_dropout(call, known, result)

        def explain() -> Explanation:
            if judgement is not None or known.is_declined or known.is_draw:
                return judgement, pending.verdicts if pending else ()
            known.is_suspect = bool(written)  # What it has overwritten is gone.
            late = None if written else self._examiner.before(call, known)
            if late is None:
                return None, ()
            return self._examiner.judge(call, known, late, result), late.verdicts

        return follow(result, explain, is_wrong=bool(judgement and judgement.outcome.failed))

    def wrapped(self, call: LiveCall, proceed: Proceed) -> Any:
        return self._lost_writes.wrapped(call, lambda: self._sharded.operator(call, proceed))

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        self._collectives.function(call)
        computed = self._inside.computed
        result = self._functions.call(call, self._kernels.function(call, proceed))
        self._equivalents.function(call, result, computes=self._inside.computed > computed)
        return result

    def kernel(self, call: LiveKernel, proceed: Proceed) -> Any:
        if call.kind is not KernelKind.FUNCTION:
            self._wrong.arrive([call.args, call.kwargs], Reach.UNKNOWN)
            return self._kernels.call(call, proceed)
        return self._recomputations.function(call, lambda: self._kernels.call(call, proceed))

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        self._unwritten.arrive(call.args, Reach.UNKNOWN)
        self._wrong.arrive(call.args, Reach.UNKNOWN)
        if self._graphs.key(call) not in self._registry.known and self._turns.skips(
            call, Level.GRAPH
        ):
            return proceed()
        known = self._graphs.know(call)
        judgement = judge = None
        with self._turns.turn(known, call) as is_due:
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

    def before_capture(self) -> None:
        """The batches that the tracker keeps would hide that the program frees one."""
        self._tracker.collect(waits=True)
        self._tracker.next_step()

    def before_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._recomputations.settle()
        self._tracker.keep(Forward(module, args, kwargs))

    def loss(self, tensors: Sequence[torch.Tensor]) -> None:
        self._wrong.arrive(tensors, Reach.LOSS)
        self._unwritten.arrive(tensors, Reach.LOSS)
        self._tracker.look(Carrier.LOSS, tensors, waits=self._turns.is_thorough)

    def after_backward(self) -> None:
        self._replicas.after_backward()
        self._weights.after_backward()

    def output(self, module: torch.nn.Module, result: Any) -> None:
        self._tracker.look(
            Carrier.OUTPUT, tensors_in(result)[:_MOST_OUTPUTS], waits=self._turns.is_thorough
        )

    def before_update(self, optimizer: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        self._wrong.arrive(gradients, Reach.GRADIENT)
        self._unwritten.arrive(gradients, Reach.GRADIENT)
        self._replicas.before_update(optimizer)
        self._weights.before_update(optimizer)
        self._tracker.before_update()
        if getattr(optimizer, "found_inf", None) is None:  # A gradient scaler expects overflows.
            self._tracker.look(Carrier.GRADIENT, gradients, waits=self._turns.is_thorough)

    def after_update(self, optimizer: Any) -> None:
        if self._unwritten.are_followed:
            self._unwritten.arrive(
                [each["params"] for each in optimizer.param_groups], Reach.WEIGHTS
            )

    def forked(self) -> None:
        self._examiner.forked()
        self._registry.forked()
        self._tracker.forked()
        self._collectives.forked()
        self._meetings.forked()

    def close(self, interrupted: bool) -> None:
        self._python.close()
        self._recomputations.close()
        with contextlib.suppress(RuntimeError):  # After a CUDA fault, nothing arrives.
            self._tracker.collect(waits=True)
            self._recomputations.settle()
            self._collectives.collect()
            self._replicas.close()
            self._meetings.close()
        self._tracker.next_step()  # Its last batch must not count as one that the program holds.
        self._wrong.close()
        self._unwritten.next_step()

    def _tracked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Reading a GPU's tensor waits for it, so those are read only in some steps."""
        if self._tracker.is_done:
            return []
        reads_all = self._turns.is_thorough or self._origins.is_replaying
        return origins.readable([each for each in tensors if reads_all or not each.is_cuda])
