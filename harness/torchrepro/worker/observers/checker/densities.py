"""Having the outermost methods of `torch.distributions` judged, on the first runs of each line."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.judge import densities
from torchrepro.worker.observers.checker.derivatives import Derivatives
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.turns import Turns
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True


class Densities(threading.local):
    _is_inside = False

    def __init__(self, watch: Watch, examiner: Examiner, turns: Turns) -> None:
        self._watch, self._examiner, self._turns = watch, examiner, turns
        self._derivatives = Derivatives(examiner, turns)

    def method(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._is_inside or not self._turns.is_early(Relation.LOST_RESULT, call):
            return proceed()
        inside = self._examiner.inside
        self._is_inside, doubtful = True, inside.doubtful - inside.draws
        try:
            result = proceed()
        finally:
            self._is_inside = False
        # A faulty operator has a finding of its own.
        if isinstance(result, torch.Tensor) and inside.doubtful - inside.draws == doubtful:
            with self._watch.unseen():
                self._judge(call, result)
        return result

    def _judge(self, call: LiveCall, result: torch.Tensor) -> None:
        if not (is_plain(result) and result.is_floating_point() and result.numel()):
            return
        if call.args and any(each is result for each in vars(call.args[0]).values()):
            return  # It is a parameter.
        if (given := densities.as_a_function(call.function, call.args, call.kwargs)) is None:
            return
        got, args = result.detach(), [*call.args, *call.kwargs.values()]
        hold_to = functools.partial(self._examiner.hold_to, call, result=got)
        if call.name in densities.DRAWS:
            hold_to(Relation.IMPOSSIBLE, lambda: densities.impossible_draws(args[0], got))
        elif not hold_to(Relation.LOST_RESULT, lambda: densities.wrong_values(given, got)):
            hold_to(
                Relation.IMPOSSIBLE,
                lambda: densities.impossible_values(call.name, given, args, got),
            )
            self._derivatives.await_backward(call, given, result, has_a_formula=False)
