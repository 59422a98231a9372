"""The operators that all others decompose into, on mpmath's numbers. `m` is mpmath."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

Form = Callable[..., Any]


def _plain(name: str) -> Form:
    return lambda m, *numbers: getattr(m, name)(*numbers)


def _python(name: str) -> Form:
    return lambda m, x, y: getattr(operator, name)(x, y)


def _clamped(m: Any, x: Any, low: Any = None, high: Any = None) -> Any:
    x = low if low is not None and x < low else x
    return high if high is not None and x > high else x


def _extreme(m: Any, pick: Form, row: Any) -> Any:
    return m.nan if any(map(m.isnan, row)) else pick(row)


def _variance(m: Any, row: Any, correction: Any = None) -> Any:
    mean = m.fsum(row) / len(row)
    return m.fsum((e - mean) ** 2 for e in row) / (
        len(row) - (1 if correction is None else correction)
    )


_PLAIN = """exp expm1 log log1p log10 sqrt sin cos tan asin acos atan atan2 sinh cosh tanh erf sign
    floor ceil sigmoid"""

OF_EACH: dict[str, Form] = {
    **{name: _plain(name) for name in _PLAIN.split()},
    **{name: _python(name) for name in ("mul", "pow")},
    "add": lambda m, x, y, alpha=1: x + alpha * y,
    "sub": lambda m, x, y, alpha=1: x - alpha * y,
    "rsub": lambda m, x, y, alpha=1: y - alpha * x,
    "div": lambda m, x, y: x / y if y else x * m.inf,
    "reciprocal": lambda m, x: 1 / x if x else m.inf,
    "rsqrt": lambda m, x: 1 / m.sqrt(x),
    "neg": lambda m, x: -x,
    "abs": lambda m, x: abs(x),
    "sgn": _plain("sign"),
    "exp2": lambda m, x: m.exp(x * m.ln2),
    "log2": lambda m, x: m.log(x, 2),
    "maximum": lambda m, *pair: _extreme(m, max, pair),
    "minimum": lambda m, *pair: _extreme(m, min, pair),
    "clamp": _clamped,
    "clamp_min": _clamped,
    "clamp_max": lambda m, x, high: _clamped(m, x, None, high),
}
COMPARISONS: dict[str, Form] = {
    name: _python(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
OF_ROWS: dict[str, Form] = {
    "sum": _plain("fsum"),
    "prod": _plain("fprod"),
    "mean": lambda m, row: m.fsum(row) / len(row),
    "amax": lambda m, row: _extreme(m, max, row),
    "amin": lambda m, row: _extreme(m, min, row),
    "var": _variance,
    "std": lambda m, row, **options: m.sqrt(_variance(m, row, **options)),
}
SCANS: dict[str, Form] = {
    "cumsum": lambda m, row: list(itertools.accumulate(row)),
    "cumprod": lambda m, row: list(itertools.accumulate(row, operator.mul)),
    "logcumsumexp": lambda m, row: list(map(m.log, itertools.accumulate(map(m.exp, row)))),
}
MOVES = frozenset(
    """clone copy _to_copy cat stack repeat flip roll index index_select gather masked_fill fill
    zero where tril triu diag_embed select_backward slice_backward diagonal_backward scatter
    index_put _index_put_impl masked_select constant_pad_nd isnan""".split()  # noqa: SIM905
)
"""These look at no value of a number, but for whether it is NaN."""
