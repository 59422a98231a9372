"""A fault stands only if it shows again on private copies, which nothing else can write to."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.worker.backend import isolation, memory
from torchrepro.worker.ops import judging, rebuilding

_TRIES = 3
"""A race inside a kernel does not show in every run."""


def confirmed(
    first: Judgement, call: Call, values: Mapping[str, torch.Tensor], *, is_shared: bool
) -> Judgement:
    """`is_shared` says whether another thread or process may write to these tensors.

    The call runs again in this process, since a fault may need its kernels and their caches.
    """
    # A neighbour may also belong to a stream or a collective, of which nothing is known here.
    is_explained = is_shared or all(each.kind is FaultKind.OUTSIDE for each in first.faults)
    for _ in range(1 if is_explained else _TRIES):
        again = _on_copies(call, values)
        if again.outcome is Outcome.WRONG:
            return again if is_shared else first
        if again.reason and not again.reason.is_gap:
            break
        if again.outcome is not Outcome.PASS:  # It cannot be run again, as for lack of memory.
            return unchecked(Reason.JUDGE_FAILED, "no copies") if is_shared else first
    if is_explained:
        return again
    if again.outcome is Outcome.PASS and _shows_old_memory(call, values):
        return replace(first, relation=Relation.UNWRITTEN)
    return unchecked(Reason.UNCONFIRMED, first.words)


def _shows_old_memory(call: Call, values: Mapping[str, torch.Tensor]) -> bool:
    """A kernel that leaves a result unwritten is right wherever fresh memory holds zeros."""
    with contextlib.suppress(Exception), isolation.isolated():
        usual, other = (rebuilding.rebuild(call, values=values) for _ in range(2))
        right = usual.run()
        with memory.fresh_memory_as_nan(call.device):
            found = other.run()
        return any((each.isnan() & ~right[name].isnan()).any() for name, each in found.items())
    return False


def _on_copies(call: Call, values: Mapping[str, torch.Tensor]) -> Judgement:
    try:
        return judging.judge_call(call, values=values)
    except Exception as error:
        return unchecked(Reason.JUDGE_FAILED, type(error).__name__)
