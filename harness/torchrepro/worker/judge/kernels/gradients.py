"""The oracles for a kernel's backward pass, where the user has given it no reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from torchrepro.shared.calls.kernels import Basis, Evidence, Relation
from torchrepro.shared.messages.outcomes import GARBAGE, FaultKind
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.function_call import upstream_for
from torchrepro.worker.judge.kernels import matching, surrogates
from torchrepro.worker.judge.kernels.comparing import Runs, Verdicts
from torchrepro.worker.judge.kernels.derivative import Derivative
from torchrepro.worker.judge.kernels.kernel_call import UPSTREAM, KernelCall, Run
from torchrepro.worker.judge.kernels.well_known import Formula
from torchrepro.worker.judge.subject import GRADIENT, Named

_SLOPES_OF_A_VARIANT = 50
"""A soft cap that hides in a loss's rounding can be this many times plainer in its gradient."""
_FAINT = 2.0**-12
"""An upstream gradient that is scaled by this stays under any bound at which it is clipped."""


class Gradients:
    def __init__(self, kernel: KernelCall, base: Run, formulas: Sequence[Formula] = ()) -> None:
        """`formulas` are those that its forward pass has met."""
        is_narrow = any(each.dtype is torch.float16 for each in base.results.values())
        given = kernel.call.upstream
        self._is_scaled = any(((each != 0) & (each != 1)).any() for each in given.values())
        if not any(each.any() for each in given.values()):
            given = {at: upstream_for(at, each) for at, each in given.items()}
        if is_narrow or not all(each.isfinite().all() for each in given.values()):
            given = _in_range(given)
        if given is not kernel.call.upstream:
            kernel = kernel.with_upstream(given)
            base = kernel.run()
        self.evidence = Evidence()
        self._kernel, self._base, self._formulas = kernel, base, formulas
        self._runs = Runs(kernel, base)
        self._own = self._runs.own(base.results)

    def steps(self) -> Iterator[tuple[Relation, Verdicts]]:
        held = self.held_to_a_formula()
        if pipeline.has_fault(held) and self._surrogate:
            held = []
        yield Relation.FORMULA, held
        slopes = [] if held else self._slopes(self._own)
        scaled = [] if pipeline.has_fault(slopes) else self._scaled()
        is_faulty = pipeline.has_fault(slopes + scaled)
        if is_faulty or any(each.unchecked for each in slopes):
            kind = self._surrogate
            if kind or (is_faulty and self._is_clipped()):
                yield Relation.LINEAR, self._unscaled_penalties()
                self.evidence = Evidence(Basis.SURROGATE, kind or surrogates.CLIPPING)
                return
        wrong = [self._own[each.name] for each in slopes if each.verdict.fault]
        is_left_out = wrong and not any(each.any() for each in wrong)
        yield Relation.LEFT_OUT if is_left_out else Relation.DERIVATIVE, slopes
        yield Relation.LINEAR, scaled

    @functools.cached_property
    def _surrogate(self) -> str | None:
        return surrogates.of(self._kernel, self._base)

    def held_to_a_formula(self) -> Verdicts:
        """Nothing, unless the formula's gradient is the kernel's, or is plainly the truer one.

        A formula that gives the same values may still have other slopes, as two norms do on rows
        whose mean is zero.
        """
        kernel, tried = self._kernel, []
        for formula in self._formulas:
            found = matching.against_formula(kernel, self._base, formula)
            tried.append([each for each in found if each.name.startswith(GRADIENT)])
            outputs = len(found) - len(tried[-1])
            if len(tried[-1]) < len(self._own) or max(kernel.call.upstream) >= outputs:
                return []
            if not pipeline.has_fault(tried[-1]):
                self.evidence = Evidence(Basis.FORMULA, formula.name)
                return tried[-1]
        wrong = [each for each in next(iter(tried), ()) if each.verdict.fault]
        limit = min(_SLOPES_OF_A_VARIANT * FORMATS[self._base.coarsest].limit, GARBAGE)
        if all(e.verdict.overall <= limit and e.verdict.fault is FaultKind.OFF for e in wrong):
            return []
        truer = {each.name: each.comparison.right.to(kernel.call.device) for each in wrong}
        if pipeline.has_fault(self._slopes(truer)) or self._is_clipped():
            return []
        self.evidence = Evidence(Basis.FORMULA, self._formulas[0].name)
        return tried[0]

    def _slopes(self, gradients: Named) -> Verdicts:
        probe = Derivative(self._kernel, self._base, self._runs.jittered(0))
        return [probe.judge(name.removeprefix(GRADIENT), each) for name, each in gradients.items()]

    def _under(self, factor: int) -> Named:
        """A power of two on the upstream gradient changes no rounding, unless a value overflows."""
        given = {k: v * factor for k, v in self._kernel.tensors.items() if k.startswith(UPSTREAM)}
        return self._runs.own(self._kernel.run(given).results)

    def _scaled(self) -> Verdicts:
        return self._runs.compared({name: each / -2 for name, each in self._under(-2).items()})

    def _unscaled_penalties(self) -> Verdicts:
        """A term that it adds to a loss's gradient must follow the scale that the loss is given."""
        if not self._is_scaled or any(e.numel() != 1 for e in self._kernel.call.upstream.values()):
            return []
        fixed = {k: v for k, v in self._under(2).items() if v.numel() > 1 and v.equal(self._own[k])}
        return self._runs.compared({name: each / 2 for name, each in fixed.items()})

    def _is_clipped(self) -> bool:
        """It is right for a faint upstream gradient, and falls short for the program's."""
        upstream = {at: each * _FAINT for at, each in self._kernel.call.upstream.items()}
        kernel = self._kernel.with_upstream(upstream)
        faint = Gradients(kernel, kernel.run())
        if any(each.verdict.fault or each.unchecked for each in faint._slopes(faint._own)):
            return False
        pairs = [(own.norm(), faint._own[name].norm() / _FAINT) for name, own in self._own.items()]
        return all(own <= 1.01 * whole for own, whole in pairs) and any(a != b for a, b in pairs)


def _in_range(upstream: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """A gradient in float16 overflows under a loss scale, and underflows without one."""
    finite = {at: each.double().nan_to_num(1, 1, -1) for at, each in upstream.items()}
    largest = max(magnitudes.finite_size(each).max().item() for each in finite.values())
    scale = 2.0 ** -math.ceil(math.log2(largest))
    return {at: (finite[at] * scale).to(each.dtype) for at, each in upstream.items()}
