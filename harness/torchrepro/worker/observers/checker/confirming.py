"""A fault stands only if it shows again on private copies, which nothing else can write to."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.worker.ops import judging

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
    return again if is_explained else unchecked(Reason.UNCONFIRMED, first.words)


def _on_copies(call: Call, values: Mapping[str, torch.Tensor]) -> Judgement:
    try:
        return judging.judge_call(call, values=values)
    except Exception as error:
        return unchecked(Reason.JUDGE_FAILED, type(error).__name__)
