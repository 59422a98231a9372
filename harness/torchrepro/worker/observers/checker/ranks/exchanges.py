"""Computing each collective again from the samples that its ranks have left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.traits import Exchange
from torchrepro.worker.observers.checker.ranks.meetings import Note
from torchrepro.worker.ops import judging

_WRONG = "what arrived on rank {} does not follow from what the ranks gave"
_STRIDED = "; a tensor is not contiguous, so try a copy that is"
_REDUCTIONS: dict[str | None, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@dataclass
class Share(Note):
    """One rank's part in one collective."""

    ranks: tuple[int, ...] = ()
    exchange: Exchange = Exchange.BROADCAST
    root: int | None = None
    """Within the group, as `rank` is."""
    reduction: str | None = None
    sent: list[torch.Tensor] = field(default_factory=list)
    received: list[torch.Tensor] = field(default_factory=list)
    began: float = 0.0
    is_contiguous: bool = True

    def judge(self, all_ranks: Sequence[Any]) -> Judgement | None:
        judgement = _judge(self, all_ranks)
        if judgement is None or not judgement.outcome.failed:
            return judgement
        detail = _WRONG.format(self.ranks[self.rank])
        detail += "" if all(each.is_contiguous for each in all_ranks) else _STRIDED
        return replace(judgement, detail=detail, extent="")


def _judge(own: Share, others: Sequence[Share]) -> Judgement | None:
    exchange, by_time = own.exchange, sorted(others, key=lambda e: -abs(e.began - own.began))
    nearest = {each.rank: each for each in by_time}
    if own.root not in (None, own.rank) and not exchange.is_from_root:
        return Judgement(Outcome.PASS) if own.root in nearest else None  # It only gives.
    senders = [own.root] if exchange.is_from_root else range(len(own.ranks))
    if not own.received or any(each not in nearest for each in senders):
        return None
    pieces = [nearest[each or 0].sent[own.rank if exchange.cuts else 0] for each in senders]
    if not exchange.reduces:
        sent, got = (_joined(each) for each in (pieces, own.received))
        return judging.judge_outputs(torch.clone, [sent], {}, got)
    if own.reduction not in _REDUCTIONS:
        return None

    def reduce(*terms: torch.Tensor) -> torch.Tensor:
        total = functools.reduce(_REDUCTIONS[own.reduction], terms)
        return total / len(terms) if own.reduction == "AVG" else total

    return judging.judge_outputs(reduce, pieces, {}, own.received[0])


def _joined(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    """A copy must keep every bit, so floats are compared as whole numbers."""
    return torch.cat([each.contiguous().view(torch.uint8) for each in pieces])
