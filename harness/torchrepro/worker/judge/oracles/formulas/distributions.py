"""The distribution function of each random operator: the chance of a value up to `x`.

`given` takes the names that an argument may have, and a default. With no name, it gives the sum of
each row of `self`. Tensors are in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

Given = Callable[..., Any]
Distribution = Callable[[torch.Tensor, Given], torch.Tensor]

_MOST_TERMS = 200
_MOST_SHAPE = 1e4
"""Beyond it, the continued fraction needs more terms."""


def _uniform(x: torch.Tensor, given: Given) -> Any:
    low, high = given("from", default=0.0), given("to", default=1.0)
    return (x - low) / (high - low)


def _normal(x: torch.Tensor, given: Given) -> Any:
    return ((given("mean", default=0.0) - x) / given("std", default=1.0) / math.sqrt(2)).erfc() / 2


def _integers(x: torch.Tensor, given: Given) -> Any:
    low, high = given("low", "from", default=0), given("high", "to", default=math.nan)
    return (x + 1 - low) / (high - low)


def _coin(x: torch.Tensor, chance: Any) -> Any:
    return (x >= 0).to(x) * (1 - chance) + (x >= 1).to(x) * chance


def _binomial(x: torch.Tensor, given: Given) -> Any:
    count = given("count")
    inside = _beta(1 - given("prob"), (count - x).clamp(min=1), (x + 1).clamp(min=1))
    return torch.where(x >= count, 1.0, inside * (x >= 0))


def _beta(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The regularised incomplete beta function, by its continued fraction (DLMF 8.17.22)."""
    x = x.clamp(0, 1)
    is_flipped = x > (a + 1) / (a + b + 2)
    a, b, x = (torch.where(is_flipped, *each) for each in ((b, a), (a, b), (1 - x, x)))
    scale = (a * x.log() + b * (-x).log1p() + (a + b).lgamma() - a.lgamma() - b.lgamma()).exp() / a
    terms = 10 + math.ceil(2 * math.sqrt(min(float((a + b).nan_to_num().max()), _MOST_SHAPE)))
    fraction = torch.ones_like(x)
    for m in range(min(terms, _MOST_TERMS), -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    found = torch.where(is_flipped, 1 - scale / fraction, scale / fraction)
    return found.masked_fill(a + b > _MOST_SHAPE, math.nan)


CONTINUOUS: dict[str, Distribution] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _normal),
    "exponential": lambda x, given: -(-x.clamp(min=0) * given("lambd")).expm1(),
    "log_normal": lambda x, given: _normal(x.clamp(min=0).log(), given),
    "cauchy": lambda x, given: ((x - given("median")) / given("sigma")).atan() / math.pi + 0.5,
    "_standard_gamma": lambda x, given: torch.igamma(given("self"), x.clamp(min=0)),
    "_sample_dirichlet": lambda x, given: _beta(x, given("self"), given() - given("self")),
}
DISCRETE: dict[str, Distribution] = {
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "bernoulli": lambda x, given: _coin(x, given("p", "self")),
    "native_dropout": lambda x, given: _coin(x, 1 - given("p") * (given("train") is not False)),
    "geometric": lambda x, given: 1 - (1 - given("p")) ** x,
    "poisson": lambda x, given: torch.igammac((x + 1).clamp(min=1), given("self")) * (x >= 0),
    "binomial": _binomial,
}
BY_ROWS = ("multinomial", "_sample_dirichlet")
"""Each row of these is one draw."""
