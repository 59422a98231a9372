"""The rounding of a running sum that depends on its own terms: their number, likeness and order.

Equal terms round alike, so the error of their sum grows with its length, and not with the root of
it. Both are measured by running the operator itself. On ones it counts each element's terms. On
signs that only equal values share, it gives that count if all are equal, and less as they differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Family, Noise
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.noise.kernel_noise import KernelRun
from torchrepro.worker.tensors.trees import tensors_in

Run = Callable[[OpCall], list[torch.Tensor]]
Change = Callable[[torch.Tensor], torch.Tensor]

_FEWEST_TERMS, MOST_TERMS = 16, 1 << 14
"""A shorter sum is covered by its usual noise, and a sound kernel splits a longer one."""
_FOR_EACH_EQUAL_TERM = 0.25
"""In roundings. The allowance that this gives just covers the worst case, of one for each term."""
_DRAWS = 4
_PARTIAL_SUMS = 3.0
"""So few draws may show only a part of their size."""
_KEEP_THEIR_SIZE = (Family.MATRIX, Family.CONVOLUTION, Family.SCAN)
"""Of other operators, only a result that is smaller than an argument is a long sum."""


def is_one(call: OpCall) -> bool:
    return call.traits.is_linear or call.traits.family is Family.NORM


def drift(x: torch.Tensor, draws: torch.Generator) -> torch.Tensor:
    """Noise of variance 1 that walks at random along each axis of `x`.

    Rounding a partial sum is like changing all of its terms alike. That costs far more than
    changing each by itself where they cancel only late, as in a batch that is sorted by class.
    """
    axes = [axis for axis, length in enumerate(x.shape) if length > 1]
    total = x.new_zeros(())
    for axis in axes:
        length = x.size(axis)
        walk = torch.randn(length, generator=draws, dtype=torch.float64, device="cpu").cumsum(0)
        walk = (walk - walk.mean()) * math.sqrt(6 / (length - 1 / length) / len(axes))
        total = total + walk.to(x).view(-1, *[1] * (x.dim() - 1 - axis))
    return total


def errors(
    work: KernelRun, run: Run, results: list[torch.Tensor], hashed: Change, draws: torch.Generator
) -> Iterator[tuple[int, torch.Tensor]]:
    """For the position of each result that is such a sum, its elements' errors in roundings."""
    call, is_scattered = work.call, Noise.SCATTERED_SUM in work.call.traits.noise
    # In 16 bits, storing the sum costs far more than its float32 roundings do.
    if not call.traits.is_linear or FORMATS[work.stored].bits <= 16:
        return
    read = tensors_in([v for k, v in call.arguments.items() if k not in call.written_names])
    terms = [each for each in read if each.is_floating_point()]
    if not terms or any(each.is_complex() for each in call.tensors):
        return
    if not is_scattered and (work.terms < _FEWEST_TERMS or not any(map(magnitudes.repeats, terms))):
        return

    def probed(change: Change, times: int = _DRAWS) -> list[torch.Tensor]:
        def probe(x: torch.Tensor) -> torch.Tensor:
            if any(x is each for each in terms):
                return change(x.resolve_neg())
            return torch.zeros_like(x) if x.is_floating_point() else x

        runs = zip(*(run(call.mapped(probe)) for _ in range(times)))
        return [torch.stack(each).double().square_().mean(0).sqrt_() for each in runs]

    def walking(x: torch.Tensor) -> torch.Tensor:
        moved = x * (hashed(x).sign_() + drift(x, draws)) * math.sqrt(0.5)
        return moved.nan_to_num_(0.0, 0.0, 0.0)

    def signed(x: torch.Tensor) -> torch.Tensor:
        """About 1 in size. Plain signs of a few different values would often cancel exactly."""
        drawn = hashed(x)
        return drawn * 2.0**-63 + drawn.sign() / 2

    counts, signs = probed(lambda x: (x != 0).double(), 1), probed(signed)
    walks, squares = probed(walking), probed(torch.square, 1)
    # A mean gives the share of its terms that are not zero, where a sum gives their number.
    wholes = counts if is_scattered else probed(torch.ones_like, 1)
    is_sum = is_scattered or call.traits.family in _KEEP_THEIR_SIZE
    for place, right in enumerate(results):
        if right.is_floating_point() and (is_sum or right.numel() < max(map(torch.numel, terms))):
            count = counts[place]
            if not is_scattered:
                count = (count / wholes[place]).nan_to_num_(1.0, 1.0).clamp_(max=1) * work.terms
            alike = (signs[place] / counts[place]).nan_to_num_(0.0, 0.0).clamp_(max=1)
            # Terms that all differ are as alike as the root of their count makes them.
            alike = alike.sub_(count.clamp(min=1).rsqrt()).clamp_(min=0)
            count = count.clamp(max=MOST_TERMS)
            size = magnitudes.finite_size(right)
            # Where equal terms cancel late, partial sums outgrow the result and a random walk.
            excess = walks[place] - size - 2 * squares[place].sqrt()
            size += _PARTIAL_SUMS * excess.nan_to_num_(0.0, 0.0, 0.0).clamp_(min=0)
            error = alike * count * size * _FOR_EACH_EQUAL_TERM
            # Indices may send most terms to one element, which the operator's usual noise ignores.
            yield place, error + is_scattered * walks[place] * count.sqrt() * (1 - alike) / 2
