"""Which calls that differ from earlier ones only in a length are checked. It needs no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable

from torchrepro.worker.observers.checker.sampling import Sampler

_TILES = (256, 128, 64, 32, 16)
"""Kernels work in such tiles, and go wrong in a last one that is full or nearly empty."""
_ALIGNMENTS = (8, 2, 1)
"""A library picks its kernel by the largest of these that divides a length."""
_MOST_CALLS = 2
"""Of an operator in each pass of a step. Attention has two products."""


class Lengths:
    """Three kinds are checked whatever they cost, as a run has few of each.

    They are the first of each alignment, one that is twice the longest so far, and one that is one
    past a larger tile than any so far, and so is one past every smaller tile too.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._edges: set[tuple[int, int]] = set()
        self._alignments: set[int] = set()
        self._longest = 0
        self._largest_tile = _TILES[-1]
        self._calls: Counter[Hashable] = Counter()

    def takes(self, lengths: Collection[int]) -> bool:
        """Whether a step with these new lengths is checked."""
        edges = {edge for each in lengths if (edge := _edge(each))} - self._edges
        longest = max(lengths, default=0)
        tile = max((tile for tile, offset in edges if offset == 1), default=0)
        is_due = tile > self._largest_tile or longest >= 2 * self._longest
        alignments = {next(e for e in _ALIGNMENTS if not each % e) for each in lengths}
        is_due |= not (alignments <= self._alignments and self._alignments)
        if not (self._sampler.takes_a_length(is_due=is_due, is_edge=bool(edges))):
            return False
        self._alignments |= alignments or {0}
        self._edges |= edges
        self._longest = max(self._longest, longest)
        self._largest_tile = max(self._largest_tile, tile)
        self._calls.clear()
        return True

    def takes_call(self, operator: Hashable, *, is_backward: bool) -> bool:
        """In such a step."""
        self._calls[operator, is_backward] += 1
        return self._calls[operator, is_backward] <= _MOST_CALLS


def _edge(length: int) -> tuple[int, int] | None:
    """The largest tile whose end it is at or next to, and how far past that end it is."""
    for tile in _TILES:
        offset = (length + 1) % tile - 1
        if length >= tile - 1 and offset <= 1:
            return tile, offset
    return None
