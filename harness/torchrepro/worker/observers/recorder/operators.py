"""Describing a call below autograd, if a case can repeat it with made-up values."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from torchrepro.shared.calls.description import Call, Site
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.ops import descriptions
from torchrepro.worker.watch.observer import LiveCall


def key(live: LiveCall) -> Hashable | None:
    """None for an operator that computes nothing, such as a view."""
    if not refusals.computes(live.function):
        return None
    return descriptions.key(live.function, live.args, live.kwargs)


def why_left_out(live: LiveCall) -> str | None:
    if "cholesky" in live.name:
        return "it needs a positive definite matrix"
    refusal = refusals.of_call(OpCall.bind(live.function, live.args, live.kwargs))
    return refusal.unchecked.words if refusal and refusal.unchecked else None


def describe(live: LiveCall, site: Site) -> Call:
    return descriptions.describe(live.function, live.args, live.kwargs, site, with_values=True)


def tensors(live: LiveCall) -> dict[str, torch.Tensor]:
    return descriptions.tensors_of(live.function, live.args, live.kwargs)
