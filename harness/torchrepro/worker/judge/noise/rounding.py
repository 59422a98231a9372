"""Simulated rounding: what a sound kernel may do to one operator's inputs and results.

Each lane after the first gets other noise of the size that the operator's precision allows, so the
lanes drift apart as sound runs of the step could.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS, HALVES
from torchrepro.shared.operators.traits import Family, Kind, Noise
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.noise import kernel_noise, running_sums
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision, KernelRun, Rounded, Size
from torchrepro.worker.judge.noise.shadows import CONVOLUTION, MATRIX
from torchrepro.worker.judge.oracles import widening
from torchrepro.worker.tensors.trees import map_tensors

_Norm = Callable[[torch.Tensor], float]

_FUNCTION = 5.0
"""In roundings of the type in which it computes. CUDA documents 4 units in the last place."""
# A kernel's partial results, in roundings of its result's type, and TF32's truncated factors.
_PARTIAL, _SCATTERED, _TRUNCATED = 0.6, 2.5, 1.5
_DRIFTING = math.sqrt(0.5)
"""Half the variance of a running sum's noise follows the order of its terms."""
_TERMS_FOR_A_HALF_SUM = 16
"""A tensor core adds this many products at once, before it rounds its running sum."""
_BLURS_ZEROS = {
    Noise.DIFFERENCE_OF_SQUARES,
    Noise.CHANNEL_SUMS,
    Noise.ROW_SUM,
    Noise.SPECTRUM,
    Noise.CENTRING,
    Noise.CUBIC_WEIGHTS,
}
"""A sound kernel can reach a zero of these results through terms that cancel."""


def product_family(call: OpCall) -> str | None:
    if call.traits.family is Family.CONVOLUTION:
        return CONVOLUTION
    return MATRIX if call.traits.family is Family.MATRIX or call.traits.multiplies else None


class Rounding:
    def __init__(self, kernels: KernelPrecision, strength: float) -> None:
        """`strength` multiplies all noise."""
        self.strength = strength
        self._kernels = kernels
        self._keys = random.Random(strength)
        self._draws = torch.Generator().manual_seed(0)

    def on_inputs(self, call: OpCall, stored: str, multiplied: str, terms: float) -> OpCall:
        """One lane's call, with the error of sums and constants moved onto its arguments.

        `stored` is the format of its results, and `multiplied` that of its factors.
        """
        work, traits = KernelRun(call, self._kernels, stored, multiplied, terms), call.traits
        roundoff = FORMATS[stored].roundoff
        if call.arguments.get("rounding_mode") == "trunc":
            # It rounds before it truncates, which can only carry a quotient up to a whole number.
            smaller = 1 - self.strength * roundoff
            divisor = map_tensors(lambda x: x * smaller, call.arguments["other"])
            return call.changed({"other": divisor})
        if call.kind in (Kind.BASIC, Kind.FUNCTION) or Noise.NARROW_ENDS in traits.noise:
            call = self._on_constants(work)
        if call.kind not in (Kind.PRODUCT, Kind.GENERAL):
            return call
        if traits.is_pointwise and not call.floats:  # It works on whole numbers as on floats.
            call = call.mapped(torch.Tensor.double)
        fine = work.of_sums()
        if work.is_cuda and Noise.ITERATION in traits.noise:
            fine += kernel_noise.ITERATED / 3 * work.computed
        coarse = roundoff * (_SCATTERED if Noise.SCATTERED_SUM in traits.noise else _PARTIAL)
        if traits.family in (Family.NORM, Family.SOFTMAX) and not traits.is_backward:
            coarse = 0.0  # These widen their inputs at once.
        of_partial_sums = max(fine, coarse) if running_sums.is_one(call) else 0.0
        if product_family(call) and multiplied != stored:
            coarse = FORMATS[multiplied].roundoff * _TRUNCATED
        left_alone = {*call.written_names, *_spare_factors(call)}
        # Rotations spread the error of a matrix's large rows over its small ones.
        norm = magnitudes.rms if traits.symmetry else magnitudes.typical
        in_norm, changes = norm if Noise.FACTORISATION in traits.noise else None, {}
        for name, value in call.arguments.items():
            if name not in left_alone and isinstance(value, (torch.Tensor, list, tuple)):
                size = fine if name == "grid" else max(fine, coarse)
                drift = min(of_partial_sums, size) * _DRIFTING
                shift = functools.partial(self._shifted, size=size, in_norm=in_norm, drift=drift)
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
        right, work = lanes[0], KernelRun(call, self._kernels, stored, multiplied, terms)
        if not right.numel():
            return
        size = magnitudes.finite_size(right)
        noise = size * FORMATS[stored].roundoff
        noise += (size > 0).double() * FORMATS[stored].underflow
        result = Rounded(right, before, size)
        if call.kind in (Kind.CAST, Kind.BASIC):
            if stored in ("float32", *HALVES) and not right.is_complex():
                noise *= right != right.to(getattr(torch, stored)).double()
            if call.arguments.get("alpha", 1) != 1:
                noise += kernel_noise.inner_product(work, result)
        elif call.kind is Kind.FUNCTION:
            noise += size * (_FUNCTION * work.computed)
        else:
            # An update in place is good to the size of the update, beside its own rounding.
            if before is not None and before.shape == right.shape:
                result = Rounded(right, before, magnitudes.finite_size(right - before))
                noise *= result.size > 0
            noise += _of_sums(work, result)
        for each in filter(kernel_noise.SIZES.__contains__, call.traits.noise):
            noise += kernel_noise.SIZES[each](work, result)
        is_transformed = (
            self._kernels.transforms_convolutions and product_family(call) == CONVOLUTION
        )
        if is_transformed or not _BLURS_ZEROS.isdisjoint(call.traits.noise):
            right = right + noise  # A zero would get none.
        if (crossed := _has_cross_terms(call)) is not None:
            right = right + noise * crossed * (1 + 1j)
        if Noise.ROW_SUM in call.traits.noise and multiplied != stored:
            self._on_rows(work, lanes[1:])
        for lane in lanes[1:]:
            if right.is_complex():
                as_real = torch.view_as_real
                self._add_noise(as_real(lane), as_real(right), noise.unsqueeze(-1))
            else:
                self._add_noise(lane, right, noise)
            if sums_in_float16(work):  # Late terms are rounded alike in all elements.
                drift = min(terms, running_sums.MOST_TERMS) / _TERMS_FOR_A_HALF_SUM / 128
                drift *= self.strength * FORMATS[stored].roundoff * self._keys.uniform(-1, 1)
                lane.add_(result.size * right.sign(), alpha=drift)

    def _on_rows(self, work: KernelRun, lanes: list[torch.Tensor]) -> None:
        """Fused attention takes a row's sum from its rounded output, and so errs alike along it."""
        given = work.call.arguments
        rows = given["grad_output"].sum(given["dim"], keepdim=True)
        noise = given["output"].abs() * magnitudes.typical(given["grad_output"])
        for lane in lanes:
            self._add_noise(lane, rows, noise, FORMATS[work.multiplied].roundoff)

    def on_running_sums(self, work: KernelRun, run: running_sums.Run, lanes: list[Any]) -> None:
        """`run` gives a call's results, and `lanes` has those of `work` in each lane."""
        for place, noise in running_sums.errors(work, run, lanes[0], self._hashed, self._draws):
            for lane in lanes[1:]:
                self._add_noise(lane[place], lanes[0][place], noise, work.computed)

    def _on_constants(self, work: KernelRun) -> OpCall:
        call, dtype = work.call, getattr(torch, work.stored, None)
        # A factor keeps the kernel's precision, but a term may be rounded like the tensor.
        narrow = ["exponent", "start", "end", "eps"]
        narrow += ["other"] * ("alpha" in call.operator.parameters)
        changes: dict[str, Any] = {}
        for name, value in call.arguments.items():
            if type(value) is float and dtype and widening.rounded_number(value, dtype) != value:
                roundoff = FORMATS[work.stored].roundoff if name in narrow else work.computed
                changes[name] = value * (1 + self.strength * roundoff * self._keys.uniform(-1, 1))
        return call.changed(changes)

    def _shifted(
        self, x: torch.Tensor, size: float, in_norm: _Norm | None, drift: float
    ) -> torch.Tensor:
        """By up to `size`, of which `drift` follows the order of its values."""
        if not precision.is_float(x.dtype):
            return x
        if x.is_complex():
            return torch.view_as_complex(
                self._shifted(torch.view_as_real(x.resolve_conj()), size, in_norm, drift)
            )
        x = x.resolve_neg()
        if in_norm:
            return self._add_noise(x.clone(), x, magnitudes.finite_size(x) + in_norm(x), size)
        finite = x if magnitudes.is_finite(x) else x.nan_to_num(0.0, 0.0, 0.0)
        moved = self._add_noise(x.clone(), x, finite, math.sqrt(size**2 - drift**2))
        if drift:
            spread = self.strength * drift / math.sqrt(3)  # That of uniform noise up to `drift`.
            moved.addcmul_(running_sums.drift(x, self._draws), finite, value=spread)
        return moved

    def _add_noise(
        self, lane: torch.Tensor, values: torch.Tensor, noise: torch.Tensor, size: float = 1.0
    ) -> torch.Tensor:
        """Add up to `noise * size`, by a hash of `values`, since equal values round alike."""
        return lane.addcmul_(self._hashed(values).mul_(self.strength * size * 2.0**-63), noise)

    def _hashed(self, values: torch.Tensor) -> torch.Tensor:
        """Anywhere in the range of int64, and other numbers each time."""
        return (values.view(torch.int64) * (self._keys.getrandbits(63) | 1)).double()


def sums_in_float16(work: KernelRun) -> bool:
    """Whether the program has allowed cuBLAS to keep this call's running sums in 16 bits."""
    is_cublas = work.is_cuda and product_family(work.call) == MATRIX
    return is_cublas and work.stored == "float16" and flags.allows_float16_sums()


def of_long_sums(call: OpCall, results: list[torch.Tensor], kernels: KernelPrecision) -> float:
    """How many roundings a sound operator may add to its results while it sums."""
    if call.kind not in (Kind.PRODUCT, Kind.GENERAL):
        return 0.0
    work = KernelRun(call, kernels, "float32", "float32", call.terms(results))
    is_transformed = kernels.transforms_convolutions and product_family(call) == CONVOLUTION
    return work.of_sums() / work.computed + is_transformed * kernel_noise.TRANSFORMED_CONVOLUTION


def _of_sums(work: KernelRun, result: Rounded) -> Size:
    call, fine = work.call, work.of_sums()
    noise = result.size * fine
    if sums_in_float16(work):
        steps = work.terms / _TERMS_FOR_A_HALF_SUM
        noise += (result.size + result.typical) * kernel_noise.of_narrow_sum(work.stored, steps)
    if call.traits.multiplies and work.multiplied != work.stored:  # It rounds between products.
        noise += (result.size + result.typical) * FORMATS[work.multiplied].roundoff
    if call.kind is Kind.GENERAL and result.before is None and product_family(call) != CONVOLUTION:
        noise += result.typical * max(fine, FORMATS[work.stored].roundoff / 4)
    return noise


def _has_cross_terms(call: OpCall) -> torch.Tensor | None:
    """Where a part of its result can cancel to zero, as in a number times its conjugate."""
    other = call.arguments.get("other") if Noise.CROSS_TERMS in call.traits.noise else None
    if not isinstance(other, torch.Tensor) or not other.is_complex():
        return None
    return (other.real != 0) & (other.imag != 0)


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
