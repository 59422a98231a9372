"""Gradients that no float64 run of a function shows: through its draws, and of second order."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.backend import flags
from torchrepro.worker.judge import other_derivatives
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import map_tensors, tensors_in
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.observer import LiveCall

_MOST_ELEMENTS = 1 << 18
"""A formula is the same at any size, and these arguments are held until the backward pass."""
_MOST_RUNS = 4
"""Of a line. A gradient penalty comes after a model's runs on real and on made-up samples."""


class Derivatives:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self._runs: Counter[Hashable] = Counter()

    def through_draws(self, call: LiveCall) -> None:
        if "generator" not in call.kwargs and self._takes(call):
            self._judge(call, Relation.DERIVATIVE, other_derivatives.with_the_same_draws)

    def await_second_order(self, call: LiveCall, result: Any) -> None:
        """It is judged only if the program makes a graph of this call's backward pass."""
        node = next(filter(None, nodes.of(result)), None)
        if node is not None and self._takes(call):
            place, (args, kwargs) = call.place(), map_tensors(_alias, (call.args, call.kwargs))
            kept = [(LiveCall(call.function, args, kwargs, lambda: place), _versions(call))]
            node.register_prehook(nodes.hook(call.name, self._before_backward, kept))

    def _before_backward(self, kept: list[tuple[LiveCall, list[int]]], gradients: Any) -> None:
        for call, versions in kept if torch.is_grad_enabled() else ():
            if versions == _versions(call):
                self._judge(call, Relation.SECOND_DERIVATIVE, other_derivatives.of_second_order)
        kept.clear()

    def _takes(self, call: LiveCall) -> bool:
        tensors = tensors_in((call.args, call.kwargs))
        if not all(is_plain(each) and not each.is_inference() for each in tensors):
            return False
        if sum(each.numel() for each in tensors) > _MOST_ELEMENTS:
            return False
        place = call.place()
        key = (call.function, place.line, place.inside)
        self._runs[key] += 1
        return self._runs[key] <= _MOST_RUNS

    def _judge(self, call: LiveCall, relation: Relation, oracle: other_derivatives.Oracle) -> None:
        given = judging.function_call_of(call.function, call.args, call.kwargs)
        with self._examiner.unfelt():
            is_alone = not flags.are_generators_held()
            found = judging.safely(functools.partial(oracle, given)) if is_alone else []
        if isinstance(found, list) and found:
            faults = judging.of_verdicts(found, [], []).faults
            detail = "; ".join(f"{each.output} {each.words}" for each in faults)
            self._examiner.report_state(call, relation, detail)


def _versions(call: LiveCall) -> list[int]:
    return [each._version for each in tensors_in((call.args, call.kwargs))]


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
