"""Results that share memory where the source's do not, or the reverse. Only a write shows that."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain

_MOST_PAIRS = 64


@dataclass(frozen=True)
class _Pair:
    tensors: tuple[weakref.ref[torch.Tensor], ...]
    words: str
    report: Callable[[Judgement], None]


class Aliases:
    def __init__(self) -> None:
        self.pairs: list[_Pair] = []

    def note(
        self, got: Mapping[str, Any], eager: Mapping[str, Any], report: Callable[[Judgement], None]
    ) -> None:
        """A weak reference to a parameter would keep torch from swapping it."""
        names = [
            k for k, v in eager.items() if all(type(e) is torch.Tensor for e in (v, got.get(k)))
        ]
        names = [each for each in names if is_plain(got[each])]
        own, right = (_sharing(names, each) for each in (got, eager))
        for one, other in sorted(own ^ right):
            share = "share" if (one, other) in own else "do not share"
            words = f"{one} and {other} {share} memory, unlike in eager"
            self.pairs.append(
                _Pair((weakref.ref(got[one]), weakref.ref(got[other])), words, report)
            )
        del self.pairs[:-_MOST_PAIRS]

    def written(self, tensors: Iterable[torch.Tensor], line: Callable[[], str]) -> None:
        self.pairs = [each for each in self.pairs if all(e() is not None for e in each.tensors)]
        for tensor, pair in itertools.product(filter(is_plain, tensors), list(self.pairs)):
            held = (each for each in (e() for e in pair.tensors) if each is not None)
            if pair in self.pairs and any(storages.share_elements(tensor, e) for e in held):
                self.pairs.remove(pair)
                harm = f"{line()} writes to one of them"
                pair.report(
                    Judgement(Outcome.WRONG, detail=pair.words, relation=Relation.SOURCE, harm=harm)
                )


def _sharing(names: Iterable[str], tensors: Mapping[str, torch.Tensor]) -> set[tuple[str, str]]:
    groups = defaultdict(list)
    for name in names:
        groups[storages.identity(tensors[name])].append(name)
    pairs = (pair for each in groups.values() for pair in itertools.combinations(each, 2))
    some = itertools.islice(pairs, _MOST_PAIRS**2)
    return {(a, b) for a, b in some if storages.share_elements(tensors[a], tensors[b])}
