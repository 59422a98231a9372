"""Having each distinct call of a custom kernel judged, once the program's own run of it is over.

Its forward pass is judged as it returns, and its gradient when autograd gets to it. So no code is
run again before the program's own run has shown it to have no side effect.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Level
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.function_call import FunctionCall, floats_in, results_in
from torchrepro.worker.judge.kernels import examination
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.observers.checker.examining import Examiner, of_a_combination
from torchrepro.worker.observers.checker.kernels import side_effects
from torchrepro.worker.observers.checker.kernels.aftermath import Aftermath
from torchrepro.worker.observers.checker.kernels.findings import Findings
from torchrepro.worker.observers.checker.kernels.records import Frame, SeenKernel
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import descriptions
from torchrepro.worker.ops.kernels import identities, judging, second_orders
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes, signatures
from torchrepro.worker.watch.observer import LiveCall, LiveKernel, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_FRAME = "torchrepro_kernel"
_GENERATED = "GeneratedBackwardFor_"
"""Starts the name of the Function that torch makes of a custom operator's backward formula."""
_MOST_TRIES = 3
"""A cache is filled in the first run, while a counter changes in each."""
_MOST_LEAKS = 8
"""Unwritten memory may be masked after one run and read after the next, so more are followed."""
_FIRST_SIZES, _MOST_SIZES = 4, 12
"""Of one kernel at one line: in any step, and in the first step or one whose lengths are checked.

After these, only a call that is twice as large as any before is judged.
"""


class _Thread(threading.local):
    frame: Frame | None = None


class KernelChecker:
    def __init__(self, watch: Watch, registry: CallRegistry, examiner: Examiner) -> None:
        self._watch, self._registry, self._examiner = watch, registry, examiner
        self._findings = Findings(watch, registry)
        self.aftermath = Aftermath(watch, examiner, self._findings)
        self._thread = _Thread()
        self._seen: dict[Hashable, SeenKernel] = {}
        self._sizes: dict[Hashable, list[int]] = defaultdict(list)
        self._answered: set[Any] = set()
        self._caches: dict[int, dict[Any, Any]] = {}

    @property
    def frame(self) -> Frame | None:
        """The run of a kernel that this thread is inside."""
        if self._thread.frame or (node := nodes.current()) is None:
            return self._thread.frame
        is_answered = getattr(node, "_forward_cls", None) in self._answered
        return node.metadata.get(_FRAME) or (Frame(None) if is_answered else None)

    def operator(self, call: LiveCall, proceed: Proceed) -> Proceed:
        """The result runs the operator. A custom one is new here only if no function is shown."""
        if identities.is_custom_operator(call.function):
            return functools.partial(self._custom, call, proceed, is_below_autograd=True)
        function = getattr(nodes.current(), "_forward_cls", type)
        if function.__name__.startswith(_GENERATED) and function not in self._answered:
            self._watch.not_seen(function.__name__.removeprefix(_GENERATED), Reason.CUSTOM_BACKWARD)
        return self.aftermath.operator(call, proceed, lambda: self.frame)

    def function(self, call: LiveCall, proceed: Proceed) -> Proceed:
        if identities.is_custom_operator(call.function):
            return functools.partial(self._custom, call, proceed, is_below_autograd=False)
        return self.aftermath.function(call, proceed, lambda: self.frame)

    def _custom(self, call: LiveCall, proceed: Proceed, *, is_below_autograd: bool) -> Any:
        own, kind = identities.owner(call.function), KernelKind.OPERATOR
        live = LiveKernel(call.function, call.args, call.kwargs, call.place, kind, own)
        if self.frame and self.frame.seen and self.frame.seen.owner is own:
            return proceed()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_below_autograd):
            return self.call(live, functools.partial(_with_grad, live.wants_gradients, proceed))

    def call(self, live: LiveKernel, proceed: Proceed) -> Any:
        kind, given = live.kind, (live.args, live.data)
        with self._own_work():
            self.aftermath.read(tensors_in(given), live.name, self.frame)
        if outer := self.frame:
            outer.is_opaque |= kind not in (KernelKind.FUNCTION, KernelKind.CALLABLE)
            outer.is_native |= identities.is_native(live.owner)
            outer.launches.update({live.name: None} if kind is KernelKind.LAUNCH else {})
            return self._in_backward(outer, proceed) if outer.upstream else proceed()
        if kind is KernelKind.EXTENSION or (what := side_effects.foreign_argument(given)):
            return self._pass_over(live, proceed, "" if kind is KernelKind.EXTENSION else what)
        call = judging.bound(live.function, live.owner, live.args, live.kwargs)
        seen = self._know(live, call)
        frame = Frame(
            seen,
            is_opaque=kind is not KernelKind.FUNCTION,
            is_native=identities.is_native(live.owner),
        )
        if seen is None:
            result = self._inside(frame, live, proceed)
            self._tag(frame, live, result)
            return result
        with self._own_work():
            self._before(live, call, frame)
        run = functools.partial(self._inside, frame, live, proceed)
        try:
            result = self._examiner.run(live, seen.forward, run, waits=frame.state is not None)
        except Exception:
            self._findings.shown(frame, seen.forward, None)
            raise
        node = self._tag(frame, live, result)
        with self._own_work():
            self._after(live, call, frame, result, node)
        live.is_owed = seen.owes_backward or not seen.forward.is_judged
        return result

    def _in_backward(self, frame: Frame, proceed: Proceed) -> Any:
        """A launch that faults the GPU in a backward pass is the fault of that pass's kernel."""
        assert frame.seen
        place = replace(frame.seen.place, backward=True, within=frame.seen.forward.operator)
        call = LiveCall(None, [*frame.upstream.values()], {}, lambda: place)
        return self._examiner.run(call, self._backward_of(frame.seen), proceed, waits=True)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        with self._watch.unseen(), isolation.isolated():
            yield

    def _pass_over(self, live: LiveKernel, proceed: Proceed, what: str | None) -> Any:
        """What runs inside it is judged by itself, as in a checkpoint's function."""
        live.is_unanswered = True
        if live.kind is KernelKind.EXTENSION:
            return proceed()
        if live.kind is not KernelKind.FUNCTION or live.owner in identities.references:
            is_empty = any(each.is_meta for each in tensors_in((live.args, live.kwargs)))
            refusal = unchecked(Reason.NO_VALUES if is_empty else Reason.NOT_PLAIN, what or "")
            self._registry.decline(live.name, Level.KERNEL, refusal, live.place)
        return proceed()

    def _inside(self, frame: Frame, live: LiveKernel, proceed: Proceed) -> Any:
        """A plain callable has no backward pass of its own, so its kernels answer for theirs."""
        self._thread.frame = None if live.kind is KernelKind.CALLABLE else frame
        try:
            return proceed()
        finally:
            self._thread.frame = None

    def _know(self, live: LiveKernel, call: FunctionCall) -> SeenKernel | None:
        """None for a call that others stand for."""
        place, given = live.place(), (*live.args, *live.data.values())
        line = (live.owner, place.line, place.inside)
        key = (line, descriptions.key(None, live.args, live.data))
        self._answered.add(live.owner)
        if (seen := self._seen.get(key)) is not None:
            return seen
        sizes = self._sizes[line, signatures.outline(given, has_options=True), call.differentiated]
        size = sum(each.numel() for each in call.tensors.values())
        is_thorough = not self._watch.step or self._watch.regions.pace.checks_lengths
        is_due = len(sizes) < (_MOST_SIZES if is_thorough else _FIRST_SIZES) or size >= 2 * max(
            sizes
        )
        if not (is_due or self._watch.settings.every_call):
            self._registry.decline(live.name, Level.KERNEL, unchecked(Reason.SAMPLED), live.place)
            return None
        sizes.append(size)
        known = self._registry.add(key, live.name, Level.KERNEL, place, f"{place.line} {key[1]}")
        self._watch.note_new_call()
        self._registry.note_device(call.device.type)
        self._seen[key] = SeenKernel(live.owner, place, known)
        return self._seen[key]

    def _before(self, live: LiveKernel, call: FunctionCall, frame: Frame) -> None:
        seen, is_launch = frame.seen, live.kind is KernelKind.LAUNCH
        assert seen
        waiting, step = seen.waiting or (lambda: None, 0)
        is_waiting = waiting() is not None and step == self._watch.step
        is_due = not seen.forward.is_judged or (seen.owes_backward and not is_waiting)
        is_due = (is_due and seen.tries < _MOST_TRIES) or self._watch.settings.every_call
        is_due |= 0 < seen.leaks < _MOST_LEAKS and not seen.forward.is_faulty
        fresh = self.aftermath.unwritten_in(call.tensors, is_launch=is_launch, is_due=is_due)
        if not (is_due or (fresh and not seen.refusal)):
            return
        seen.tries += is_due
        functions = [] if is_launch else identities.functions_of(live.owner)
        try:
            frame.copy(call, fresh, is_launch=is_launch)
        except placing.TooLarge:
            seen.refusal = unchecked(Reason.TOO_LARGE)
        frame.state = side_effects.PythonState(functions, [*live.args])

    def _refusal(self, frame: Frame, kernel: KernelCall | None) -> Judgement | None:
        assert frame.seen
        if kernel is None:
            return frame.seen.refusal
        effect = frame.state.effect()
        if frame.is_native and side_effects.has_other_ranks():
            effect = side_effects.MAY_COMMUNICATE
        elif side_effects.holds_addresses([*kernel.call.args, *kernel.call.kwargs.values()]):
            effect = "is given addresses as numbers"
        return unchecked(Reason.SIDE_EFFECT, effect) if effect else None

    def _after(
        self, live: LiveKernel, call: FunctionCall, frame: Frame, returned: Any, node: Any
    ) -> None:
        seen, results = frame.seen, results_in(returned)
        assert seen
        seen.needs_backward = any(each.requires_grad for each in results.values())
        seen.needs_backward &= bool(call.differentiated)
        result = None
        if frame.state is not None:
            seen.refusal = self._refusal(frame, frame.copies)
            if not (results or identities.may_write(live.owner)):
                seen.refusal = unchecked(Reason.SIDE_EFFECT, "returns nothing")
            elif not all(map(is_plain, results.values())):
                seen.refusal = unchecked(Reason.NOT_PLAIN, "results that are not plain tensors")
            got = {k: frame.part(v) for k, v in {**call.tensors, **results}.items()}
            result = self._judge(frame, seen.forward, frame.copies, got)
        if result:
            frame.copies, seen.formulas = result.kernel, result.formulas
            seen.leaks = seen.leaks + 1 if result.unwritten or seen.leaks else 0
        self.aftermath.after_forward(frame, live, call, results, result)
        if not seen.owes_backward and not self._watch.settings.every_call:
            frame.copies = None
        if node is not None:
            self._await(frame, node, live, call, results)
        elif seen.needs_backward and frame.state is not None:
            # It has several nodes, so no one upstream gradient is its own.
            if live.kind is KernelKind.FUNCTION:
                seen.refusal = unchecked(Reason.CUSTOM_BACKWARD)
            upstream = examination.made_up_upstream(result.base) if result else {}
            kernel = frame.copies and frame.copies.with_upstream(upstream)
            self._judge(frame, self._backward_of(seen), kernel, {})

    def _tag(self, frame: Frame, live: LiveKernel, returned: Any) -> Any:
        """Gives the one node of its backward pass, if it has such a one."""
        made = {each for each in nodes.of(returned) if each is not None}
        made -= set(nodes.of(live.args)) if live.kind is not KernelKind.FUNCTION else set()
        if len(made) != 1 or live.kind is KernelKind.CALLABLE:
            return None
        (node,) = made
        if live.kind is KernelKind.FUNCTION and getattr(node, "_forward_cls", 0) is not live.owner:
            return None
        if live.kind is KernelKind.OPERATOR and identities.is_composite(live.owner):
            return None
        self._answered.add(getattr(node, "_forward_cls", live.owner))
        node.metadata.update({_FRAME: frame, nodes.PLACE: live.place()})
        return node

    def _await(
        self, frame: Frame, node: Any, live: LiveKernel, call: FunctionCall, results: Named
    ) -> None:
        seen = frame.seen
        assert seen
        if not (seen.owes_backward or frame.copies or seen.overwrites or seen.overwrites_later):
            return
        floats = enumerate(floats_in(results))
        frame.places = {each.output_nr: at for at, each in floats if each.grad_fn is not None}
        if frame.copies:
            seen.waiting = (weakref.ref(frame), self._watch.step)
            frame.put_aside()
            own = {k: v for k, v in call.tensors.items() if v.is_leaf and not v.is_inference()}
            frame.leaves = {name: (each.detach(), each._version) for name, each in own.items()}
        node.register_prehook(nodes.hook(live.name, self._before_backward, frame))
        node.register_hook(nodes.hook(live.name, self._after_backward, frame))

    def _before_backward(self, frame: Frame, upstream: Any) -> None:
        assert frame.seen
        functions = identities.functions_of(frame.seen.owner)
        given = {at: upstream[nr] for nr, at in frame.places.items() if upstream[nr] is not None}
        given = {at: each for at, each in given.items() if is_plain(each)}
        with self._own_work():
            self.aftermath.before_backward(frame, given)
            if frame.copies:
                parts = {at: frame.part(each) for at, each in given.items()}
                frame.upstream = {at: storages.copier([e])(e) for at, e in parts.items()}
                frame.state = side_effects.PythonState(functions, ())

    def _after_backward(self, frame: Frame, gradients: Any, upstream: Any) -> Any:
        seen, result, makes_a_graph = frame.seen, None, torch.is_grad_enabled()
        assert seen
        with self._own_work():
            if frame.copies and frame.upstream:
                kernel = frame.bring_back().with_upstream(frame.upstream)
                seen.refusal = seen.refusal or self._refusal(frame, kernel)
                named = list(zip(frame.inputs, gradients)) * (len(frame.inputs) == len(gradients))
                got = {GRADIENT + k: v for k, v in named if v is not None and k and is_plain(v)}
                got = {name: frame.part(each) for name, each in got.items()}
                result = self._judge(frame, self._backward_of(seen), kernel, got)
                if makes_a_graph and not (frame.is_opaque or seen.refusal):
                    self._second_order(seen, kernel)
                frame.upstream, frame.leaves = {}, {}
            elif seen.owes_backward and seen.refusal:
                self._judge(frame, self._backward_of(seen), None, {})
            elif seen.owes_backward:  # A later run is copied, if the waiting one never gets here.
                self._backward_of(seen)
                seen.tries = min(seen.tries, _MOST_TRIES - 1)
                if seen.waiting and (twin := seen.waiting[0]()):
                    nodes.after_backward(nodes.hook(seen.forward.operator, self._unreached, twin))
            return self.aftermath.after_backward(frame, gradients, result)

    def _second_order(self, seen: SeenKernel, kernel: KernelCall) -> None:
        with self._examiner.unfelt(), side_effects.kept(self._caches.values()):
            found = second_orders.fault(kernel.call)
        if found and not self._backward_of(seen).is_faulty:
            self._findings.report(seen, self._backward_of(seen), found, None)

    def _unreached(self, frame: Frame) -> None:
        """The run that was copied has had no gradient, so one is made up for it."""
        assert frame.seen
        if frame.copies and frame.seen.owes_backward:
            with self._own_work():
                kernel = frame.bring_back()
                kernel = kernel.with_upstream(examination.made_up_upstream(kernel.run()))
                self._judge(frame, self._backward_of(frame.seen), kernel, {})

    def _backward_of(self, seen: SeenKernel) -> SeenCall:
        if seen.backward is None:
            place, name = replace(seen.place, backward=True), seen.forward.operator
            text = f"the gradient of {self._registry.identity(seen.forward)}"
            seen.backward = self._registry.add(seen, name, Level.KERNEL, place, text)
        return seen.backward

    def _judge(
        self, frame: Frame, known: SeenCall, kernel: KernelCall | None, got: Named
    ) -> examination.Result | None:
        seen, result = frame.seen, None
        assert seen
        reference = identities.references.get(seen.owner)
        judgement = seen.refusal or unchecked(Reason.UNFINISHED)
        if kernel and not seen.refusal:
            self._caches.update(frame.state.caches)
            with self._examiner.checking(known), side_effects.kept(self._caches.values()):
                judgement, result = judging.judge(kernel, got, reference, seen.formulas)
            if judgement.reason in (Reason.SIDE_EFFECT, Reason.JUDGE_FAILED, Reason.TOO_LARGE):
                seen.refusal = judgement
            if judgement.reason is Reason.UNCONFIRMED and known is seen.backward:
                judgement, result = _of_changed_arguments(frame) or judgement, None
        if known is seen.forward and not (frame.is_opaque or reference):
            judgement = of_a_combination(judgement)
        self._findings.shown(
            frame, known, result.evidence if result and judgement.checked else None
        )
        if judgement.outcome.failed:
            values = result.kernel if result else None
            shows = values and not (values.is_part and judgement.relation is Relation.ROWS)
            call = self._findings.described(seen, values) if values and shows else None
            self._findings.report(seen, known, judgement, call, values=values)
        else:
            self._registry.judged(known, judgement)
        is_passing = seen.refusal and seen.refusal.reason is Reason.SIDE_EFFECT
        known.is_judged = not (is_passing and seen.tries < _MOST_TRIES)
        return result


def _of_changed_arguments(frame: Frame) -> Judgement | None:
    """For a gradient that copies do not give. Autograd guards only the saved tensors."""
    names = [name for name, (each, version) in frame.leaves.items() if each._version != version]
    words = "has other values by then"
    return judging.of_tensors(Relation.STALE_ARGUMENT, names, words) if names else None


def _with_grad(is_enabled: bool, proceed: Proceed) -> Any:
    with torch.set_grad_enabled(is_enabled):
        return proceed()
