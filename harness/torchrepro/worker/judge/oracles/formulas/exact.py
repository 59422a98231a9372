"""Elementwise operators by their mathematical definitions, which share no code with any kernel.

Arguments have the names of the operator's schema, with `x` for `self`. `m` is mpmath, which torch
brings with it. A definition gives None, or raises, where it says nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

Definition = Callable[..., Any]

_FARTHEST = 1e4
"""mpmath's recurrences and series take seconds beyond this, and a wave's phase is lost."""
_FARTHEST_SCALED = 1e12


def _plain(name: str, most: float = math.inf) -> Definition:
    return lambda m, x: getattr(m, name)(x) if abs(x) < most else None


def _bessel(name: str, order: int, scale: int = 0) -> Definition:
    most = _FARTHEST_SCALED if scale else _FARTHEST
    return lambda m, x: (
        getattr(m, name)(order, x) * m.exp(scale * abs(x)) if 0 < abs(x) < most else None
    )


def _polygamma(m: Any, x: Any, n: Any = 0) -> Any:
    if x < -_FARTHEST / 100:
        return None
    if x <= 0 and m.isint(x):  # At a pole of even order, both sides rise to the same infinity.
        return m.inf if n % 2 else None
    return m.psi(int(n), x)


def _incomplete_gamma(is_upper: bool) -> Definition:
    def definition(m: Any, x: Any, other: Any) -> Any:
        ends = (other, m.inf) if is_upper else (0, other)
        is_defined = 0 < x < _FARTHEST and 0 < other < _FARTHEST
        return m.gammainc(x, *ends, regularized=True) if is_defined else None

    return definition


def _softplus(m: Any, x: Any) -> Any:
    return max(x, 0) + m.log1p(m.exp(-abs(x)))


def _cross_entropy(
    m: Any, x: Any, target: Any, weight: Any = 1, pos_weight: Any = 1, reduction: Any = 1
) -> Any:
    return weight * (pos_weight * target * _softplus(m, -x) + (1 - target) * _softplus(m, x))


def _log_ndtr(m: Any, x: Any) -> Any:
    return m.log1p(-m.ncdf(-x)) if x > 0 else m.log(m.ncdf(x))


def _ndtri(m: Any, x: Any) -> Any:
    with m.extraprec(int(-m.log(x, 2))):
        return m.sqrt(2) * m.erfinv(2 * x - 1)


OF_REALS: dict[str, Definition] = {
    **{name: _plain(name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: _plain(name) for name in ("erfc", "erfinv")},
    "sinc": _plain("sincpi", _FARTHEST),
    "lgamma": lambda m, x: m.loggamma(x).real,
    "digamma": _polygamma,
    "polygamma": _polygamma,
    "igamma": _incomplete_gamma(False),
    "igammac": _incomplete_gamma(True),
    "i0": _bessel("besseli", 0),
    "hypot": lambda m, x, other: m.hypot(x, other),
    "logaddexp": lambda m, x, other: other + _softplus(m, x - other),
    "logaddexp2": lambda m, x, other: other + _softplus(m, (x - other) * m.ln2) / m.ln2,
    "logit": lambda m, x: m.log(x / (1 - x)),
    "softplus": lambda m, x, beta=1, threshold=20: (
        x if x * beta > threshold else _softplus(m, x * beta) / beta
    ),
    "mish": lambda m, x: x * m.tanh(_softplus(m, x)),
    "log_sigmoid_forward": lambda m, x: -_softplus(m, -x),
    "soft_margin_loss": lambda m, x, target, reduction=1: _softplus(m, -x * target),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "special_ndtr": _plain("ncdf"),
    "special_log_ndtr": _log_ndtr,
    "special_ndtri": _ndtri,
    "special_erfcx": lambda m, x: (
        m.erfc(x) * m.exp(x * x) if -_FARTHEST < x < _FARTHEST_SCALED else None
    ),
    "special_zeta": lambda m, x, other: m.zeta(x, other) if 1 < x < 100 and other > 0 else None,
    "special_xlog1py": lambda m, x, other: x * m.log1p(other),
    "special_i0e": _bessel("besseli", 0, -1),
    "special_i1": _bessel("besseli", 1),
    "special_i1e": _bessel("besseli", 1, -1),
    "special_airy_ai": _plain("airyai", _FARTHEST),
    "special_spherical_bessel_j0": _plain("sinc", _FARTHEST),
    **{f"special_bessel_{k}{n}": _bessel(f"bessel{k}", n) for k in "jy" for n in (0, 1)},
    **{f"special_modified_bessel_{k}{n}": _bessel(f"bessel{k}", n) for k in "ik" for n in (0, 1)},
    **{f"special_scaled_modified_bessel_k{n}": _bessel("besselk", n, 1) for n in (0, 1)},
}

OF_COMPLEX_NUMBERS: dict[str, Definition] = {
    **{name: _plain(name) for name in ("exp", "expm1", "log", "log1p", "log10", "sqrt")},
    **{
        a + f + h: _plain(a + f + h, math.inf if a else _FARTHEST)
        for a in ("", "a")
        for f in ("sin", "cos", "tan")
        for h in ("", "h")
    },
    "abs": lambda m, x: abs(x),
    "sigmoid": _plain("sigmoid"),
    "reciprocal": lambda m, x: 1 / x,
    "rsqrt": lambda m, x: 1 / m.sqrt(x),
    "div": lambda m, x, other: x / other,
}


def _truncated(x: int, other: int) -> int:
    return abs(x) // abs(other) * (1 if (x < 0) == (other < 0) else -1)


OF_INTEGERS: dict[str, Definition] = {
    "floor_divide": lambda x, other: x // other,
    "div": lambda x, other, rounding_mode: (
        x // other if rounding_mode == "floor" else _truncated(x, other)
    ),
    "remainder": lambda x, other: x % other,
    "fmod": lambda x, other: x - other * _truncated(x, other),
    "gcd": lambda x, other: math.gcd(x, other),
    "lcm": lambda x, other: math.lcm(x, other),
    "pow": lambda x, exponent: x**exponent if 0 <= exponent < 64 else None,
}
"""These take Python's integers, and no `m`."""


def _rounded(x: torch.Tensor, decimals: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    # With few digits, the product is exact in the kernel's type too.
    scaled = x * 10.0**decimals if decimals >= 0 else x / 10.0**-decimals
    is_exact = x * 2.0 ** (max(decimals, 0) + 1) % 1 == 0
    return _to_even(scaled) / 10.0**decimals, _is_tie(scaled) & is_exact & (scaled.abs() < 128)


def _fake_quantized(
    x: torch.Tensor,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    axis: int = 0,
    fake_quant_enabled: Any = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Only a scale that is a power of two leaves a tie exact."""
    is_whole = not torch.as_tensor(zero_point).is_floating_point()
    shape = [-1 if at == axis else 1 for at in range(x.dim())]
    scale, zero = (torch.as_tensor(e, dtype=x.dtype).to(x).view(shape) for e in (scale, zero_point))
    levels = (_to_even(x / scale) + zero).clamp(quant_min, quant_max)
    is_tie = _is_tie(x / scale) & (scale.frexp().mantissa == 0.5) & ((x / scale).abs() < 128)
    return (levels - zero) * scale, is_tie & (is_whole and bool(fake_quant_enabled))


def _is_tie(x: torch.Tensor) -> torch.Tensor:
    return x - x.floor() == 0.5


def _to_even(ties: torch.Tensor) -> torch.Tensor:
    return 2 * (ties / 2 + 0.5).floor()


AT_TIES: dict[str, Callable[..., tuple[torch.Tensor, torch.Tensor]]] = {
    "round": _rounded,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantized,
    "fake_quantize_per_channel_affine_cachemask": _fake_quantized,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _fake_quantized,
}
"""Each takes a whole float64 tensor, and gives its results at exact ties, and where those are."""
