"""Simulated rounding: what a sound kernel may do to one operator's inputs and results.

Each lane after the first gets other noise of the size that the operator's precision allows, so the
lanes drift apart as sound runs of the step could.
"""

from __future__ import annotations

import functools
import math
import random
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Family, Kind, Noise
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.noise.shadows import CONVOLUTION, MATRIX
from torchrepro.worker.judge.oracles import widening
from torchrepro.worker.tensors.trees import map_tensors

# Sizes of noise, in roundings of the type in which a kernel computes: at least float32.
_FUNCTION = 5.0
_SUM = 3.0
_SUM_FOR_EACH_ROOT_OF_TERMS = 0.5
_SOFTMAX = 8.0  # Fused attention on a CPU uses an exp that is good to 20 units in the last place.
_TRANSFORMED_CONVOLUTION = 64.0  # Winograd's and FFT algorithms.
_MOST_NARROW_TERMS = 1024
_MOST_QUOTIENT = 1024
# CUDA's batch norm rounds its partial sums to the input's type each time that threads swap them.
_SWAPPED_SUMS = 32
_APPROXIMATE_GATE = 128.0  # cuDNN's recurrent layers use a quick tanh and sigmoid.
_ITERATED = 384.0  # cuSOLVER's Jacobi methods stop at a tolerance.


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


def product_family(call: OpCall) -> str | None:
    if call.traits.family is Family.CONVOLUTION:
        return CONVOLUTION
    return MATRIX if call.traits.family is Family.MATRIX or call.traits.multiplies else None


class Rounding:
    def __init__(self, arithmetic: KernelPrecision, strength: float) -> None:
        """`strength` multiplies all noise."""
        self.strength = strength
        self._arithmetic = arithmetic
        self._keys = random.Random(strength)

    def on_inputs(self, call: OpCall, stored: str, multiplied: str, terms: float) -> OpCall:
        """One lane's call, with the error of sums and constants moved onto its arguments.

        `stored` is the format of its results, and `multiplied` that of its factors.
        """
        if call.arguments.get("rounding_mode") == "trunc":
            # It rounds before it truncates, which can only carry a quotient up to a whole number.
            smaller = 1 - self.strength * FORMATS[stored].roundoff
            divisor = map_tensors(lambda x: x * smaller, call.arguments["other"])
            return call.changed({"other": divisor})
        if call.kind in (Kind.BASIC, Kind.FUNCTION):
            return self._on_constants(call, stored)
        if call.kind not in (Kind.PRODUCT, Kind.GENERAL):
            return call
        fine = _roundings(call, terms) * _computed(stored)
        if self._arithmetic.device == "cuda" and Noise.ITERATION in call.traits.noise:
            fine += _ITERATED / 3 * _computed(stored)
        # Norms and softmax widen their inputs at once. Other kernels may round partial results.
        widens = call.traits.family in (Family.NORM, Family.SOFTMAX) and not call.traits.is_backward
        coarse = (
            0.0
            if widens
            else FORMATS[stored].roundoff
            * (2.5 if Noise.SCATTERED_SUM in call.traits.noise else 0.6)
        )
        is_product = product_family(call) is not None
        if is_product and multiplied != stored:
            coarse = FORMATS[multiplied].roundoff * 1.5
        left_alone = {*call.written_names, *_spare_factors(call)}
        changes = {}
        for name, value in call.arguments.items():
            if name not in left_alone and isinstance(value, (torch.Tensor, list, tuple)):
                size = fine if name == "grid" else max(fine, coarse)
                # A factorisation is exact for a matrix that is near in norm, not in each element.
                shift = functools.partial(
                    self._shifted,
                    size=size,
                    in_norm=Noise.FACTORISATION in call.traits.noise,
                )
                changes[name] = map_tensors(shift, value)
        return call.changed(changes)

    def on_result(
        self,
        call: OpCall,
        lanes: list[torch.Tensor],
        before: torch.Tensor | None,
        stored: str,
        multiplied: str,
        terms: float,
    ) -> None:
        """Add noise to all lanes of one result but the first. `before` is what it replaced."""
        right = lanes[0]
        size = magnitudes.finite_size(right)
        noise = size * FORMATS[stored].roundoff
        noise += (size > 0) * torch.tensor(FORMATS[stored].underflow, dtype=torch.float64)
        if call.kind in (Kind.CAST, Kind.BASIC):
            if stored in ("float32", "float16", "bfloat16") and not right.is_complex():
                noise *= right != right.to(getattr(torch, stored)).double()
            if _has_inner_product(call):
                is_widened = Noise.QUOTIENT in call.traits.noise
                roundoff = _computed(stored) if is_widened else FORMATS[stored].roundoff
                noise += _inner_product(call, right, before) * (2 * roundoff)
        elif call.kind is Kind.FUNCTION:
            noise += size * (_FUNCTION * _computed(stored))
            if self._arithmetic.approximates_gates and Noise.GATE in call.traits.noise:
                noise += _APPROXIMATE_GATE * _computed(stored)
        else:
            # An update in place is good to the size of the update, beside its own rounding.
            if before is not None and before.shape == right.shape:
                size = magnitudes.finite_size(right - before)
                noise *= size > 0
            noise += self._of_sums(call, size, stored, multiplied, terms, before is None)
        if self._blurs_zeros(call):
            right = right + noise  # A zero would get none.
        for lane in lanes[1:]:
            if right.is_complex():
                as_real = torch.view_as_real
                self._add_noise(as_real(lane), as_real(right), noise.unsqueeze(-1))
            else:
                self._add_noise(lane, right, noise)

    def _blurs_zeros(self, call: OpCall) -> bool:
        """Whether a sound kernel can reach a zero of the result through terms that cancel."""
        if call.traits.family is Family.CONVOLUTION:
            return self._arithmetic.transforms_convolutions
        return not {Noise.DIFFERENCE_OF_SQUARES, Noise.CHANNEL_SUMS, Noise.SPECTRUM}.isdisjoint(
            call.traits.noise
        )

    def _of_sums(
        self,
        call: OpCall,
        size: torch.Tensor,
        stored: str,
        multiplied: str,
        terms: float,
        is_new: bool,
    ) -> torch.Tensor:
        fine = _roundings(call, terms) * _computed(stored)
        noise = size * fine
        if Noise.ATTENTION_WEIGHTS in call.traits.noise:
            noise += size * FORMATS[multiplied].roundoff
        if Noise.ROW_SUM in call.traits.noise:
            given = call.arguments
            noise += given["output"].abs() * (magnitudes.typical(given["grad_output"]) * fine)
        if call.traits.family is Family.CONVOLUTION:
            if self._arithmetic.transforms_convolutions and size.dim() > 2:
                plane = size.mean(tuple(range(2, size.dim())), keepdim=True)
                noise += plane * (_TRANSFORMED_CONVOLUTION * _computed(stored))
                if multiplied != "float32":
                    noise += plane * (FORMATS[multiplied].roundoff / 2)
            if self._arithmetic.device == "cpu" and _overlaps_are_summed(call, size):
                summed = math.prod(call.arguments["weight"].shape[2:])
                noise += (size + magnitudes.typical(size)) * _of_narrow_sum(stored, summed)
        elif Noise.DIFFERENCE_OF_SQUARES in call.traits.noise:
            squares = magnitudes.typical(call.tensors[0]) ** 2 * call.tensors[0].shape[-1]
            error = 4 * squares * max(fine, FORMATS[multiplied].roundoff)
            noise += (size.square() + error).sqrt() - size
        elif call.kind is Kind.GENERAL and is_new:
            floor = magnitudes.typical(size)
            if self._arithmetic.device == "cuda" and Noise.ITERATION in call.traits.noise:
                fine += _ITERATED * _computed(stored)
                noise += size * fine
            if Noise.LOGARITHM_OF_A_SUM in call.traits.noise:
                floor = max(floor, 1.0)
            if Noise.SPECTRUM in call.traits.noise and size.numel():
                noise += size.amax(call.arguments["dim"], keepdim=True) * (2 * _computed(stored))
            noise += floor * max(fine, FORMATS[stored].roundoff / 4)
            if Noise.CHANNEL_SUMS in call.traits.noise and size.dim() > 1:
                roundings = _roundings(call, size.numel() / max(size.shape[1], 1))
                noise += _mean_of_a_gradient(call) * (roundings * _computed(stored))
            if self._arithmetic.device == "cpu" and Noise.NARROW_SUM in call.traits.noise:
                summed = call.tensors[0].numel() / max(size.numel(), 1)
                noise += (size + floor) * _of_narrow_sum(multiplied, summed)
            elif self._arithmetic.device == "cuda" and Noise.CHANNEL_SUMS in call.traits.noise:
                is_sum = size.dim() == 1
                noise += (size + floor) * (is_sum * _of_narrow_sum(multiplied, _SWAPPED_SUMS))
        return noise

    def _on_constants(self, call: OpCall, stored: str) -> OpCall:
        dtype = getattr(torch, stored, None)
        changes: dict[str, Any] = {}
        for name, value in call.arguments.items():
            if type(value) is float and dtype and widening.rounded_number(value, dtype) != value:
                # A factor keeps the kernel's precision, but a term may be rounded like the tensor.
                is_term = name == "other" and "alpha" in call.operator.parameters
                roundoff = (
                    FORMATS[stored].roundoff if is_term or name == "exponent" else _computed(stored)
                )
                changes[name] = value * (1 + self.strength * roundoff * self._keys.uniform(-1, 1))
        return call.changed(changes)

    def _shifted(self, x: torch.Tensor, size: float, in_norm: bool) -> torch.Tensor:
        if not precision.is_float(x.dtype):
            return x
        if x.is_complex():
            return torch.view_as_complex(
                self._shifted(torch.view_as_real(x.resolve_conj()), size, in_norm)
            )
        x = x.resolve_neg()
        if in_norm:
            return self._add_noise(
                x.clone(), x, magnitudes.finite_size(x) + magnitudes.typical(x), size
            )
        return self._add_noise(
            x.clone(), x, x if magnitudes.is_finite(x) else magnitudes.finite_size(x), size
        )

    def _add_noise(
        self, lane: torch.Tensor, values: torch.Tensor, noise: torch.Tensor, size: float = 1.0
    ) -> torch.Tensor:
        """Add up to `noise * size`, by a hash of `values`, since equal values round alike."""
        mixed = values.view(torch.int64) * (self._keys.getrandbits(63) | 1)
        return lane.addcmul_(mixed.double().mul_(self.strength * size * 2.0**-63), noise)


def of_long_sums(call: OpCall, results: list[torch.Tensor], arithmetic: KernelPrecision) -> float:
    """How many roundings a sound operator may add to its results while it sums."""
    if call.kind not in (Kind.PRODUCT, Kind.GENERAL):
        return 0.0
    roundings = _roundings(call, call.terms(results))
    if call.traits.family is Family.CONVOLUTION and arithmetic.transforms_convolutions:
        roundings += _TRANSFORMED_CONVOLUTION
    return roundings


def _of_narrow_sum(kept_in: str, terms: float) -> float:
    return FORMATS[kept_in].roundoff * (math.sqrt(min(max(terms, 1), _MOST_NARROW_TERMS)) - 1) / 2


def _mean_of_a_gradient(call: OpCall) -> torch.Tensor:
    """Batch norm subtracts this from its gradient. It is rounded even where the two cancel."""
    gradient = magnitudes.finite_size(call.tensors[0])
    size = gradient.mean([0, *range(2, gradient.dim())], keepdim=True)
    for factor in map(call.arguments.get, ("weight", "save_invstd")):
        if factor is not None and factor.numel():
            size = size * magnitudes.finite_size(factor).view(size.shape)
    return size * bool(call.arguments["train"])


def _overlaps_are_summed(call: OpCall, result: torch.Tensor) -> bool:
    """Whether a convolution's result is folded from columns, which adds them in its own type."""
    if not call.traits.is_backward:
        return bool(call.arguments.get("transposed"))
    return not call.arguments["transposed"] and result.shape == call.arguments["input"].shape


def _spare_factors(call: OpCall) -> list[str]:
    """Noise on one factor of a product moves every term, so the smallest factor is enough."""
    if call.traits.family is Family.CONVOLUTION:
        factors = ["input", "weight"]
    elif call.traits.family is Family.MATRIX:
        given = call.arguments.items()
        factors = [k for k, v in given if isinstance(v, torch.Tensor) and k != "out"][-2:]
    else:
        return []
    if call.traits.is_backward:
        return factors
    return [max(factors, key=lambda name: call.arguments[name].numel())]


def _computed(stored: str) -> float:
    return min(FORMATS[stored].roundoff, FORMATS["float32"].roundoff)


def _roundings(call: OpCall, terms: float) -> float:
    base = _SOFTMAX if call.traits.family is Family.SOFTMAX else _SUM
    steps = 3 if Noise.ITERATION in call.traits.noise else 1
    return steps * (base + _SUM_FOR_EACH_ROOT_OF_TERMS * math.sqrt(terms))


def _has_inner_product(call: OpCall) -> bool:
    return Noise.INNER_PRODUCT in call.traits.noise or call.arguments.get("alpha", 1) != 1


def _inner_product(call: OpCall, right: torch.Tensor, before: torch.Tensor | None) -> Any:
    """The size of the product that an operator rounds before it adds it to its first argument."""
    ends = [call.tensors[0] if before is None else before]
    if Noise.EITHER_END in call.traits.noise and not call.operator.is_foreach:
        ends += call.tensors[1:2]
    size = sum(magnitudes.finite_size(right - e) for e in ends if e.shape == right.shape)
    if Noise.QUOTIENT in call.traits.noise and isinstance(size, torch.Tensor):
        # A remainder can be computed exactly, so a large quotient is no excuse for losing it.
        return size.clamp_(max=_MOST_QUOTIENT * magnitudes.typical(right))
    return size
