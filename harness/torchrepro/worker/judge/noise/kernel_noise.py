"""The size of the rounding that known kernels add to a result, for each `Noise` in the table.

The constants were fitted to the kernels that they name, and count roundings of the type in which
a kernel computes, which is at least float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Union

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Noise
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.noise.shadows import CONVOLUTION, MATRIX

Size = Union[torch.Tensor, float]

TRANSFORMED_CONVOLUTION = 64.0  # Winograd's and FFT algorithms.
ITERATED = 384.0  # cuSOLVER's Jacobi methods.
_APPROXIMATE_GATE = 128.0  # cuDNN's tanh and sigmoid.
_APPROXIMATE_ERF = 3.0  # oneDNN's erf is good to 4e-7, and GELU halves that.
_SATURATED_ERF = 8.0
"""Beyond this argument, GELU's kernels give its limit, so their error grows no further."""
_CUBIC_POLYNOMIAL = 4.0  # Its terms reach 15, and the grid scales them by half an axis.
_BICUBIC = 2
_SWAPPED_SUMS = 32  # The threads of a CUDA warp.
_MOST_NARROW_TERMS = 1024
"""A 16-bit running sum of more terms loses most of them, which is a fault."""
_SCALINGS = 2.0  # To base 2 and back, each with a rounded constant.
_MOST_SCORE = 1024
"""A larger one is a mask's, which is no excuse for losing a row."""
_MOST_QUOTIENT = 1024
"""A remainder can be computed exactly, so a larger quotient is no excuse for losing it."""


@dataclass(frozen=True)
class KernelPrecision:
    """What the cell's own kernels are known to do beyond their dtypes."""

    convolutions: str = "float32"
    matrices: str = "float32"
    """The formats in which float32 convolutions and matrix products multiply."""
    device: str = "cpu"
    transforms_convolutions: bool = False
    approximates_gates: bool = False
    has_formulas: bool = False
    """Whether the case tells its reference from the cell. A formula may be written in float64."""
    overflows: bool = False
    """Whether a right value beyond its real dtype's range becomes infinite."""

    def resolved(self, formats: frozenset[str]) -> set[str]:
        meanings = {CONVOLUTION: self.convolutions, MATRIX: self.matrices}
        return {meanings.get(name, name) for name in formats}


@dataclass(frozen=True)
class KernelRun:
    """How an operator gets to a result."""

    call: OpCall
    kernels: KernelPrecision
    stored: str
    multiplied: str
    """The format of its results, and that of its factors."""
    terms: float

    @property
    def computed(self) -> float:
        """One rounding of the type in which it computes."""
        return min(FORMATS[self.stored].roundoff, FORMATS["float32"].roundoff)

    @property
    def is_cuda(self) -> bool:
        return self.kernels.device == "cuda"

    def of_sums(self, terms: float | None = None) -> float:
        """The relative error of a sum, whose roundings add up as random steps do."""
        noise = self.call.traits.noise
        # Fused attention on a CPU uses an exp that is good to 20 units in the last place.
        roundings = (8 if Noise.QUICK_EXP in noise else 3) + math.sqrt(terms or self.terms) / 2
        return roundings * self.computed * (3 if Noise.ITERATION in noise else 1)


@dataclass(frozen=True)
class Rounded:
    values: torch.Tensor
    before: torch.Tensor | None
    """What it replaced."""
    size: torch.Tensor
    """Of each element, or of its update."""

    @functools.cached_property
    def typical(self) -> float:
        return magnitudes.typical(self.size)


def of_narrow_sum(kept_in: str, terms: float) -> float:
    return FORMATS[kept_in].roundoff * (math.sqrt(min(max(terms, 1), _MOST_NARROW_TERMS)) - 1) / 2


def _partial_sums(work: KernelRun, result: Rounded) -> tuple[torch.Tensor, float]:
    """Their size and number. They are as large where the terms cancel in the end."""
    terms = work.call.tensors[0]
    count = max(terms.numel(), 1) / max(result.size.numel(), 1)
    walk = magnitudes.typical(terms) * count ** (0.5 if work.call.traits.is_backward else -0.5)
    return result.size + max(result.typical, walk), count


def _narrow_sum(work: KernelRun, result: Rounded) -> Size:
    size, count = _partial_sums(work, result)
    return 0.0 if work.is_cuda else size * of_narrow_sum(work.multiplied, count)


def _channel_sums(work: KernelRun, result: Rounded) -> Size:
    if result.size.dim() == 1:
        swapped = of_narrow_sum(work.multiplied, _SWAPPED_SUMS) if work.is_cuda else 0.0
        return _partial_sums(work, result)[0] * swapped
    given, gradient = work.call.arguments, magnitudes.finite_size(work.call.tensors[0])
    mean = gradient.mean([0, *range(2, gradient.dim())], keepdim=True)
    for factor in map(given.get, ("weight", "save_invstd")):
        if factor is not None and factor.numel():
            mean = mean * magnitudes.finite_size(factor).view(mean.shape)
    return mean * (bool(given["train"]) * work.of_sums(gradient.numel() / max(mean.numel(), 1)))


def _centring(work: KernelRun, result: Rounded) -> Size:
    """Noise on its input shows this too, unless the elements that share a mean are all equal."""
    given = work.call.arguments
    x, weight = given["input"], given["weight"]
    if result.size.shape != x.shape or x.is_complex() or given.get("training") is False:
        return 0.0
    if shape := given.get("normalized_shape"):
        rows, axes = x.flatten(-len(shape)), [-1]
    elif "group" in given:
        rows, axes = x.reshape(len(x), given["group"], -1), [-1]
    else:
        rows, axes = x, [0, *range(2, x.dim())]
    variance = rows.var(axes, unbiased=False, keepdim=True)
    scaled = (rows * (variance + given["eps"]).rsqrt()).reshape(x.shape)
    if weight is not None and weight.numel():
        scaled = scaled * (weight if shape else weight.reshape(-1, *[1] * (x.dim() - 2)))
    return magnitudes.finite_size(scaled) * work.computed


def _cubic_weights(work: KernelRun, result: Rounded) -> Size:
    """The grid's gradient cancels where the pixels are equal, as beyond a repeated border."""
    given = work.call.arguments
    if given["interpolation_mode"] != _BICUBIC or result.size.shape != given["grid"].shape:
        return 0.0
    upstream = magnitudes.finite_size(given["grad_output"]).sum(1).unsqueeze(-1)
    pixels: float = magnitudes.typical(given["input"]) * max(given["input"].shape[2:])
    return upstream * (pixels * _CUBIC_POLYNOMIAL * work.computed)


def _convolution(work: KernelRun, result: Rounded) -> Size:
    given, size = work.call.arguments, result.size
    noise: Size = 0.0
    if work.kernels.transforms_convolutions and size.dim() > 2:
        narrow = FORMATS[work.multiplied].roundoff / 2 if work.multiplied != "float32" else 0.0
        plane = size.mean(tuple(range(2, size.dim())), keepdim=True)
        noise = plane * (TRANSFORMED_CONVOLUTION * work.computed + narrow)
    # A CPU folds overlapping columns into these results, and adds them in the results' own type.
    is_folded = given.get("transposed")
    if work.call.traits.is_backward:
        is_folded = not is_folded and size.shape == given["input"].shape
    if is_folded and not work.is_cuda:
        count = math.prod(given["weight"].shape[2:])
        noise = noise + (size + result.typical) * of_narrow_sum(work.stored, count)
    if work.call.traits.is_backward and not work.is_cuda and size.shape == given["weight"].shape:
        noise = noise + _sum_over_samples(work, result)
    return noise


def _sum_over_samples(work: KernelRun, result: Rounded) -> Size:
    """torch's own CPU kernel adds each sample's share to the weight's gradient, in its type."""
    given, gradient = work.call.arguments, work.call.arguments["grad_output"]
    rounding = of_narrow_sum(work.stored, len(gradient))
    noise = (result.size + result.typical) * (rounding / 2)
    if given["transposed"] or not rounding:
        return noise
    # The samples' means may cancel late. Each share is rounded by itself too.
    partial = magnitudes.finite_size(gradient.flatten(2).sum(2).cumsum(0)).mean(0)
    partial *= magnitudes.typical(given["input"]) * (rounding + FORMATS[work.stored].roundoff)
    return noise + partial.view(-1, *[1] * (noise.dim() - 1))


def _erf_tail(work: KernelRun, result: Rounded) -> Size:
    given, is_backward = work.call.arguments, work.call.traits.is_backward
    is_overwritten = result.before is not None and not is_backward
    size = magnitudes.finite_size(result.before if is_overwritten else given["self"])  # type: ignore[arg-type]
    size.clamp_(max=_SATURATED_ERF)
    if is_backward:
        size = (size + (size > 0)) * magnitudes.finite_size(given["grad_output"])
    return size * (_APPROXIMATE_ERF * work.computed)


def _first_argument(work: KernelRun, result: Rounded) -> Size:
    size, weight = magnitudes.finite_size(work.call.tensors[0]), work.call.arguments.get("weight")
    if size.shape != result.size.shape:
        return 0.0
    if weight is None and work.call.traits.is_backward:
        return size * work.of_sums()
    size *= 1 if weight is None else magnitudes.finite_size(weight)
    return size * FORMATS[work.stored].roundoff


def _row_sum(work: KernelRun, _: Rounded) -> Size:
    given = work.call.arguments
    weights: torch.Tensor = given["output"].abs()
    return weights * (magnitudes.typical(given["grad_output"]) * work.of_sums())


def _stored_sum(work: KernelRun, result: Rounded) -> Size:
    scores, axis = work.call.arguments["self"], work.call.arguments["dim"]
    top = magnitudes.finite_size(scores.amax(axis, keepdim=True)).clamp_(max=_MOST_SCORE)
    return result.size * top * (_SCALINGS * work.computed)


def _iteration(work: KernelRun, result: Rounded) -> Size:
    own = result.size * (work.of_sums() + ITERATED * work.computed)
    return own + result.typical * ITERATED * work.computed if work.is_cuda else 0.0


def _logarithm_of_a_sum(work: KernelRun, result: Rounded) -> Size:
    return max(1 - result.typical, 0.0) * max(work.of_sums(), FORMATS[work.stored].roundoff / 4)


def _spectrum(work: KernelRun, result: Rounded) -> Size:
    return result.size.amax(work.call.arguments["dim"], keepdim=True) * (2 * work.computed)


def _difference_of_squares(work: KernelRun, result: Rounded) -> Size:
    points = work.call.tensors[0]
    squares = magnitudes.typical(points) ** 2 * points.shape[-1]
    error = 4 * squares * max(work.of_sums(), FORMATS[work.multiplied].roundoff)
    return (result.size.square() + error).sqrt() - result.size


def inner_product(work: KernelRun, result: Rounded) -> Size:
    call, right = work.call, result.values
    ends = [call.tensors[0] if result.before is None else result.before]
    if Noise.EITHER_END in call.traits.noise and not call.operator.is_foreach:
        ends += call.tensors[1:2]
    size: Size = sum(magnitudes.finite_size(right - e) for e in ends if e.shape == right.shape)
    if Noise.QUOTIENT in call.traits.noise and isinstance(size, torch.Tensor):
        return size.clamp_(max=_MOST_QUOTIENT * magnitudes.typical(right)) * (2 * work.computed)
    return size * (2 * FORMATS[work.stored].roundoff)


SIZES: dict[Noise, Callable[[KernelRun, Rounded], Size]] = {
    Noise.NARROW_SUM: _narrow_sum,
    Noise.CHANNEL_SUMS: _channel_sums,
    Noise.CENTRING: _centring,
    Noise.CUBIC_WEIGHTS: _cubic_weights,
    Noise.CONVOLUTION: _convolution,
    Noise.ERF_TAIL: _erf_tail,
    Noise.FIRST_ARGUMENT: _first_argument,
    Noise.ROW_SUM: _row_sum,
    Noise.STORED_SUM: _stored_sum,
    Noise.ITERATION: _iteration,
    Noise.LOGARITHM_OF_A_SUM: _logarithm_of_a_sum,
    Noise.SPECTRUM: _spectrum,
    Noise.DIFFERENCE_OF_SQUARES: _difference_of_squares,
    Noise.INNER_PRODUCT: inner_product,
    Noise.ATTENTION_WEIGHTS: lambda work, result: result.size * FORMATS[work.multiplied].roundoff,
    Noise.GATE: lambda work, _: work.kernels.approximates_gates * _APPROXIMATE_GATE * work.computed,
}
"""The other kinds of `Noise` act on a call's inputs, or change one of these."""
