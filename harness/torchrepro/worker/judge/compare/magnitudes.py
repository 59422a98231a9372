"""How large a tensor's values are, in ways that a mask or a few large elements cannot distort."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

TRUE_ZERO = 1e-11
"""A float64 result that is this small beside its terms is zero, but for its own rounding."""
_CHUNK = {"cpu": 1 << 15, "cuda": 1 << 24}
_SAMPLE = 2048
_BULK = 256

Window = tuple[slice, ...]


def windows(tensor: torch.Tensor, within: Window | None = None) -> Iterator[Window]:
    """Slices that cover the tensor as it lies in memory, each small enough to stay in a cache."""
    within = tuple(slice(0, size) for size in tensor.shape) if within is None else within
    sizes = [each.stop - each.start for each in within]
    count, most = math.prod(sizes), _CHUNK[tensor.device.type]
    if count <= most:
        if count:
            yield within
        return
    axis = max((axis for axis, size in enumerate(sizes) if size > 1), key=tensor.stride)
    length, end = max(most * sizes[axis] // count, 1), within[axis].stop
    for start in range(within[axis].start, end, length):
        part = slice(start, min(start + length, end))
        yield from windows(tensor, (*within[:axis], part, *within[axis + 1 :]))


def is_finite(tensor: torch.Tensor) -> bool:
    """One pass and no mask. A sum that overflows only sends the caller the careful way."""
    return math.isfinite(tensor.sum().item())


def has_nan(tensor: torch.Tensor) -> bool:
    return not is_finite(tensor) and any(tensor[each].isnan().any() for each in windows(tensor))


def finite_size(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's magnitude, with 0 for NaN and Inf."""
    return tensor.abs().nan_to_num_(0.0, 0.0, 0.0)


def sum_of_squares(wide: torch.Tensor) -> float:
    return (wide * wide).sum().item()


def rms(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements."""
    total, count = 0.0, 0
    for window in windows(tensor):
        wide = tensor[window].double()
        squares = sum_of_squares(wide)
        if not math.isfinite(squares):
            wide = wide[torch.isfinite(wide)]
            squares = sum_of_squares(wide)
        total += squares
        count += wide.numel()
    return math.sqrt(total / count) if count else 0.0


def typical(tensor: torch.Tensor) -> float:
    """The root mean square of the ordinary elements: not zeros, nor any far above the rest.

    A mask's fill is one value however often it occurs, so "the rest" is found among the
    distinct magnitudes. A median would be the fill itself in an output that is mostly padding.
    """
    sizes = _sample_of_sizes(tensor)
    if not len(sizes):
        return 0.0
    distinct = sizes.log2().mul_(16).round_().unique()
    low = 2.0 ** max(min(distinct[(len(distinct) - 1) // 4].item() / 16, 1000), -1000)
    ordinary = sizes[sizes <= _BULK * low] / low
    return low * math.sqrt(ordinary.square().mean().item()) if len(ordinary) else low


def repeats(tensor: torch.Tensor) -> bool:
    """Whether many of its nonzero elements have a twin, which is seldom so by chance."""
    sizes = _sample_of_sizes(tensor)
    return len(sizes.unique()) < 0.9 * len(sizes)


def positions(count: int, most: int, device: torch.device) -> torch.Tensor:
    """At most so many of `count`. Knuth's multiplier spreads them over all axes."""
    numbers = torch.arange(min(count, most), device=device)
    return numbers if count <= most else numbers * 2_654_435_761 % count


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    return tensor.take(positions(tensor.numel(), most, tensor.device))


def _sample_of_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """Of its finite, nonzero elements."""
    tensor = sample(tensor, _SAMPLE) if tensor.numel() > _SAMPLE else tensor
    sizes = finite_size(tensor.reshape(-1) if tensor.is_complex() else tensor.reshape(-1).double())
    return sizes[sizes > 0]
