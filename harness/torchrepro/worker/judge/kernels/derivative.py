"""Holding a kernel's gradient against finite differences of its forward pass, in its own dtypes.

No step suits every kernel: a small one drowns in rounding, and a large one in curvature. So both
are measured at each step, from a second difference of half its length.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge.compare import magnitudes, precision, verdict
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict, broken
from torchrepro.worker.judge.compare.verdict import Comparison
from torchrepro.worker.judge.function_call import floats_in
from torchrepro.worker.judge.kernels.kernel_call import KernelCall, Run
from torchrepro.worker.judge.subject import GRADIENT

_LIMIT = 5e-3
"""Relative. A backward pass may recompute from 16-bit copies what its forward pass had in 32."""
_DEVIATIONS = 5.0
_STEPS = {16: (4, 2, 6), 32: (7, 4, 10, 13, 2)}
"""Powers of a half, by the bits of the kernel's format, the likeliest first."""
_MOST_ORDINARY = 1e8
"""A larger value is a mask's fill, which must stay as it is."""
_RANDOM_DIRECTIONS = 3
_NUDGE = 2.0**-6
"""Large enough for bfloat16 to show."""


@dataclass(frozen=True)
class _Slope:
    claimed: float
    measured: float
    noise: float
    limit: float
    size: float
    """What a gradient of zeros would be off by."""
    step: int

    @property
    def agrees(self) -> bool:
        return abs(self.claimed - self.measured) <= self.noise + self.limit

    @property
    def is_sharp(self) -> bool:
        """Whether no other step could show much more."""
        return self.noise <= 2 * self.limit


def signs(like: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    drawn = torch.randint(2, like.shape, generator=generator, device=like.device, dtype=torch.int8)
    return drawn * 2 - 1


def movable(x: torch.Tensor) -> torch.Tensor:
    """Each element moves by a share of its own size, and so stays in the kernel's domain."""
    size = magnitudes.finite_size(_widened(x))
    return size.masked_fill_(size > min(_MOST_ORDINARY, torch.finfo(x.dtype).max / 2), 0)


def nudged(x: torch.Tensor, share: float = _NUDGE, seed: int = 0) -> torch.Tensor:
    return (_widened(x) + movable(x) * signs(x, seed) * share).to(x.dtype)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x if x.element_size() > 2 else x.float()


class Derivative:
    def __init__(self, kernel: KernelCall, base: Run, jittered: Run) -> None:
        if any(each.is_complex() for each in base.results.values()):
            raise NotImplementedError("finite differences of complex numbers")
        self._forward = kernel.with_upstream({})
        self._upstream = {at: each.double() for at, each in kernel.call.upstream.items()}
        self._jittered, self._format = jittered, FORMATS[base.coarsest]
        self._base, self._middle = base, self._weighted(base)
        outputs = floats_in(base.results)
        units = (FORMATS[precision.of_dtype(outputs[at].dtype)].roundoff for at in self._upstream)
        # A result of few elements may by chance show none of its rounding.
        self._storing = max(units) * self._middle.norm().item() / 2

    def judge(self, name: str, gradient: torch.Tensor) -> OutputVerdict:
        x, own = self._forward.tensors[name], self._base.results[GRADIENT + name]
        size = (movable(x) if x.any() else torch.ones_like(_widened(x))).masked_fill_(
            gradient.isinf(), 0
        )
        if (gradient.isnan() & (size != 0)).any():
            return broken(GRADIENT + name, FaultKind.NAN, "its finite differences have none")
        other = self._jittered.results[GRADIENT + name].double().nan_to_num(0, 0, 0)
        claim = (gradient.double().nan_to_num(0, 0, 0), other - own.double().nan_to_num(0, 0, 0))
        # Along the gradient the terms add up, while their noise does not. Only a random direction
        # shows a part that the gradient leaves out.
        steps = _STEPS[16 if self._format.bits <= 16 else 32]
        slopes = [self._best(name, size * other.sign(), claim, steps)] if other.any() else []
        if all(each.agrees for each in slopes):
            steps = tuple(dict.fromkeys([*(each.step for each in slopes), *steps]))
            tried = []
            for seed in range(_RANDOM_DIRECTIONS):
                tried.append(self._best(name, size * signs(x, seed), claim, steps, is_random=True))
                if tried[0].agrees:
                    break
            slopes += tried if sum(not each.agrees for each in tried) > 1 else tried[:0]
            slopes += [each for each in tried if each.agrees][:1]
        return _verdict(GRADIENT + name, slopes)

    def _best(
        self,
        name: str,
        direction: torch.Tensor,
        claim: tuple[torch.Tensor, torch.Tensor],
        steps: tuple[int, ...],
        *,
        is_random: bool = False,
    ) -> _Slope:
        """At the step with the least noise."""
        found = []
        for step in steps:
            found.append(self._slope(name, direction, claim, step, is_random))
            is_known = is_random and len(found) == 1 and found[0].noise < found[0].size / 2
            if found[-1].agrees and (found[-1].is_sharp or is_known):
                return found[-1]
        return min(found, key=lambda each: each.noise)

    def _slope(
        self,
        name: str,
        direction: torch.Tensor,
        claim: tuple[torch.Tensor, torch.Tensor],
        step: int,
        is_random: bool,
    ) -> _Slope:
        x, (gradient, doubt) = self._forward.tensors[name], claim
        changes, bends, moves = [], [], []
        for length in (2.0**-step, 2.0 ** -(step + 1)):
            ends = [(_widened(x) + sign * length * direction).to(x.dtype) for sign in (1, -1)]
            up, down = (self._weighted(self._forward.run({name: each})) for each in ends)
            if not up.shape == down.shape == self._middle.shape:
                return _Slope(0.0, 0.0, math.inf, 0.0, 0.0, step)
            changes.append((up - down) / (2 * length))
            bends.append((up + down - 2 * self._middle) / (2 * length))
            moves.append((ends[0].double() - ends[1].double()).nan_to_num_(0, 0, 0) / (2 * length))
        terms = gradient * moves[0]
        claimed, measured, spread, drift, kink, unsure, shared, claims, changed = torch.stack(
            [
                terms.sum(),
                changes[0].sum(),
                (changes[0] - changes[1]).norm() / 2,
                (changes[0].sum() - terms.sum()) - (changes[1].sum() - (gradient * moves[1]).sum()),
                # Curvature halves with the step. What is left is a kink, which has many slopes.
                (2 * bends[1] - bends[0]).sum(),
                (doubt * moves[0]).norm(),
                (doubt * moves[0]).sum(),
                terms.norm(),
                changes[0].norm(),
            ]
        ).tolist()
        rounding = math.hypot(max(spread, self._storing * 2.0**step), unsure)
        noise = _DEVIATIONS * rounding + 2 * abs(drift) + abs(kink) + abs(shared)
        size = max(claims, changed, 0 if is_random else abs(claimed))
        # One random direction sums an error's elements as chance has it.
        limit = max(self._format.limit, _LIMIT) * size * (2 if is_random else 1)
        if not math.isfinite(noise + measured):
            return _Slope(0.0, 0.0, math.inf, 0.0, 0.0, step)
        return _Slope(claimed, measured, noise, limit, size, step)

    def _weighted(self, run: Run) -> torch.Tensor:
        """The terms of the loss whose gradient the backward pass computes."""
        outputs = floats_in(run.results)
        if any(outputs[at].shape != each.shape for at, each in self._upstream.items()):
            return outputs[0].new_zeros(0)
        terms = [(e * outputs[at]).masked_fill_(e == 0, 0) for at, e in self._upstream.items()]
        return torch.cat([each.reshape(-1) for each in terms])


def _verdict(name: str, slopes: list[_Slope]) -> OutputVerdict:
    shown = [each for each in slopes if not each.agrees] or slopes
    rows = [(e.claimed, e.measured, min(e.noise + e.limit, 1e300) + 1e-300) for e in shown]
    claimed, measured, allowed = torch.tensor(rows, dtype=torch.float64, device="cpu").T
    scale = max(*(max(each.size, abs(each.measured)) for each in shown), 1e-300)
    comparison = Comparison(claimed, measured, Allowance(lambda _, at: allowed[at]), scale)
    found = verdict.judge(comparison)
    why = None
    if not found.fault and all(math.isinf(each.noise) for each in slopes):
        why = Unchecked(Reason.JUDGE_FAILED, f"no finite differences for {name}")
    elif not found.fault and all(each.noise > each.size / 2 for each in slopes):
        why = Unchecked(Reason.ZEROS_PASS)
    return OutputVerdict(name, comparison, found, 0.0, unchecked=why)
