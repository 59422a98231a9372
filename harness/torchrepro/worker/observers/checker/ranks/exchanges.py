"""Computing each collective again from the samples that its ranks have left."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.logs.check_log import Found, Judged
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.traits import Exchange
from torchrepro.worker.ops import judging

_SUFFIX = ".shares"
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
class Share:
    """One rank's part in one collective."""

    turn: Hashable
    """Its job, its group, and its number in that group."""
    ranks: tuple[int, ...]
    rank: int
    """Within the group, as `root` is."""
    exchange: Exchange
    root: int | None
    reduction: str | None
    sent: list[torch.Tensor]
    began: float
    is_contiguous: bool
    received: list[torch.Tensor] | None = None
    number: int = 0
    place: CallSite | None = None
    step: int = 0


def save(shares: Sequence[Share], stem: str) -> None:
    def on_the_host(tensors: list[torch.Tensor] | None) -> list[torch.Tensor]:
        return [each.cpu() for each in tensors or ()]

    moved = [replace(e, sent=on_the_host(e.sent), received=on_the_host(e.received)) for e in shares]
    torch.save(moved, stem + ".part")
    os.replace(stem + ".part", stem + _SUFFIX)  # A rank may be killed as it writes.


@dataclass(frozen=True)
class Job:
    stem: str

    def entries(self, path: str) -> Iterator[object]:
        by_turn: dict[Hashable, list[Share]] = {}
        for file in glob.glob(os.path.join(glob.escape(os.path.dirname(path)), f"*{_SUFFIX}")):
            for each in _loaded(file):
                by_turn.setdefault((each.turn, each.ranks, each.exchange), []).append(each)
        faulty: set[int] = set()
        for own in _loaded(self.stem + _SUFFIX):
            others = by_turn[own.turn, own.ranks, own.exchange]
            if own.number in faulty or not own.place or (judgement := _judge(own, others)) is None:
                continue
            if not judgement.outcome.failed:
                yield Judged(own.number, judgement.unchecked)
            elif len(others) <= len(own.ranks):  # Otherwise those of two jobs may have been mixed.
                faulty.add(own.number)
                yield Judged(own.number)
                detail = _WRONG.format(own.ranks[own.rank])
                detail += "" if all(each.is_contiguous for each in others) else _STRIDED
                judgement = replace(judgement, detail=detail, extent="")
                yield Found(own.number, own.place, own.step, judgement)


@functools.cache
def _loaded(file: str) -> list[Share]:
    return list(torch.load(file, weights_only=False))


def _judge(own: Share, others: Sequence[Share]) -> Judgement | None:
    """None unless all that it needs was noted."""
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
