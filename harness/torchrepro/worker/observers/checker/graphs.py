"""Checking the graphs of `torch.compile` against the same graphs run eagerly."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchrepro.shared.calls.description import Call, Flags, Layout
from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge import compiled_draws
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.oracles.formulas import control_flow
from torchrepro.worker.judge.references import placing
from torchrepro.worker.observers.checker import subgraphs
from torchrepro.worker.observers.checker.kernels.compiled import CompiledKernels
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_MOST_COPIED_BYTES = 1 << 28


class GraphChecker:
    def __init__(self, watch: Watch, registry: CallRegistry) -> None:
        self._watch = watch
        self._registry = registry
        self._kernels = CompiledKernels(watch, registry)
        self._with_twin: set[Any] = set()

    @staticmethod
    def key(call: LiveCall) -> tuple[Any, tuple[torch.Size, ...]]:
        return call.eager, tuple(each.shape for each in _data(call))

    def know(self, call: LiveCall) -> SeenCall:
        key = self.key(call)
        if (known := self._registry.known.get(key)) is not None:
            return known
        self._registry.note_call(_outline(_data(call)), call.place(), subgraphs.names(call.eager))
        described = f"{call.eager.code} {key[1]}"
        return self._registry.add(key, COMPILED, Level.GRAPH, call.place(), described)

    def before(self, call: LiveCall, known: SeenCall) -> Callable[[Any], Judgement]:
        """The result takes what the program's own run of the graph returned."""
        eager, args = call.eager, call.args
        if self._kernels.takes(eager):
            eager.has_kernels = True
            return self._kernels.before(call, known)
        if subgraphs.has_foreign_operator(eager):
            judgement = unchecked(Reason.FOREIGN_GRAPH)
        elif not eager.replays and (plain := _plain_form(eager)) is not None:
            compiled, plain = map(_in_this_grad_mode, (call.function, plain))
            if "flex_attention" in subgraphs.names(eager):
                compiled = functools.partial(_with_function_modes, compiled)
            judgement = judging.judge_whole(compiled, args, {}, reference=plain)
            if judgement.reason is Reason.RANDOM and torch.is_grad_enabled():
                self._with_its_own_draws(call, known, compiled, plain)
        else:
            return self._from_its_outputs(call, known)
        self._note(call, known, judgement, args)
        return lambda _: judgement

    def _with_its_own_draws(self, call: LiveCall, known: SeenCall, graph: Any, plain: Any) -> None:
        slope = judging.safely(
            functools.partial(compiled_draws.wrong_slope, graph, plain, call.args)
        )
        if isinstance(slope, float):
            detail = f"with the same draws, its slope is {slope:.0%} of what its gradient claims"
            found = Judgement(Outcome.WRONG, detail=detail, relation=Relation.DERIVATIVE)
            self._registry.found(known, call.place(), found, None)
            self._registry.judged(known, found)

    def _from_its_outputs(self, call: LiveCall, known: SeenCall) -> Callable[[Any], Judgement]:
        kept = _as_they_are(call.args)
        try:
            eager = _in_this_grad_mode(copy.deepcopy(call.eager))
        except Exception:  # The model's layers are in it, and one of them refuses.
            eager = None

        def judge(result: Any) -> Judgement:
            has_gradient = any(each.requires_grad for each in tensors_in(result))
            if has_gradient and not call.eager.has_its_gradient_checked:
                self._watch.not_seen(COMPILED, Reason.GRAPH_GRADIENT)
            judgement = unchecked(Reason.UNCOPIED_GRAPH)
            if eager is not None:
                judgement = judging.judge_outputs(eager, kept, {}, result)
            self._note(call, known, judgement, kept)
            return judgement

        return judge

    def _note(
        self, call: LiveCall, known: SeenCall, judgement: Judgement, args: Sequence[Any]
    ) -> None:
        was_faulty, eager, place = known.is_faulty, call.eager, call.place()
        flat = subgraphs.without_checkpoints(eager)
        is_whole = subgraphs.is_self_contained(flat)
        known.is_declined = judgement.reason is Reason.RANDOM
        if known.is_declined and is_whole and self._has_twin(eager, flat, args, place):
            judgement = unchecked(Reason.DROPOUT)
        self._registry.judged(known, judgement)
        if judgement.outcome.failed and not was_faulty and not hasattr(eager, "found"):
            eager.found = True
            self._registry.found(known, place, judgement, None)
            if is_whole:
                self._registry.investigate_graph_later(known, flat, args, judgement)

    def _has_twin(self, eager: Any, flat: Any, args: Sequence[Any], place: CallSite) -> bool:
        """Compiled dropout draws other numbers than eager dropout, so they cannot be compared."""
        if eager not in self._with_twin and (twin := subgraphs.without_dropout(flat)) is not None:
            self._with_twin.add(eager)
            known = self._registry.add(twin, COMPILED, Level.GRAPH, place, twin.code)
            self._registry.investigate_graph_later(known, twin, args, None)
        return eager in self._with_twin


def _in_this_grad_mode(graph: Any) -> Any:
    """One that holds `torch.func.grad` relies on it, and the judge turns it off where it can."""
    return torch.enable_grad()(lambda *given: graph(*given)) if torch.is_grad_enabled() else graph


def _with_function_modes(graph: Any, /, *args: Any) -> Any:
    """Eager `flex_attention` needs one of its own, and the judge turns them all off."""
    with torch._C._EnableTorchFunction():
        return graph(*args)


def _plain_form(eager: Any) -> Any:
    """None unless it can be run a second time."""
    is_plain_already = subgraphs.is_self_contained(eager)
    return eager if is_plain_already else control_flow.without_higher_order(eager)


def _data(call: LiveCall) -> list[torch.Tensor]:
    return [each for each in tensors_in(call.args) if not isinstance(each, torch.nn.Parameter)]


def _as_they_are(args: Sequence[Any]) -> list[Any]:
    """Copies of a graph's arguments. A large model's weights are not copied."""
    tensors = list(filter(is_plain, tensors_in(args)))
    if sum(each.numel() * each.element_size() for each in tensors) > _MOST_COPIED_BYTES:
        tensors = [each for each in tensors if not isinstance(each, torch.nn.Parameter)]
    with isolation.isolated():
        copy_of = storages.copier(tensors)
        copies = {id(each): copy_of(each).requires_grad_(each.requires_grad) for each in tensors}
    return [copies.get(id(each), each) for each in args]


def _outline(data: Sequence[torch.Tensor]) -> Call:
    """Of a graph, only the device and the dtype."""
    device = placing.device_among(data).type
    dtypes = dict.fromkeys(precision.dtype_name(each.dtype) for each in data)
    tensors = {each: Layout((), (), dtype=each) for each in dtypes}
    return Call(
        COMPILED, device, tensors, {}, Flags(autocast=flags.autocast(device)), compiled=True
    )
