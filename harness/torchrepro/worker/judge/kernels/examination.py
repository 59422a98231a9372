"""The oracles for one call of a custom kernel, in the order that names a fault best."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Basis, Evidence, Relation
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.cases.make import Make
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.compare.mismatch_report import broken
from torchrepro.worker.judge.function_call import Upstream, floats_in
from torchrepro.worker.judge.kernels import derivative, matching, surrogates
from torchrepro.worker.judge.kernels.comparing import Runs, Verdicts
from torchrepro.worker.judge.kernels.derivative import Derivative
from torchrepro.worker.judge.kernels.kernel_call import UPSTREAM, KernelCall, Run
from torchrepro.worker.judge.kernels.rows import Rows
from torchrepro.worker.judge.kernels.sandbox import unless_refused
from torchrepro.worker.judge.kernels.well_known import Formula
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.tensors import storages

_MOST_CONFIGURATIONS, _CONFIGURATIONS_S = 24, 0.5
"""After the first two, no other is tried once this time is spent. Each may have to compile."""
_FAINT = 2.0**-12
"""An upstream gradient that is scaled by this stays under any bound at which it is clipped."""

Step = tuple[Relation, Verdicts]


@dataclass
class Result:
    kernel: KernelCall
    """It now knows which of its arguments it is meant to write."""
    base: Run
    overwritten: tuple[str, ...]
    """The other arguments and upstream gradients that it changes."""
    evidence: Evidence = field(default_factory=Evidence)
    relation: Relation | None = None
    """The one that is broken."""
    verdicts: Verdicts = field(default_factory=list)
    unchecked: Unchecked | None = None
    unwritten: dict[str, torch.Tensor] = field(default_factory=dict)
    """The elements that depend on what fresh memory held. They are harmless until one is read."""
    formulas: list[Formula] = field(default_factory=list)


class Examination:
    """Of the forward pass, or of the backward pass if the call has upstream gradients."""

    def __init__(
        self,
        kernel: KernelCall,
        got: Named | None = None,
        reference: Callable[..., Any] | None = None,
        formulas: Sequence[Formula] = (),
    ) -> None:
        """`got` holds the program's own results, and `formulas` those that its forward met."""
        self._got, self._reference, self._formulas = got or {}, reference, formulas
        base, given = kernel.run(), kernel.tensors
        changed = storages.unequal({k: base.after[k] for k in given.keys() - kernel.fresh}, given)
        if not kernel.call.upstream:
            written = {*changed, *kernel.fresh} if not base.results else {*base.declared}
            kernel = replace(kernel, written=tuple(name for name in given if name in written))
            base.results.update({name: base.after[name] for name in kernel.written})
        overwritten = tuple(name for name in given if name in {*changed} - {*kernel.written})
        self._kernel, self.base, self._result = kernel, base, Result(kernel, base, overwritten)
        self._runs = Runs(kernel, base)

    def run(self) -> Result:
        result = self._result
        for relation, found in self._steps():
            if pipeline.has_fault(found):
                return replace(result, relation=relation, verdicts=found, unchecked=None)
            reasons = [result.unchecked, *(each.unchecked for each in found)]
            result.unchecked = max(filter(None, reasons), key=_is_gap, default=None)
        return result

    def _steps(self) -> Iterator[Step]:
        kernel, base, result = self._kernel, self.base, self._result
        if not any(each.numel() for each in self._runs.own(base.results).values()):
            result.unchecked = Unchecked(Reason.EMPTY)
            return
        poisoned = kernel.run(fresh=True, margins=True)
        words = "it wrote beside this tensor's elements"
        trespasses = [broken(name, FaultKind.OUTSIDE, words) for name in poisoned.trespasses]
        layouts = self._in_dense_layouts()
        yield Relation.WRITES_OUTSIDE, [] if pipeline.has_fault(layouts) else trespasses
        is_exact = True
        if differing := storages.unequal(self._runs.own(poisoned.results), base.results):
            again = kernel.run().results
            unsteady = storages.unequal(self._runs.own(again), base.results)
            if not all(again[name].is_floating_point() for name in unsteady):
                result.unchecked = Unchecked(Reason.OPEN_ORDER)  # As atomic counters leave it.
                return
            is_exact = not unsteady
            yield Relation.REPEAT, self._runs.compared(again, lanes=self._runs.steady_lanes)
        yield Relation.LAYOUT, layouts
        if differing and (lost := self._lost(poisoned.results, is_exact)):
            beside = kernel.run(margins=True).results
            yield Relation.READS_OUTSIDE, self._runs.compared(beside)
            result.unwritten = lost
        yield Relation.ROWS, self._against_the_programs_own()
        yield from self._of_the_gradient() if kernel.call.upstream else self._of_the_outputs()
        yield Relation.ROWS, self._in_other_rows()
        yield Relation.CONFIGURATION, self._in_other_configurations()

    def _lost(self, poisoned: Named, is_exact: bool) -> dict[str, torch.Tensor]:
        found = {}
        for name, each in self._runs.own(poisoned).items():
            first = self.base.results[name]
            if each.shape == first.shape:
                found[name] = (each != first if is_exact else each.isnan()) & ~first.isnan()
        return {name: each for name, each in found.items() if each.any()}

    def _against_the_programs_own(self) -> Verdicts:
        """All else is shown on copies, and says nothing of a run that had other results."""
        got = {k: v for k, v in self._got.items() if k in self.base.results}
        for name, is_lost in self._result.unwritten.items():
            if name in got and got[name].shape == is_lost.shape:
                got[name] = torch.where(is_lost, self.base.results[name], got[name])
        if not pipeline.has_fault(found := self._runs.compared(got)):
            return []
        if not self._kernel.is_part:
            self._result.unchecked = Unchecked(Reason.UNCONFIRMED, "gave other results")
        elif Rows(self._kernel, self.base, self._runs.agree).only_the_last_differ(got):
            return found
        else:  # Its sums over the batch cannot be had from a part of it.
            self._result.unchecked = Unchecked(Reason.TOO_LARGE)
        return []

    def _in_dense_layouts(self) -> Verdicts:
        """Only where the program's own are not. A layout that it never uses cannot harm it."""
        kernel = self._kernel
        is_dense = all(each.is_contiguous() for each in kernel.tensors.values())
        if is_dense or kernel.is_launch or kernel.written or self.base.has_drawn:
            return []
        dense = unless_refused(lambda: kernel.run(is_dense=True))
        found = self._runs.compared(dense.results) if dense else []
        if pipeline.has_fault(found) and (self._reference or not kernel.call.upstream):
            # A kernel may be written for the very layout that the program gives it.
            held = self._plain()
            return [] if held and not pipeline.has_fault(held) else found
        return found

    def _plain(self) -> Verdicts | None:
        if self._reference:
            self._result.evidence = Evidence(Basis.REFERENCE, _name_of(self._reference))
            return matching.against_reference(self._kernel, self.base, self._reference)
        if (match := matching.find(self._kernel, self.base)) is None:
            return None
        self._result.formulas = match.formulas
        self._result.evidence = Evidence(Basis.FORMULA, match.formulas[0].name)
        return match.verdicts

    def _of_the_outputs(self) -> Iterator[Step]:
        yield Relation.REFERENCE if self._reference else Relation.FORMULA, self._plain() or []

    def _of_the_gradient(self) -> Iterator[Step]:
        kernel, result = self._kernel, self._result
        if self._reference:
            yield Relation.REFERENCE, self._plain() or []
            return
        if held := self._held_to_a_formula():
            yield Relation.FORMULA, held
        slopes = [] if held else self._slopes()
        scaled = [] if pipeline.has_fault(slopes) else self._scaled()
        if not held and (pipeline.has_fault(slopes + scaled) or any(e.unchecked for e in slopes)):
            is_clipped = pipeline.has_fault(slopes + scaled) and self._is_clipped()
            if kind := surrogates.of(kernel, self.base) or (is_clipped and surrogates.CLIPPING):
                result.evidence = Evidence(Basis.SURROGATE, kind)
                return
        wrong = [self.base.results[each.name] for each in slopes if each.verdict.fault]
        is_left_out = wrong and not any(each.any() for each in wrong)
        yield Relation.LEFT_OUT if is_left_out else Relation.DERIVATIVE, slopes
        yield Relation.LINEAR, scaled

    def _held_to_a_formula(self) -> Verdicts:
        """Nothing, unless the formula's gradient is the kernel's, or is plainly the truer one.

        A formula that gives the same values may still have other slopes, as two norms do on rows
        whose mean is zero.
        """
        kernel = self._kernel
        first: Verdicts = []
        for formula in self._formulas:
            found = matching.against_formula(kernel, self.base, formula)
            slopes = [each for each in found if each.name.startswith(GRADIENT)]
            covered = len(found) - len(slopes)
            if (
                len(slopes) < len(self._runs.own(self.base.results))
                or max(kernel.call.upstream) >= covered
            ):
                return []
            if not pipeline.has_fault(slopes):
                self._result.evidence = Evidence(Basis.FORMULA, formula.name)
                return slopes
            first = first or slopes
        limit = FORMATS[self.base.coarsest].limit
        wrong = [each for each in first if each.verdict.fault]
        if not any(
            e.verdict.overall > limit or e.verdict.fault is not FaultKind.OFF for e in wrong
        ):
            return []
        truer = {each.name: each.comparison.right.to(kernel.call.device) for each in wrong}
        if pipeline.has_fault(self._slopes(truer)) or self._is_clipped():
            return []
        self._result.evidence = Evidence(Basis.FORMULA, self._formulas[0].name)
        return first

    def _slopes(self, gradients: Named | None = None) -> Verdicts:
        probe = Derivative(self._kernel, self.base, self._runs.jittered(0))
        claims = self._runs.own(self.base.results) if gradients is None else gradients
        return [probe.judge(name.removeprefix(GRADIENT), each) for name, each in claims.items()]

    def _scaled(self) -> Verdicts:
        """By a power of two, which changes no rounding unless a value leaves its range."""
        factor = -1 if self.base.coarsest == "float16" else -2
        given = {k: v * factor for k, v in self._kernel.tensors.items() if k.startswith(UPSTREAM)}
        results = self._runs.own(self._kernel.run(given).results)
        return self._runs.compared({name: each / factor for name, each in results.items()})

    def _is_clipped(self) -> bool:
        """It is right for a faint upstream gradient, and falls short for the program's."""
        upstream = {at: each * _FAINT for at, each in self._kernel.call.upstream.items()}
        faint = Examination(self._kernel.with_upstream(upstream))
        slopes = faint._slopes()
        if any(each.verdict.fault or each.unchecked for each in slopes):
            return False
        pairs = (
            (v / _FAINT, self.base.results[k])
            for k, v in self._runs.own(faint.base.results).items()
        )
        return all(own.norm() <= 1.01 * whole.norm() for whole, own in pairs)

    def _in_other_rows(self) -> Verdicts:
        rows = Rows(self._kernel, self.base, self._runs.agree)
        for new, old in unless_refused(lambda: list(rows.rearranged())) or ():
            found = self._runs.compared(new, old)
            if pipeline.has_fault(found) and rows.are_independent():
                return found
        return []

    def _in_other_configurations(self) -> Verdicts:
        """Another run of the program may time them otherwise, and pick any."""
        count, began = self.base.configurations, time.monotonic()
        choices = dict.fromkeys([count - 1, *range(count)]) if count > 1 else {}
        for tried, choice in enumerate(list(choices)[:_MOST_CONFIGURATIONS]):
            if self.base.has_drawn or (tried > 1 and time.monotonic() - began > _CONFIGURATIONS_S):
                break
            run = unless_refused(functools.partial(self._kernel.run, choice=choice))
            results = run.results if run else {}
            kept = {k: v for k, v in results.items() if k not in self._result.unwritten}
            if pipeline.has_fault(found := self._runs.compared(kept)):
                return found
        return []


def made_up_upstream(run: Run, draw: Upstream | None = None) -> dict[int, torch.Tensor]:
    """`draw` may answer None, for a result that is to have no gradient."""
    outputs = floats_in(run.results)
    drawn = draw or (lambda at, result: Make(seed=at).cotangent(result))
    found = {at: drawn(at, outputs[at]) for at in run.differentiable}
    return {at: each for at, each in found.items() if each is not None}


def smooth_in(result: Result, names: Sequence[str]) -> tuple[str, ...]:
    """The arguments with which most of a result moves, as a rounded value or an index does not."""
    kernel, found = result.kernel, []
    for name in names:
        x = kernel.tensors[name]
        moved = kernel.run({name: derivative.nudged(x)}).results
        for key, each in moved.items():
            old = result.base.results[key]
            is_new = key != name or not storages.is_equal(old, x)
            if (
                each.is_floating_point()
                and is_new
                and (each != old).sum() > old.count_nonzero() / 2
            ):
                found.append(name)
    return tuple(dict.fromkeys(found))


def _is_gap(why: Unchecked) -> bool:
    return why.reason.is_gap


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
