"""The memory behind tensors: who shares it, exact copies of it, and what lies round a view."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from torchrepro.worker.tensors.plain import as_real

_KEPT_ALIGNMENT = 256
_MARGIN_BYTES = 1024
_MOST_COPIED_BYTES = 1 << 28
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def of(tensor: torch.Tensor) -> Any:
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage()
    return tensor.storage().untyped()


def identity(tensor: torch.Tensor) -> int:
    return int(of(tensor)._cdata)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(of(tensor))


def span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    start = tensor.storage_offset() * tensor.element_size()
    if not tensor.numel():
        return range(start, start)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(start, start + (last + 1) * tensor.element_size())


def is_freed(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() and not of(tensor).nbytes())


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether their spans do. Interleaved views may still share no element."""
    if identity(one) != identity(other):
        return False
    first, second = span(one), span(other)
    return max(first.start, second.start) < min(first.stop, second.stop)


def share_elements(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Two columns of one matrix share none, though their spans overlap."""
    if not overlap(one, other):
        return False
    if one.element_size() != other.element_size():
        return True
    start = min(each.storage_offset() for each in (one, other))
    stop = max(span(each).stop for each in (one, other)) // one.element_size()
    marks = torch.zeros(stop - start, dtype=torch.bool, device=one.device)
    own, theirs = (
        marks.as_strided(e.shape, e.stride(), e.storage_offset() - start) for e in (one, other)
    )
    own.fill_(True)
    return bool(theirs.any())


def is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    described = [(identity(e), e.storage_offset(), e.shape, e.stride()) for e in (one, other)]
    return described[0] == described[1]


def is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """NaN equals NaN."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one, other = map(as_real, (one, other.to(one.device)))
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def unequal(ones: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of `ones` whose values differ from those of `others`."""
    differs = {
        name: (as_real(one) != as_real(others[name])).any()
        for name, one in ones.items()
        if one.is_cuda and _are_alike(one, others[name])
    }
    equal = differs.keys() - _that_hold(differs)
    return [n for n, one in ones.items() if n not in equal and not is_equal(one, others[n])]


def touched(surroundings: Mapping[str, GuardBytes]) -> list[str]:
    """The names of those in which something was written."""
    return _that_hold({name: each.has_changed() for name, each in surroundings.items()})


def _differing_bytes(now: torch.Tensor, before: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """CUDA adds 16-bit floats in pairs, with 0 for the neighbour. That rewrites a NaN or a -0."""
    differs = now != before
    if dtype in (torch.float16, torch.bfloat16) and not len(now) % 2:
        now, before = now.view(dtype), before.view(dtype)
        is_same = (now == before) | (now.isnan() & before.isnan())
        differs.view(-1, 2).logical_and_(~is_same[:, None])
    return differs


def _are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)


def _that_hold(flags: Mapping[str, torch.Tensor]) -> list[str]:
    """Read together, since each wait for a GPU that processes share costs a turn of them all."""
    if len(flags) > 1 and len({each.device for each in flags.values()}) == 1:
        return [name for name, e in zip(flags, torch.stack(list(flags.values())).tolist()) if e]
    return [name for name, each in flags.items() if each]


def copier(tensors: Iterable[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Copies any of `tensors` with its strides and alignment. Those that share memory still do."""
    spans: dict[int, range] = {}
    for each in tensors:
        own = span(each)
        known = spans.get(identity(each), own)
        start = min(known.start, own.start) // _KEPT_ALIGNMENT * _KEPT_ALIGNMENT
        spans[identity(each)] = range(start, max(known.stop, own.stop))
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        key = identity(tensor)
        if key not in copies:
            copies[key] = as_bytes(tensor)[spans[key].start : spans[key].stop].clone()
        offset = tensor.storage_offset() - spans[key].start // tensor.element_size()
        own = tensor.new_empty(0).set_(of(copies[key]), offset, tensor.shape, tensor.stride())
        own = own.conj() if tensor.is_conj() else own
        return torch._neg_view(own) if tensor.is_neg() else own

    return copy


class GuardBytes:
    """The memory between and beside the elements of views that share one storage."""

    def __init__(self, views: list[torch.Tensor]) -> None:
        self._views = [each.detach() for each in views]
        self._size = of(views[0]).nbytes()
        spans = [span(each) for each in views]
        first, last = min(each.start for each in spans), max(each.stop for each in spans)
        self._start, stop = max(first - _MARGIN_BYTES, 0), min(last + _MARGIN_BYTES, self._size)
        self._parts = [slice(self._start, stop)]
        self._summed: slice | None = None
        if last - first > _MOST_COPIED_BYTES:  # A copy of the gaps would take too much memory.
            self._parts = [slice(self._start, first), slice(last, stop)]
            self._summed = slice(first, last) if _have_summable_gaps(views) else None
        self._before, self._checksum = self._now(), self._sum_of_gaps()

    def has_changed(self) -> torch.Tensor:
        if of(self._views[0]).nbytes() != self._size:
            return torch.tensor(False, device="cpu")
        differs = _differing_bytes(self._now(), self._before, self._views[0].dtype)
        for view in self._views if len(self._parts) == 1 else ():
            size = view.element_size()
            strides = [stride * size for stride in view.stride()]
            if view.numel():
                offset = span(view).start - self._start
                own = differs.as_strided((*view.shape, size), (*strides, 1), offset)
                own[tuple(slice(None) if each else slice(1) for each in own.stride())].zero_()
        return differs.any() | (self._sum_of_gaps() != self._checksum)

    def _sum_of_gaps(self) -> torch.Tensor | int:
        """The whole span's words less the views' own, in arithmetic that wraps."""
        if self._summed is None:
            return 0
        word = _WORDS[self._views[0].element_size()]
        total = as_bytes(self._views[0])[self._summed].view(word).sum(dtype=word)
        for each in self._views:
            total -= each.view(word).sum(dtype=word)
        return total

    def _now(self) -> torch.Tensor:
        whole = as_bytes(self._views[0])
        return torch.cat([whole[each] for each in self._parts])


def _have_summable_gaps(views: list[torch.Tensor]) -> bool:
    """Each element must count once, and CUDA must have no 16-bit neighbour to rewrite."""
    first, spans = views[0], sorted(map(span, views), key=lambda each: each.start)
    if first.is_complex() or any(each.dtype != first.dtype for each in views):
        return False
    if any(one.stop > other.start for one, other in zip(spans, spans[1:])):
        return False
    if first.is_cuda and first.element_size() == 2 and not all(map(_is_in_pairs, views)):
        return False
    return sum(e.numel() * e.element_size() for e in views) < spans[-1].stop - spans[0].start


def _is_in_pairs(view: torch.Tensor) -> bool:
    counts = (view.storage_offset(), *view.shape[-1:], *view.stride()[:-1])
    return view.stride()[-1:] == (1,) and not any(each % 2 for each in counts)
