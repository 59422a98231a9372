"""Public functions that are more than their operators, judged with their gradients."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from torchrepro.shared.calls.judgements import unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Level, Reach
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge import draws, exact_runs
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.judge.oracles import exact_values
from torchrepro.worker.observers.checker.derivatives import Derivatives
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.reach.wrong_elements import WrongElements
from torchrepro.worker.observers.checker.recognising import Recogniser
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.observers.checker.state.casts import CachedCasts
from torchrepro.worker.observers.checker.turns import Turns
from torchrepro.worker.ops import descriptions, judging
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_EXACT = (Kind.CONSTANT, Kind.CAST, Kind.MOVE)


class WholeFunctions:
    def __init__(
        self,
        watch: Watch,
        registry: CallRegistry,
        calls: Recogniser,
        turns: Turns,
        examiner: Examiner,
        wrong: WrongElements,
        casts: CachedCasts,
    ) -> None:
        self._watch, self._registry, self._calls, self._turns = watch, registry, calls, turns
        self._examiner, self._wrong, self._casts = examiner, wrong, casts
        self._derivatives = Derivatives(examiner, turns)

    def call(self, call: LiveCall, proceed: Proceed) -> Any:
        if not traits_of(call.name).has_values or identities.is_custom_operator(call.function):
            return proceed()
        inside = self._examiner.inside
        computed, doubtful, dropouts = inside.computed, inside.doubtful, inside.dropouts
        drawn = inside.draws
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
            if inside.dropouts == dropouts:
                if inside.draws == drawn and _has_tangents(call, result):
                    self._derivatives.in_forward_mode(call, _given(call))
                if is_sound:
                    self._check_beyond_float64(call, result)
                elif inside.doubtful - doubtful == inside.draws - drawn > 0:
                    self._check_with_draws(call, result)
        return result

    def _check_beyond_float64(self, call: LiveCall, result: Any) -> None:
        traits = traits_of(call.name)
        if _is_composite(call, result, 0):
            has_a_formula = not traits.skips_gradcheck and not call.is_whole
            self._derivatives.await_backward(
                call, _given(call), result, has_a_formula=has_a_formula
            )
        if traits.kind in _EXACT or traits.reads_layout or not _is_new(call, result):
            return
        is_special = exact_values.is_defined(call.name) or traits.kind is Kind.FUNCTION
        is_wide = result.dtype == torch.float64
        if (is_special or is_wide) and self._is_early(call):
            given, got, is_bare = _given(call), result.detach(), not self._watch.models

            def oracle() -> list[OutputVerdict]:
                found = exact_runs.lost_limits(given, got) if is_special else []
                return found or exact_runs.lost_results(given, got, counts_zeros=is_bare)

            self._examiner.hold_to(call, Relation.LOST_RESULT, oracle, result)

    def _check_with_draws(self, call: LiveCall, result: Any) -> None:
        """It has no reference, since a draw in float64 gives other numbers."""
        traits = traits_of(call.name)
        if not (traits.skips_gradcheck or call.is_whole) and _is_composite(call, result, 0):
            self._derivatives.through_draws(call, _given(call))
        if _is_new(call, result) and not traits.dropout and self._is_early(call):
            oracle = functools.partial(draws.needless_nans, _given(call), result.detach())
            self._examiner.hold_to(call, Relation.NEEDLESS_NAN, oracle, result)

    def _is_early(self, call: LiveCall) -> bool:
        return self._turns.is_early(Relation.LOST_RESULT, call)

    def _check_whole(self, call: LiveCall, result: Any, *, has_checked_parts: bool) -> None:
        known = self._calls.know(call, Level.WHOLE)
        if known is not None:
            with self._turns.turn(known, call) as is_due:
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


def _given(call: LiveCall) -> FunctionCall:
    return judging.function_call_of(call.function, call.args, call.kwargs)


def _has_tangents(call: LiveCall, result: Any) -> bool:
    """Those of `torch.func` lie in wrappers, and its transforms are checked whole."""
    if forward_ad._current_level < 0 or traits_of(call.name).reads_layout:
        return False
    if not any(_is_new(call, each) for each in tensors_in(result)):
        return False
    given = tensors_in((call.args, call.kwargs))
    return any(forward_ad.unpack_dual(each).tangent is not None for each in given)


def _is_new(call: LiveCall, result: Any) -> bool:
    """Whether it has made one plain tensor from such, and has left them as they were."""
    given = tensors_in((call.args, call.kwargs))
    if not (given and isinstance(result, torch.Tensor)) or any(e is result for e in given):
        return False
    return all(map(is_plain, [result, *given])) and result.is_floating_point()


def _is_composite(call: LiveCall, result: Any, operators: int) -> bool:
    """Whether there is more to it than its operators: a backward formula, or their combination."""
    inputs, outputs = tensors_in((call.args, call.kwargs)), tensors_in(result)
    if not outputs or any(each is given for each in outputs for given in inputs):
        return False
    if exact_values.is_defined(call.name) and operators > 1:
        return True
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        return any(each.requires_grad for each in outputs)
    return operators > 1 and getattr(torch.nn.functional, call.name, None) is call.function
