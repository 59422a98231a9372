"""Which calls that differ from earlier ones only in a length are checked. It needs no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable

from torchrepro.worker.observers.checker.sampling import Sampler

_TILES = (256, 128, 64, 32, 16)
"""Kernels work in such tiles, and go wrong in a last one that is full or nearly empty."""
_FIRST_STEPS = 4
"""A short run earns no time for samples, and a fault may need no more than an even length."""
_MOST_CALLS = 2
"""Of an operator in each pass of a step. Attention has two products."""


class Lengths:
    """Three kinds are checked whatever they cost, as a run has few of each.

    They are the first few, one that is twice the longest so far, and one that is one past a larger
    tile than any so far, and so is one past every smaller tile too.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._edges: set[tuple[int, int]] = set()
        self._longest = self._taken = 0
        self._largest_tile = _TILES[-1]
        self._calls: Counter[Hashable] = Counter()

    def takes(self, lengths: Collection[int]) -> bool:
        """Whether a step with these new lengths is checked."""
        edges = {edge for each in lengths if (edge := _edge(each))} - self._edges
        longest = max(lengths, default=0)
        tile = max((tile for tile, offset in edges if offset == 1), default=0)
        is_due = tile > self._largest_tile or longest >= 2 * self._longest
        is_due |= self._taken < _FIRST_STEPS
        if not (is_due or self._sampler.has_room_for_a_length(is_edge=bool(edges))):
            return False
        self._taken += 1
        self._edges |= edges
        self._longest = max(self._longest, longest)
        self._largest_tile = max(self._largest_tile, tile)
        self._calls.clear()
        self._sampler.took_a_length()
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
