"""A Function's second derivative. Autograd takes an intermediate that it saved for a constant."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.backend import flags
from torchrepro.worker.judge import other_derivatives
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.ops import judging
from torchrepro.worker.ops.kernels.judging import of_tensors
from torchrepro.worker.tensors.trees import tensors_in

_MOST_ELEMENTS = 1 << 18


def fault(call: FunctionCall) -> Judgement | None:
    """Of a call on copies, which has been shown to have no side effect."""
    if (
        flags.are_generators_held()
        or sum(e.numel() for e in call.tensors.values()) > _MOST_ELEMENTS
    ):
        return None
    learning = {id(call.tensors[name]) for name in call.differentiated}
    own = call.copy(lambda each: each.detach().requires_grad_(id(each) in learning))

    def with_squares(*args: Any, **kwargs: Any) -> Any:
        """These give its gradient a history, even where its own backward pass gives none."""
        squares = [each * each for each in tensors_in(args) if each.requires_grad]
        return call.function(*args, **kwargs), squares

    oracle = functools.partial(
        other_derivatives.of_second_order, replace(own, function=with_squares)
    )
    found = judging.safely(oracle)
    if not (isinstance(found, list) and found):
        return None
    names = [each.output for each in judging.of_verdicts(found, [], []).faults]
    return of_tensors(Relation.SECOND_DERIVATIVE, names, "disagrees with finite differences")
