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
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.compare.mismatch_report import broken
from torchrepro.worker.judge.function_call import Upstream, floats_in, upstream_for
from torchrepro.worker.judge.kernels import derivative, matching
from torchrepro.worker.judge.kernels.comparing import Runs, Verdicts
from torchrepro.worker.judge.kernels.gradients import Gradients
from torchrepro.worker.judge.kernels.kernel_call import KernelCall, Run
from torchrepro.worker.judge.kernels.rows import Rows
from torchrepro.worker.judge.kernels.sandbox import unless_refused
from torchrepro.worker.judge.kernels.well_known import Formula
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.tensors import storages

_MOST_CONFIGURATIONS, _CONFIGURATIONS_S = 24, 0.5
"""After the first two, no other is tried once this time is spent. Each may have to compile."""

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
        if differing := storages.unequal(self._runs.own(poisoned.results), base.results):
            again = kernel.run().results
            unsteady = storages.unequal(self._runs.own(again), base.results)
            if not all(again[name].is_floating_point() for name in unsteady):
                result.unchecked = Unchecked(Reason.OPEN_ORDER)  # As atomic counters leave it.
                return
            yield Relation.REPEAT, self._runs.compared(again, lanes=self._runs.steady_lanes)
        yield Relation.LAYOUT, layouts
        if differing and (lost := self._lost(poisoned.results)):
            beside = kernel.run(margins=True).results
            yield Relation.READS_OUTSIDE, self._runs.compared(beside)
            result.unwritten = lost
        yield Relation.ROWS, self._against_the_programs_own()
        if kernel.call.upstream and not self._reference:
            gradients = Gradients(kernel, base, self._formulas)
            for step in gradients.steps():
                result.evidence = gradients.evidence
                yield step
            result.evidence = gradients.evidence
        else:
            yield Relation.REFERENCE if self._reference else Relation.FORMULA, self._plain() or []
        yield Relation.ROWS, [] if result.unwritten else self._in_other_rows()
        yield Relation.CONFIGURATION, self._in_other_configurations()

    def _lost(self, poisoned: Named) -> dict[str, torch.Tensor]:
        """NaN may also vanish, as in a maximum, and leave a result that is only different."""
        found = {}
        for name, each in self._runs.own(poisoned).items():
            first = self.base.results[name]
            if each.shape == first.shape:
                is_lost = each.isnan() & ~first.isnan()
                is_same = self._runs.agree({name: torch.where(is_lost, first, each)}, {name: first})
                found[name] = is_lost if is_same else (each != first) & ~first.isnan()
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
        if not pipeline.has_fault(found):
            return found
        # A kernel may be written for the very layout that the program gives it.
        if kernel.call.upstream and not self._reference:
            held = Gradients(kernel, self.base, self._formulas).held_to_a_formula()
        else:
            held = self._plain() or []
        return [] if held and not pipeline.has_fault(held) else found

    def _plain(self) -> Verdicts | None:
        if self._reference:
            self._result.evidence = Evidence(Basis.REFERENCE, _name_of(self._reference))
            return matching.against_reference(self._kernel, self.base, self._reference)
        if (match := matching.find(self._kernel, self.base)) is None:
            return None
        self._result.formulas = match.formulas
        self._result.evidence = Evidence(Basis.FORMULA, match.formulas[0].name)
        return match.verdicts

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
            if (
                self._kernel.is_launch
            ):  # It may leave one sum for each block, for its caller to add.
                kept = {k: v for k, v in kept.items() if not self._has_the_same_total(k, v)}
            if pipeline.has_fault(found := self._runs.compared(kept)):
                return found
        return []

    def _has_the_same_total(self, name: str, new: torch.Tensor) -> bool:
        new, old = new.double(), self.base.results[name].double()
        most = FORMATS[self.base.coarsest].limit * old.norm()
        return bool(new.count_nonzero() != old.count_nonzero() and (new - old).sum().abs() <= most)


def made_up_upstream(run: Run, draw: Upstream | None = None) -> dict[int, torch.Tensor]:
    """`draw` may answer None, for a result that is to have no gradient."""
    outputs = floats_in(run.results)
    drawn = draw or upstream_for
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
