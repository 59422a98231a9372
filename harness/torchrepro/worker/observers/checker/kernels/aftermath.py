"""What a kernel leaves behind that is a fault only if the program goes on to use it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Reach
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.judge.kernels import examination
from torchrepro.worker.judge.kernels.examination import Result
from torchrepro.worker.judge.kernels.kernel_call import UPSTREAM
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.kernels.cuts import Cuts
from torchrepro.worker.observers.checker.kernels.findings import Findings
from torchrepro.worker.observers.checker.kernels.overwrites import (
    Overwrites,
    Stale,
    WeakView,
    changed_part,
)
from torchrepro.worker.observers.checker.kernels.records import Frame, SeenKernel
from torchrepro.worker.observers.checker.kernels.unwritten import FreshMemory, Unwritten
from torchrepro.worker.observers.checker.registry import SeenCall
from torchrepro.worker.ops.kernels import judging
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.observer import LiveCall, LiveKernel, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_HANDING_OUT = (
    torch.Tensor.tolist,
    torch.Tensor.numpy,
    torch.Tensor.__array__,
    torch.Tensor.__repr__,
)


class Aftermath:
    def __init__(self, watch: Watch, examiner: Examiner, findings: Findings) -> None:
        self._watch, self._examiner, self._findings = watch, examiner, findings
        self.unwritten = Unwritten(watch)
        self._fresh = FreshMemory()
        self.overwrites = Overwrites(watch)
        self._cuts = Cuts()

    def operator(self, call: LiveCall, proceed: Proceed, frame: Callable[[], Any]) -> Proceed:
        """The result runs the operator. `frame` gives the kernel that it is inside, if any."""
        operator = describe(call.function)
        if self.overwrites:
            with isolation.isolated():
                bound = OpCall.bind(call.function, call.args, call.kwargs)
                self.overwrites.operator(bound, call.name, frame())
        if operator.traits.is_uninitialised and frame() is None:
            return lambda: self._fresh.noted(proceed())
        if operator.written or operator.traits.is_collective:
            self._fresh.used(tensors_in((call.args, call.kwargs)))
        if self.unwritten.are_followed and frame() is None:
            with self._examiner.unfelt():
                return self.unwritten.through(call, proceed)
        return proceed

    def function(self, call: LiveCall, proceed: Proceed, frame: Callable[[], Any]) -> Proceed:
        if not (self._cuts or self.unwritten.are_followed) or frame() is not None:
            return proceed

        def run() -> Any:
            result = proceed()
            with self._watch.unseen():
                self._cuts.function(call, result)
                if any(call.function is each for each in _HANDING_OUT):
                    self.unwritten.handed_out(call)
            return result

        return run

    def read(self, tensors: Sequence[torch.Tensor], name: str, frame: Frame | None) -> None:
        if self.overwrites:
            self.overwrites.read(tensors, name, frame)

    def unwritten_in(self, tensors: Named, *, is_launch: bool, is_due: bool) -> Named:
        """The elements of a kernel's arguments that nothing has written."""
        found = self.unwritten.marks(tensors) if self.unwritten.are_followed else {}
        for name, each in tensors.items() if is_launch and is_due else ():
            if self._fresh.holds(each):
                found[name] = each.new_ones((), dtype=torch.bool).expand(each.shape)
        self._fresh.used(tensors.values())
        return found

    def after_forward(
        self,
        frame: Frame,
        live: LiveKernel,
        call: FunctionCall,
        results: Named,
        result: Result | None,
    ) -> None:
        """`result` is that of this very run, if it was judged."""
        seen, is_launch = frame.seen, live.kind is KernelKind.LAUNCH
        assert seen
        if result:
            seen.written = result.kernel.written
            seen.overwrites = seen.written if is_launch else result.overwritten
            seen.overwrites = tuple(e for e in seen.overwrites if e not in result.kernel.fresh)
            self._learn(seen, result, seen.overwrites)
            seen.parts = {
                name: changed_part(result.kernel.tensors[name], result.base.after[name])
                for name in (() if is_launch or result.kernel.is_part else seen.overwrites)
            }
            made = {**{k: call.tensors[k] for k in result.kernel.written}, **results}
            self._left(seen, seen.forward, result, made, call.tensors)
            if is_launch and live.wants_gradients:
                wanted = [name for name, each in call.tensors.items() if each.requires_grad]
                with self._examiner.checking(seen.forward):
                    seen.cuts = examination.smooth_in(result, wanted)
        names = {id(each): name for name, each in call.tensors.items()}
        given = [names[id(each)] for each in live.args if isinstance(each, torch.Tensor)]
        frame.inputs = [name if given.count(name) == 1 else "" for name in given]
        frame.views = {name: WeakView(call.tensors[name]) for name in call.tensors}
        # A checkpoint's recomputation hands its tensors to the nodes of the first run. A launch
        # without grad mode may be filling what its own Function is about to save.
        is_followed = nodes.current() is None and (live.wants_gradients or not is_launch)
        returned = set(map(storages.identity, filter(is_plain, results.values())))
        for name in seen.overwrites if is_followed else ():
            needs_gradient = name in call.differentiated
            is_meant = not needs_gradient or storages.identity(call.tensors[name]) in returned
            stale = self._stale(frame, seen.forward, name)
            if is_meant and (part := seen.parts.get(name)):
                if not result:  # A buffer is filled piece by piece, so this run's part is unknown.
                    continue
                stale.view = WeakView(call.tensors[name], part)
            born = live.born if is_meant else None
            self.overwrites.add(replace(stale, born=born, needs_gradient=needs_gradient))
        cut = [name for name in seen.cuts if call.tensors[name].requires_grad]
        if cut and live.wants_gradients:
            written = [call.tensors[name] for name in seen.written]
            report = functools.partial(self._report_cut, seen, cut)
            self._cuts.add((e for e in written if not (e.is_leaf and e.requires_grad)), report)

    def before_backward(self, frame: Frame, upstream: Mapping[int, torch.Tensor]) -> None:
        frame.views.update({f"{UPSTREAM}{at}": WeakView(each) for at, each in upstream.items()})

    def after_backward(self, frame: Frame, gradients: Any, result: Result | None) -> Any:
        """A gradient that lies in overwritten memory is handed on as a copy.

        So whoever still reads that memory is after the old values.
        """
        seen = frame.seen
        assert seen
        if result and seen.backward:
            later = [each for each in result.overwritten if each not in seen.overwrites]
            seen.overwrites_later = {name: result.kernel.tensors[name].stride() for name in later}
            self._learn(seen, result, (*seen.overwrites, *seen.overwrites_later))
            made = {GRADIENT + k: v for k, v in zip(frame.inputs, gradients) if v is not None}
            self._left(seen, seen.backward, result, made, {})
        for name, strides in seen.overwrites_later.items():
            view = frame.views.get(name)
            if seen.backward and view and view.strides == strides and not view.storage.expired():
                self.overwrites.add(self._stale(frame, seen.backward, name))
        copies = []
        for each in gradients:
            if each is not None and is_plain(each) and self.overwrites.holds(each):
                if each.requires_grad or not placing.fits(each.numel() // 8, each.device):
                    self.overwrites.forget(each)
                else:
                    each = storages.copier([each])(each)
            copies.append(each)
        return None if all(a is b for a, b in zip(copies, gradients)) else tuple(copies)

    def _learn(self, seen: SeenKernel, result: Result, overwrites: tuple[str, ...]) -> None:
        if overwrites:
            seen.described = self._findings.described(seen, result.kernel)

    def _stale(self, frame: Frame, known: SeenCall, name: str) -> Stale:
        seen = frame.seen
        assert seen

        def report(reader: str) -> None:
            place, call = self._watch.place(), seen.described
            where = f"{reader} at {place.line}" + (", in the backward pass," * place.backward)
            judgement = replace(judging.overwritten([name]), harm=f"{where} reads it afterwards")
            if call and call.kernel:
                call = replace(call, kernel=replace(call.kernel, intact=(name,)))
            self._findings.report(seen, known, judgement, call)

        return Stale(frame.views[name], report, frame)

    def _left(
        self, seen: SeenKernel, known: SeenCall, result: Result, made: Named, given: Named
    ) -> None:
        if not (result.unwritten or result.kernel.fresh) or result.relation:
            return
        if result.kernel.is_part:
            self._report_left(seen, known, judging.unwritten(result), None, Reach.UNKNOWN, None)
            return
        call = self._findings.described(seen, result.kernel) if result.unwritten else None
        report = functools.partial(self._report_left, seen, known, judging.unwritten(result), call)
        marks = [
            (each.detach(), result.unwritten.get(name, torch.zeros_like(each, dtype=torch.bool)))
            for name, each in made.items()
        ]
        self.unwritten.left(marks, given.values(), (known.operator, seen.place.line), report)

    def _report_left(
        self,
        seen: SeenKernel,
        known: SeenCall,
        judgement: Judgement,
        call: Call | None,
        reach: Reach,
        reader: str | None,
    ) -> None:
        if reach is Reach.UNKNOWN:
            line = (seen.place.file, seen.place.number)
            self._watch.not_seen(known.operator, Reason.UNFOLLOWED, line=line)
            return
        judgement = replace(judgement, harm=f"{reader} reads them" if reader else "")
        self._findings.report(seen, known, judgement, call, reach=reach)

    def _report_cut(self, seen: SeenKernel, names: list[str], user: str) -> None:
        words = "needs a gradient, and is read outside any autograd.Function"
        judgement = judging.of_tensors(Relation.CUT, names, words)
        harm = f"{user} uses its result, and no gradient flows back through it"
        self._findings.report(seen, seen.forward, replace(judgement, harm=harm), None)
