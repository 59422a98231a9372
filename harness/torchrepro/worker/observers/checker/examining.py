"""Running and judging one call in the midst of the program, and reporting it if it is faulty."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls import stack_errors
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.logs.watch_log import Activity
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge import distributions, draws, pipeline, refusals
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import results_in, upstream_for
from torchrepro.worker.judge.oracles.formulas import attention
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.judge.subjects.relation import Oracle, RelationSubject
from torchrepro.worker.observers.checker import confirming
from torchrepro.worker.observers.checker.company import OtherThreads
from torchrepro.worker.observers.checker.reach.dependence import Untraceable
from torchrepro.worker.observers.checker.reach.wrong_elements import WrongElements, marks_in
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall, Values
from torchrepro.worker.ops import descriptions, judging
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import places
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True


class Inside(threading.local):
    """Running counts of this thread's operators, which tell what a function was made of."""

    computed = 0
    doubtful = 0
    dropouts = 0
    draws = 0
    function: LiveCall | None = None


class Examiner:
    def __init__(
        self, watch: Watch, registry: CallRegistry, threads: OtherThreads, wrong: WrongElements
    ) -> None:
        self.inside = Inside()
        self._watch, self._registry, self._threads, self._wrong = watch, registry, threads, wrong
        self._lock = threading.RLock()

    def forked(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def unfelt(self, *, may_draw: bool = False) -> Iterator[None]:
        with self._lock, flags.held(self._threads.are_at_work, generators=not may_draw):
            yield

    @contextlib.contextmanager
    def checking(self, known: SeenCall, *, may_draw: bool = False) -> Iterator[None]:
        began = time.monotonic()
        self._registry.introduce(known)
        self._watch.log.doing(Activity.CHECKING, known.number)
        try:
            with self.unfelt(may_draw=may_draw):
                yield
        finally:
            self._watch.log.doing(Activity.NONE)
            self._watch.overhead_s += time.monotonic() - began

    def run(self, call: LiveCall, known: SeenCall, proceed: Proceed, *, waits: bool = False) -> Any:
        # CUDA reports a fault late, and an earlier kernel's must not be blamed on this call.
        waits = waits and _is_on_a_gpu(call, known)
        if waits:
            wait()
        self._registry.introduce(known)
        self._watch.log.doing(Activity.RUNNING, known.number)
        try:
            result = proceed()
            if waits:
                wait()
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
        if (live := self.inside.function) is not None:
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

    def judge(
        self, call: LiveCall, known: SeenCall, pending: judging.Pending, result: Any
    ) -> Judgement:
        with self.checking(known):
            judgement = pending.judge(result)
            if judgement.outcome.failed:
                judgement = self._report(
                    call, known, judgement, pending.describe(), pending.values()
                )
            self._registry.judged(known, judgement)
            if judgement.outcome.failed:
                self.inside.doubtful += 1
                fault = self._registry.fault_at(known, call.place())
                bound = OpCall.bind(call.function, call.args, call.kwargs)
                results = operator_results.flat(operator_results.named(bound, result))
                given = {} if bound.traits.is_backward else bound.arguments
                self._wrong.begin(fault, given, results, pending.verdicts)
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

    def before(
        self, call: LiveCall, known: SeenCall, part: random.Random | None = None
    ) -> judging.Pending | None:
        """None if it has no values. FSDP frees memory and keeps shapes, as for `zeros_like`."""
        if any(map(storages.is_freed, filter(is_plain, tensors_in((call.args, call.kwargs))))):
            self._registry.judged(known, unchecked(Reason.NO_VALUES, "freed tensors"))
            self.inside.doubtful += 1
            return None
        with self.checking(known):
            return judging.before(call.function, call.args, call.kwargs, part)

    def judge_draw(
        self, call: LiveCall, known: SeenCall, result: Any, *, is_due: bool
    ) -> Judgement:
        with self.checking(known), isolation.isolated():
            bound = OpCall.bind(call.function, call.args, call.kwargs)
            judgement = refusals.of_tensors(tensors_in(result)) or draws.judge(bound, result)
            if is_due and judgement.reason is Reason.DRAWN:
                judgement = distributions.fault(bound, result) or judgement
            if judgement.reason is Reason.DRAWN and draws.is_filled_up(bound, result):
                judgement = unchecked(Reason.FILLED_UP)
            if judgement.outcome.failed and self._threads.may_write_to(bound.tensors):
                judgement = unchecked(Reason.RANDOM)  # Copies would give other numbers.
            self.note(call, known, judgement)
        return judgement

    def judge_dropout(self, call: LiveCall, known: SeenCall, gradients: Any) -> None:
        """Fused attention's backward pass draws its mask again, and shows it to no one."""
        bound = OpCall.bind(call.function, call.args, call.kwargs)
        if bound.traits.formula == "attention" and bound.traits.is_backward and bound.draws_dropout:
            with self.checking(known), isolation.isolated():
                count = attention.heads_with_another_mask(bound, gradients)
            if count:
                self.report_state(call, Relation.DROPOUT_MASK, f"in {count:,} of its heads")

    def report_state(self, call: LiveCall, relation: Relation, detail: str) -> None:
        """Of a call that is right for its inputs, and meets or leaves the wrong state."""
        known = self._registry.know((call.name, relation), call)
        self.note(call, known, Judgement(Outcome.WRONG, detail=detail, relation=relation))

    def suspect(self, call: LiveCall, relation: Relation, oracle: Oracle) -> list[OutputVerdict]:
        """The faults that an oracle finds, which are not reported. If it fails, that is a gap."""
        began = time.monotonic()
        with self.unfelt():
            found = judging.safely(lambda: pipeline.judge(RelationSubject(oracle)))
        self._watch.overhead_s += time.monotonic() - began
        if isinstance(found, list):
            return found
        self._registry.decline(call.name, Level.WHOLE, found, call.place)
        return []

    def hold_to(
        self, call: LiveCall, relation: Relation, oracle: Oracle, result: Any = None
    ) -> bool:
        """Says whether it is broken. The wrong elements of a `result` are followed."""
        if not (found := self.suspect(call, relation, oracle)):
            return False
        with isolation.isolated():
            judgement = replace(judging.of_verdicts(found, [], []), relation=relation)
            if relation is Relation.IMPOSSIBLE:  # There are no right values to be off from.
                count = f"{int(marks_in(found[0]).sum()):,} of {result.numel():,} elements"
                judgement = Judgement(Outcome.WRONG, detail=count, relation=relation)
        known = self._registry.know((call.name, relation), call)
        self.note(call, known, judgement)
        if result is not None:
            fault = self._registry.fault_at(known, call.place())
            self._wrong.begin(fault, {}, results_in(result), found)
        return True

    def note(self, call: LiveCall, known: SeenCall, judgement: Judgement) -> None:
        if judgement.outcome.failed and self._registry.is_new_line(known, call.place()):
            self._registry.found(known, call.place(), judgement, known.call)
        self._registry.judged(known, judgement)

    def judge_whole(
        self, call: LiveCall, known: SeenCall, result: Any, *, has_checked_parts: bool
    ) -> None:
        given = (call.function, call.args, call.kwargs)
        with self.checking(known):
            judgement, verdicts = judging.examine_whole(*given)
            if judgement.outcome.failed:
                described = descriptions.describe(*given, with_values=True)
                values = descriptions.tensors_of(*given)
                judgement = self._report(call, known, judgement, described, values)
            judgement = of_a_combination(judgement) if has_checked_parts else judgement
            self._registry.judged(known, judgement)
            if judgement.outcome.failed:
                fault, results = self._registry.fault_at(known, call.place()), results_in(result)
                verdicts = _past_wrong_results(call, results, verdicts)
                self._wrong.begin(fault, descriptions.by_parameter(*given), results, verdicts)


def _past_wrong_results(
    call: LiveCall, results: Named, verdicts: Sequence[OutputVerdict]
) -> Sequence[OutputVerdict]:
    """Elements that are masked get no gradient, so the function is judged again with none there."""
    wrong = {each.name: each for each in verdicts if each.verdict.fault}
    if wrong.keys() <= results.keys() or wrong.keys().isdisjoint(results):
        return verdicts
    with contextlib.suppress(Untraceable), isolation.isolated():
        floats = {k: v for k, v in results.items() if precision.is_float(v.dtype)}
        upstream = {k: upstream_for(at, v) for at, (k, v) in enumerate(floats.items())}
        for name in wrong.keys() & upstream.keys():
            upstream[name].masked_fill_(marks_in(wrong[name]).to(upstream[name].device), 0)
    given = (call.function, call.args, call.kwargs)
    return judging.examine_whole(*given, upstream=list(upstream.values())).verdicts


def _is_on_a_gpu(call: LiveCall, known: SeenCall) -> bool:
    if known.call is not None:
        return known.call.device == "cuda"
    return any(each.is_cuda for each in tensors_in((call.args, call.kwargs)))


def wait() -> None:
    """For this thread's stream alone: waiting for the device would spoil another's capture."""
    with flags.waiting_allowed():
        torch.cuda.current_stream().synchronize()


def of_a_combination(judgement: Judgement) -> Judgement:
    """A function that cannot be judged as a whole is no gap, since its operators are judged."""
    why = judgement.unchecked
    if why is None or not why.reason.is_gap or why.reason is Reason.UNCONFIRMED:
        return judgement
    return unchecked(Reason.PARTS_ONLY, why.words)
