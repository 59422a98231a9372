"""Gradients that no float64 run of a function shows: through draws, of second order, in tails."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.judge import exact_runs, other_derivatives
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.turns import Turns
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.observer import LiveCall

_MOST_ELEMENTS = 1 << 18
"""A formula is the same at any size, and these arguments are held until the backward pass."""
_MOST_NODES = 12
"""Between a function and the program's own variables, whose gradient it may then decide."""


class Derivatives:
    def __init__(self, examiner: Examiner, turns: Turns) -> None:
        self._examiner, self._turns = examiner, turns

    def through_draws(self, call: LiveCall, given: FunctionCall) -> None:
        if "generator" not in call.kwargs and self._takes(call, given):
            oracle = functools.partial(other_derivatives.with_the_same_draws, given)
            self._examiner.hold_to(call, Relation.DERIVATIVE, oracle)

    def in_forward_mode(self, call: LiveCall, given: FunctionCall) -> None:
        if self._takes(call, given):
            oracle = functools.partial(other_derivatives.of_tangents, given)
            self._examiner.hold_to(call, Relation.TANGENT, oracle)

    def await_backward(
        self, call: LiveCall, given: FunctionCall, result: Any, *, has_a_formula: bool
    ) -> None:
        """Only the backward pass shows the upstream gradient, and whether a graph is made of it."""
        node = next(filter(None, nodes.of(result)), None)
        if node is None or not self._takes(call, given):
            return
        tensors = list(given.tensors.values())
        is_small = isinstance(result, torch.Tensor) and exact_runs.fits([result, *tensors])
        variables, at = (_variables(tensors), result.output_nr) if is_small else ([], 0)
        call, versions = call.pinned(), _versions(given)
        kept = [(given.copy(_alias), variables)]

        def before_backward(gradients: Any) -> None:
            for given, variables in kept if versions == _versions(kept[0][0]) else ():
                if variables and gradients[at] is not None and is_plain(gradients[at]):
                    self._look_for_losses(call, given, gradients[at].detach(), variables)
                if has_a_formula and torch.is_grad_enabled():
                    oracle = functools.partial(other_derivatives.of_second_order, given)
                    self._examiner.hold_to(call, Relation.SECOND_DERIVATIVE, oracle)
            kept.clear()

        node.register_prehook(nodes.hook(call.name, lambda e: before_backward(e) if kept else None))

    def _look_for_losses(
        self, call: LiveCall, given: FunctionCall, upstream: torch.Tensor, variables: list[Any]
    ) -> None:
        """A lost element counts once it stands in a variable's gradient, with nothing added."""
        for order in (1, 2) if torch.is_grad_enabled() else (1,):
            oracle = functools.partial(other_derivatives.lost, given, upstream, order)
            if found := self._examiner.suspect(call, Relation.LOST_GRADIENT, oracle):
                for each in variables:
                    self._await_gradient(call, each, found, order)

    def _await_gradient(
        self, call: LiveCall, variable: torch.Tensor, found: list[OutputVerdict], passes: int
    ) -> None:
        left = [passes]

        def arrived(gradient: torch.Tensor | None) -> None:
            left[0] -= 1
            if not left[0]:
                handle.remove()
            if not left[0] and gradient is not None and is_plain(gradient):
                shown = functools.partial(other_derivatives.shown_in, gradient, found)
                self._examiner.hold_to(call, Relation.LOST_GRADIENT, shown)

        hook = nodes.hook(call.name, arrived)
        handle = variable.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def _takes(self, call: LiveCall, given: FunctionCall) -> bool:
        tensors = given.tensors.values()
        if not all(is_plain(each) and not each.is_inference() for each in tensors):
            return False
        is_small = sum(each.numel() for each in tensors) <= _MOST_ELEMENTS
        return is_small and self._turns.is_early(Relation.DERIVATIVE, call)


def _variables(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves close behind them, if none is a weight: a model's units saturate by design."""
    found, behind = (
        [each for each in tensors if each.is_leaf and each.requires_grad],
        nodes.of(tensors),
    )
    behind = [each for each in behind if each is not None]
    for node in behind:
        if len(behind) > _MOST_NODES:
            return []
        found += [node.variable] if hasattr(node, "variable") else []
        behind += [each for each, _ in node.next_functions if each and each not in behind]
    return found if all(type(each) is torch.Tensor for each in found) else []


def _versions(call: FunctionCall) -> list[int]:
    return [each._version for each in call.tensors.values()]


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
