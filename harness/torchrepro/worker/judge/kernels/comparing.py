"""Holding other runs of a kernel against its first, with rounding measured on the kernel itself."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.compare.verdict import Verdict
from torchrepro.worker.judge.kernels import derivative
from torchrepro.worker.judge.kernels.kernel_call import KernelCall, Run
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.judge.subjects.kernel import TwoRunsSubject
from torchrepro.worker.tensors import storages

_LANES = 3

Verdicts = list[OutputVerdict]


class Runs:
    def __init__(self, kernel: KernelCall, base: Run, *, is_whole: bool = False) -> None:
        """Unless it `is_whole`, a call with upstream gradients has only its gradients compared."""
        self._kernel, self.base, self._is_whole = kernel, base, is_whole
        self.jittered = functools.cache(self._jitter)

    def own(self, results: Named) -> dict[str, torch.Tensor]:
        """Those of the pass that is being examined."""
        if self._is_whole:
            return dict(results)
        is_backward = bool(self._kernel.call.upstream)
        return {k: v for k, v in results.items() if k.startswith(GRADIENT) == is_backward}

    def compared(self, new: Named, old: Named | None = None, lanes: Any = None) -> Verdicts:
        old, found = self.base.results if old is None else old, []
        new = {name: each for name, each in self.own(new).items() if name in old}
        for name in storages.unequal(new, old):
            own = functools.partial(lanes or self._lanes, name, old[name])
            subject = TwoRunsSubject(name, new[name], old[name], self.base.coarsest, own)
            verdicts = pipeline.judge(subject)
            is_whole_number = (
                not old[name].is_floating_point() and old[name].shape == new[name].shape
            )
            if is_whole_number and not all(torch.equal(each, old[name]) for each in own()):
                why = Unchecked(
                    Reason.DOUBTED_REFERENCE, "rounding alone changes its whole numbers"
                )
                verdicts = [replace(each, verdict=Verdict(), unchecked=why) for each in verdicts]
            found += verdicts
        return found

    def _lanes(self, name: str, old: torch.Tensor) -> list[torch.Tensor]:
        """Where `old` is the first run's in another order, each error goes with its value."""
        first = self.base.results[name]
        lanes = [self.jittered(seed).results[name] for seed in range(_LANES)]
        if old is first:
            return [each for each in lanes if each.shape == old.shape]
        if not first.is_floating_point():
            return [old if torch.equal(each, first) else ~old for each in lanes]
        sizes, order = first.flatten().double().abs().sort()
        nearest = order[torch.searchsorted(sizes[:-1], old.double().abs().contiguous())]
        errors = (each.double() - first for each in lanes if each.shape == first.shape)
        return [old + each.flatten()[nearest] for each in errors]

    def steady_lanes(self, name: str, old: torch.Tensor) -> list[torch.Tensor]:
        """A race is in each lane too, so their errors count only up to the fixed limit.

        That does not hold for a result that is all rounding, as its terms cancel.
        """
        limit, lanes = FORMATS[self.base.coarsest].limit, self._lanes(name, old)
        largest = max(map(magnitudes.rms, self.own(self.base.results).values()))
        if magnitudes.rms(old) <= limit * largest:
            return lanes
        most = (magnitudes.finite_size(old.double()) + magnitudes.typical(old)) * limit
        return [old + (each.double() - old).clamp(-most, most) for each in lanes]

    def _jitter(self, seed: int) -> Run:
        step, values = 2 * FORMATS[self.base.coarsest].roundoff, {}
        for at, (name, x) in enumerate(self._kernel.tensors.items()):
            if x.is_floating_point():
                values[name] = derivative.nudged(x, step, 100 * seed + at + 10)
        return self._kernel.run(values)

    def agree(self, new: Named, old: Named) -> bool:
        return not pipeline.has_fault(self.compared(new, old))
