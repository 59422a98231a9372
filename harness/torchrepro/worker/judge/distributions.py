"""Holding a draw to its distribution: the program's own values, and more from a private generator.

A value's distribution function is uniform, so the share of those below any level is binomial.
Chernoff's bound gives the chance of a share so far off, with no approximation.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.oracles.formulas.distributions import BY_ROWS, CONTINUOUS, DISCRETE
from torchrepro.worker.tensors.trees import tensors_in

_SURPRISE = 50.0
"""A sound draw fails one level's test with a chance under e^-50, and any of them under 1e-19."""
_TAILS = [10.0**-each for each in (6, 5, 4, 3, 2)]
_LEVELS = [*_TAILS, *(at / 32 for at in range(1, 32)), *(1 - each for each in _TAILS[::-1])]
_MOST_VALUES, _PRIVATE_VALUES, _MOST_CATEGORIES = 1 << 16, 1 << 14, 1 << 22
_MOST_INTEGERS = 1 << 19
"""So many show the bias of a remainder, which is a percent or less."""
_PRIVATE_SLACK = 0.02
"""A program that draws few values is harmed only by a gross error."""
_WIDEST_EVEN_RANGE = 1 << 24
"""A wider range of whole numbers is biased by design, as kernels take a remainder of 32 bits."""

Bounds = tuple[torch.Tensor, torch.Tensor]


def fault(call: OpCall, returned: Any) -> Judgement | None:
    """For a draw that is within its support."""
    drawn = tensors_in(returned)[-1]  # Of dropout, its mask.
    is_known = call.name in (*CONTINUOUS, *DISCRETE, *BY_ROWS) and not drawn.is_complex()
    read = [v for k, v in call.arguments.items() if k not in call.written_names]
    if not is_known or any(each is other for each in call.written for other in read):
        return None
    floats = [each.dtype for each in (drawn, *call.floats) if each.is_floating_point()]
    # A kernel may start from uniform numbers that have only the digits of its dtype.
    slack = 2 * max(torch.finfo(each).eps for each in (torch.float32, *floats))
    words = _misfit(_bounds(call, drawn), slack)
    if not words and drawn.numel() < _PRIVATE_VALUES:
        with contextlib.suppress(RuntimeError):  # It has no form that takes a generator.
            words = _misfit(_bounds(*_drawn_again(call, drawn)), slack + _PRIVATE_SLACK)
    return Judgement(Outcome.WRONG, detail=words, relation=Relation.DISTRIBUTION) if words else None


def _drawn_again(call: OpCall, drawn: torch.Tensor) -> tuple[OpCall, torch.Tensor]:
    """Many values with the same parameters, which leave the program's generators as they are."""
    high, first = call.given("high") or call.given("to"), next(iter(call.tensors), drawn)
    if call.name in DISCRETE and (high or 0) > _WIDEST_EVEN_RANGE:
        raise RuntimeError
    row = first.shape[-1:] if call.name in BY_ROWS else ()
    count = min(_PRIVATE_VALUES, _MOST_CATEGORIES // 16 // math.prod(row))

    def repeated(each: torch.Tensor) -> torch.Tensor:
        own = (each if row else each.expand(drawn.shape)).detach().reshape(-1, *row)
        return own[torch.arange(count, device=own.device) % len(own)]

    changes = {"size": [count]} if "size" in call.arguments else {}
    again = call.mapped(repeated).changed(changes)
    again = again.changed({"generator": torch.Generator(drawn.device).manual_seed(0)})
    return again, tensors_in(again.run(call.operator.function.overloadpacket))[-1]


def _bounds(call: OpCall, drawn: torch.Tensor) -> Bounds:
    """For some of its values, the least and the most that their distribution function can be."""
    if call.name not in (*CONTINUOUS, *DISCRETE):
        return _between(*_of_categories(call, drawn))
    shape, drawn = drawn.shape, drawn.detach()
    most = _MOST_INTEGERS if drawn.dtype in (torch.int32, torch.int64) else _MOST_VALUES
    places = magnitudes.positions(drawn.numel(), most, drawn.device)
    if call.name in BY_ROWS:  # A row's values depend on each other, so one stands for it.
        rows = magnitudes.positions(shape[:-1].numel(), _PRIVATE_VALUES, drawn.device)
        places = rows * shape[-1] + rows % shape[-1]

    def given(*names: str, default: Any = None) -> Any:
        found = [call.given(name) for name in names]
        if not names:
            found = [call.arguments["self"].double().sum(-1, keepdim=True)]
        value = next((each for each in found if each is not None), default)
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().to(drawn.device).expand(shape).take(places).cpu().double()

    x = drawn.take(places).cpu().double()
    # Rounding moves a value, and beyond this size its neighbours are no longer whole numbers apart.
    info = torch.finfo(drawn.dtype if drawn.is_floating_point() else torch.float64)
    reach = 2 * (x.abs().clamp(max=info.max) * info.eps + info.tiny)
    if function := CONTINUOUS.get(call.name):
        return function(x.clamp(max=info.max) - reach, given), function(x + reach, given)
    function = DISCRETE[call.name]
    if reach.max() < 1:
        return _between(function(x - 1, given), function(x, given))
    return function((x - reach).floor() - 1, given), function((x + reach).ceil(), given)


def _of_categories(call: OpCall, drawn: torch.Tensor) -> Bounds:
    chances = torch.atleast_2d(call.arguments["self"].detach())
    rows = min(max(_MOST_CATEGORIES // chances.shape[1], 1), _MOST_VALUES)
    most = _MOST_VALUES // min(rows, len(chances)) if call.given("replacement") else 1
    chances, picked = chances[:rows].cpu().double(), torch.atleast_2d(drawn)[:rows, :most].cpu()
    chances = chances / chances.sum(1, keepdim=True)
    upper = chances.cumsum(1).gather(1, picked).flatten()
    return upper - chances.gather(1, picked).flatten(), upper


def _between(lower: torch.Tensor, upper: torch.Tensor) -> Bounds:
    """A random point within each step of a discrete distribution function is uniform again."""
    shares = torch.empty_like(lower).uniform_(generator=torch.Generator().manual_seed(0x5EED))
    points = lower.clamp(0, 1).lerp(upper.clamp(0, 1), shares)
    return points, points


def _misfit(bounds: Bounds, slack: float) -> str | None:
    lower, upper = (each.nan_to_num(end) for each, end in zip(bounds, (-1.0, 2.0)))
    count, levels = len(lower), lower.new_tensor(_LEVELS)
    surely, perhaps = (
        torch.bucketize(each, levels).bincount(minlength=len(levels) + 1).cumsum(0).tolist()
        for each in (upper, lower)
    )
    for level, least, most in zip(_LEVELS, surely, perhaps) if count else ():
        too_many = _surprise(least / count, level + slack)
        too_few = _surprise(1 - most / count, 1 - level + slack)
        if count * max(too_many, too_few) > _SURPRISE:
            share = (least if too_many > too_few else most) / count
            return f"{share:.2%} of {count:,} values lie in its lowest {level:.2%}"
    return None


def _surprise(share: float, chance: float) -> float:
    """For each value: the Kullback-Leibler divergence, if the share is above its chance."""
    if share <= chance:
        return 0.0
    rest = (1 - share) * math.log((1 - share) / (1 - chance)) if share < 1 else 0.0
    return share * math.log(share / chance) + rest
