"""Holding a float64 gradient against finite differences of its own function.

A wrong backward formula is made of right operators, so a reference that runs it shares its fault.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torchrepro.shared.calls.judgements import FINITE_DIFFERENCES
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.compare.verdict import Comparison, judge
from torchrepro.worker.judge.function_call import FunctionCall, floats_in
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real

Named = Mapping[str, torch.Tensor]

_STEP = 1e-6
"""Relative. In float64, it keeps both the bend and the rounding far below the limit."""
_LIMIT = 1e-3
_NOISE = 1e-7
"""Relative to the results. It is float64's rounding over the step, with room to spare."""
_CANCELLED = 1e-8
"""A smaller derivative may be what is left of terms up to 40, each rounded, over the step.

In a tail a right formula then disagrees with the differences. Exact runs judge those.
"""
_MOST_BEND = 0.01
_MOST_SUSPECTS = 6
_DRAWN = 8191
"""A prime, so that a tiled direction does not repeat along any axis."""
_HUGE = 2.0**52 * _STEP * _LIMIT
"""Beside a larger value, the step of an element near 1 is lost in float64's rounding."""
_TAME = 1e3
"""Large enough to mask a score, since its exponential is beyond float64's range."""


@dataclass(frozen=True)
class _Difference:
    terms: torch.Tensor
    """For each element of the results, its change times its upstream gradient."""
    noise: float


def wrong_gradients(before: FunctionCall, results: Named) -> list[OutputVerdict]:
    """`before` holds float64 arguments, for which the function gave `results`."""
    names = [name for name in before.differentiated if f"grad_{name}" in results]
    with flags.plain_kernels():
        probe = _GradientProbe(before, results)
        if not names or probe.gap(probe.direction(names, 0)) is None:
            return []
        if any(_is_huge(each).any() for each in before.tensors.values()):
            # Differences say nothing here, so the same formula is tried on milder values.
            tame = before.copy(_tamed)
            return wrong_gradients(tame, tame.copy(torch.clone).run())
        return [found for name in names if (found := probe.wrong_gradient(name))]


def wrong_tangents(
    before: FunctionCall, results: Named, moves: Named, claims: Mapping[int, torch.Tensor | None]
) -> list[OutputVerdict]:
    """`claims` are what forward mode makes of `moves`, for the results that have an upstream."""
    with flags.plain_kernels():
        probe = _GradientProbe(before, results)
        ahead, behind = (probe.difference(moves, each) for each in (_STEP, -_STEP))
    claimed = sum(
        float(_dot(before.upstream[k], v).sum()) for k, v in claims.items() if v is not None
    )
    pulled = sum(float(_dot(results[f"grad_{name}"], each).sum()) for name, each in moves.items())
    most = _LIMIT * ahead.terms.norm().item() + ahead.noise
    are_agreed = all(abs(each.terms.sum().item() - pulled) <= most for each in (ahead, behind))
    if not are_agreed or not math.isfinite(most) or abs(claimed - pulled) <= 3 * most:
        return []
    return [_off("tangent", [claimed], [pulled])]


def is_smooth(before: FunctionCall, results: Named) -> bool:
    """Whether the function has the same finite slope on both sides of its arguments."""
    with flags.plain_kernels():
        probe = _GradientProbe(before, results)
        direction = probe.direction(list(before.differentiated), 0)
        ahead, behind = (probe.difference(direction, each) for each in (_STEP, -_STEP / 4))
    bend = (ahead.terms - behind.terms).norm().item()
    return bool(bend <= _MOST_BEND * ahead.terms.norm().item() + ahead.noise < math.inf)


def _tamed(x: torch.Tensor) -> torch.Tensor:
    return torch.where(_is_huge(x), x.sgn() * _TAME, x) if precision.is_float(x.dtype) else x


def _is_huge(x: torch.Tensor) -> torch.Tensor:
    if not precision.is_float(x.dtype):
        return torch.zeros_like(x, dtype=torch.bool)
    return magnitudes.finite_size(x) > _HUGE


class _GradientProbe:
    def __init__(self, before: FunctionCall, results: Named) -> None:
        self._before = before
        self._results = results
        forward = {k: v.detach() for k, v in results.items() if not k.startswith("grad_")}
        self._middle = floats_in(forward)

    def direction(self, names: list[str], seed: int) -> dict[str, torch.Tensor]:
        """Each element moves by a share of its own size, and so stays in the function's domain."""
        found = {}
        for place, name in enumerate(names):
            x = self._before.tensors[name]
            generator = torch.Generator().manual_seed(seed * 1000 + place)
            drawn = torch.randn(
                min(x.numel(), _DRAWN), dtype=x.dtype, device="cpu", generator=generator
            )
            drawn = drawn.to(x.device).repeat(-(-x.numel() // _DRAWN))[: x.numel()]
            size = magnitudes.finite_size(x)
            found[name] = drawn.view(x.shape) * size.masked_fill(
                x == 0, magnitudes.typical(x) or 1.0
            )
        return found

    def gap(self, direction: Named) -> tuple[float, float, _Difference] | None:
        """The gradient's claim and the measured derivative, if they are finite and disagree."""
        difference = self.difference(direction, _STEP)
        products = [_dot(self._results[f"grad_{name}"], each) for name, each in direction.items()]
        terms = torch.cat(products)
        claimed, measured = terms.sum().item(), difference.terms.sum().item()
        size = math.hypot(terms.norm().item(), difference.terms.norm().item())
        upstream = sum(each.norm().item() for each in self._before.upstream.values())
        moved = min(1.0, *(magnitudes.rms(as_real(each)) for each in direction.values()))
        noise = difference.noise + _CANCELLED * upstream * moved
        is_off = abs(claimed - measured) > _LIMIT * size + noise
        return (claimed, measured, difference) if is_off and math.isfinite(size) else None

    def wrong_gradient(self, name: str) -> OutputVerdict | None:
        """At a kink or a tie any of many gradients is right, and the differences do not add up."""
        first, second = (self.direction([name], seed) for seed in (1, 2))
        one, other = self.gap(first), self.gap(second)
        if one is None or other is None:
            return None
        back = self.difference({name: first[name] + second[name]}, -_STEP / 4)
        bend = (one[2].terms + other[2].terms - back.terms).norm().item()
        if not bend <= _MOST_BEND * min(abs(each[0] - each[1]) for each in (one, other)):
            return self._gradient_of_the_unread(name, first)
        return _off(name, *zip(one[:2], other[:2]))

    def _gradient_of_the_unread(self, name: str, direction: Named) -> OutputVerdict | None:
        """However ties are shared, an element that no result depends on has no gradient.

        It is moved far up and far down, from a point nearby at which nothing is tied.
        """
        before, claimed = self._before, self._results[f"grad_{name}"].detach()
        x = before.tensors[name].detach()
        untied, sizes = x + _STEP * direction[name], magnitudes.finite_size(claimed)

        def at(values: torch.Tensor) -> FunctionCall:
            return before.copy(lambda e: (values if e is before.tensors[name] else e).clone())

        nearby = at(untied).run()
        is_suspect = (nearby[f"grad_{name}"] == 0) & (sizes > _LIMIT * sizes.max())
        suspects, far = is_suspect.nonzero(), 4 * (float(magnitudes.finite_size(x).max()) + 1)
        for row in suspects[magnitudes.positions(len(suspects), _MOST_SUSPECTS, x.device)]:
            moved, index = [untied.clone(), untied.clone()], tuple(row)
            moved[0][index], moved[1][index] = far, -far
            with contextlib.suppress(RuntimeError):  # It has left the function's domain.
                results = (pair for each in moved for pair in at(each).forward().items())
                if all(storages.is_equal(each, nearby[key].detach()) for key, each in results):
                    return _off(name, [float(sizes[index])], [0.0])
        return None

    def difference(self, direction: Named, step: float) -> _Difference:
        before = self._before
        moves = {id(before.tensors[name]): each for name, each in direction.items()}
        moved = before.copy(lambda x: x + step * moves[id(x)] if id(x) in moves else x.clone())
        terms, sizes = [], []
        for place, result in enumerate(floats_in(moved.forward())):
            if place in before.upstream:
                middle, upstream = self._middle[place], before.upstream[place]
                if result.shape != middle.shape:
                    return _Difference(middle.new_full((1,), math.nan).real, 0.0)
                terms.append(_dot(upstream, (result - middle) / step))
                sizes.append(_dot(upstream, middle).norm().item())
                if torch.equal(result, middle):  # It may be what is left of terms near 1.
                    sizes.append(upstream.norm().item())
        return _Difference(torch.cat(terms), _NOISE * sum(sizes))


def _off(name: str, claims: Sequence[float], measures: Sequence[float]) -> OutputVerdict:
    claimed, measured = (
        torch.tensor(each, dtype=torch.float64, device="cpu") for each in (claims, measures)
    )
    scale = max(magnitudes.rms(measured), magnitudes.rms(claimed))
    nothing = Allowance(lambda size, _: torch.full_like(size, scale * 1e-12))
    comparison = Comparison(claimed, measured, nothing, scale)
    verdict = judge(comparison)
    assert verdict.fault
    return OutputVerdict(FINITE_DIFFERENCES + name, comparison, verdict, 0.0)


def _dot(gradient: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """The terms of a real inner product, which is how autograd treats complex numbers."""
    return (as_real(gradient.detach()) * as_real(change)).reshape(-1)
