"""Fused operators as plain ones. Most have no float64 form, and cuDNN's give garbage for it.

A formula returns what its operator does, with None for a result that is unspecified.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchrepro.worker.judge.calls.operator_kinds import Invocation
from torchrepro.worker.judge.oracles.formulas import (
    attention,
    embeddings,
    norms,
    optimizers,
    recurrent,
)

Formula = Callable[[Invocation], Any]

_FORMULAS: dict[str, Formula] = {
    **attention.FORMULAS,
    **embeddings.FORMULAS,
    **norms.FORMULAS,
    **optimizers.FORMULAS,
    **recurrent.FORMULAS,
}


def of(call: Invocation) -> Formula | None:
    formula = _FORMULAS.get(call.name)
    if formula is None or draws_dropout(call):
        return None
    if call.name in embeddings.FORMULAS and not call.arguments["scale_grad_by_freq"]:
        return None
    is_usual_form = bool(call.operator.written) == (call.name in optimizers.FORMULAS)
    return formula if is_usual_form and "out" not in call.operator.written else None


def draws_dropout(call: Invocation) -> bool:
    given = call.arguments
    return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))


def takes_another_way(call: Invocation) -> bool:
    """Whether the formula cannot show how its operator rounds."""
    return call.name in optimizers.FORMULAS or call.name in recurrent.FORMULAS
