"""Fused operators as plain ones. Most have no float64 form, and cuDNN's give garbage for it.

A formula returns what its operator does, with None for a result that is unspecified.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.oracles.formulas import (
    attention,
    distances,
    embeddings,
    groups,
    norms,
    optimizers,
    products,
    recurrent,
    scaling,
)

Formula = Callable[[OpCall], Any]

_MODULES = {
    "attention": attention,
    "distances": distances,
    "embeddings": embeddings,
    "groups": groups,
    "norms": norms,
    "optimizers": optimizers,
    "products": products,
    "recurrent": recurrent,
    "scaling": scaling,
}


def of(call: OpCall) -> Formula | None:
    module = call.traits.formula
    if module is None or call.draws_dropout:
        return None
    given = call.arguments  # With other options, these kernels serve as their own reference.
    if given.get("scale_grad_by_freq") is False or given.get("p", math.inf) != math.inf:
        return None
    written = call.operator.written
    is_usual_form = bool(written) == call.traits.updates_its_state and "out" not in written
    return _MODULES[module].compute if is_usual_form else None


def takes_another_way(call: OpCall) -> bool:
    """Whether the formula cannot show how its operator rounds."""
    return call.traits.formula in ("optimizers", "recurrent")
