"""From a step's outputs to its verdict, ruling out the innocent causes before `wrong`."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field, replace

from torchrepro.protocol import Phase, Reporter
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.subject import Subject, host_turn, snapshot
from torchrepro.worker.judge import reference, rounding, ties, verdict
from torchrepro.worker.judge.verdict import Finding, Outputs

_MOST_ELEMENTS_RERUN = 1 << 27
_FEW_ELEMENTS = 4
_MOST_MAGNIFIED = 20


@dataclass
class Check:
    reporter: Reporter
    subject: Subject
    outputs: Outputs
    precision: str
    notes: list[str] = field(default_factory=list)
    complete: bool = True
    """Whether every output's values were compared with something that could show a fault."""
    _choices: ties.Choices = field(default_factory=list)

    def run(self, stem: str) -> list[Finding]:
        reference.keep_freed_memory()  # Only now: the step was timed on the usual allocator.
        right = reference.shared(self.reporter, self.subject, stem)
        if right.outputs.keys() != self.outputs.keys():
            raise CaseError(
                f"the step returns {sorted(self.outputs)}, its reference {sorted(right.outputs)}"
            )
        findings = self._judge(self.outputs, right.outputs)
        self._note_weak_outputs(right.outputs)
        small = sum(each.numel() for each in self.outputs.values()) <= _MOST_ELEMENTS_RERUN
        if _only_drift(findings) and small and not right.drew_randomness:
            findings, replayed = self._with_ties_replayed(findings, right.outputs)
            if _only_drift(findings) and self.precision in rounding.BITS:
                findings = self._with_rounding_allowed(findings, replayed)
        if _only_drift(findings) and small:
            findings = self._with_chance_zeros_allowed(findings, right.outputs)
        if _only_drift(findings) and (small or right.drew_randomness):
            findings = self._without_random_outputs(findings, right)
        return findings

    def _judge(self, actual: Outputs, expected: Outputs) -> list[Finding]:
        on_gpu = any(each.is_cuda for each in (*actual.values(), *expected.values()))
        self.reporter.enter(Phase.VERDICT, "cuda" if on_gpu else host_turn(self.subject.device))
        own = {name: each.limit for name, each in self.subject.options.tolerance.items()}
        return verdict.judge(actual, expected, verdict.LIMITS[self.precision], own)

    def _note_weak_outputs(self, right: Outputs) -> None:
        if callable(self.subject.options.reference):
            return
        narrow = [n for n, t in right.items() if t.is_floating_point() and t.element_size() < 8]
        if narrow:
            self._leave_unchecked(narrow, "not float64 in the reference; build inputs with make")
        with_nan = [name for name, tensor in right.items() if verdict.has_nan(tensor)]
        if with_nan:
            self._leave_unchecked(with_nan, "NaN in float64 too; give formulas as reference=")

    def _leave_unchecked(self, names: list[str], why: str) -> None:
        self.complete = False
        shown = ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")
        self.notes.append(f"{shown}: {why}")

    def _replayer(self) -> ties.Replayer:
        return ties.Replayer(self._choices, verdict.WORST_FACTOR * verdict.LIMITS[self.precision])

    def _with_ties_replayed(
        self, findings: list[Finding], plain: Outputs
    ) -> tuple[list[Finding], Outputs]:
        """The new findings, and the reference that they are against."""
        again = self._record_choices()
        if not self._choices:
            return findings, plain
        replayer = self._replayer()
        replayed = reference.compute(self.reporter, self.subject, replayer).outputs
        if not replayer.flipped:
            return findings, plain
        self.notes.append("ties in ReLU or max-pool were replayed in the reference")
        findings = self._judge(self.outputs, replayed)
        if not _only_drift(findings):
            return findings, replayed
        second = self._judge(again, replayed)
        if any(each.fault for each in second):
            return findings, replayed
        # The step does not repeat itself (atomics), so its first call broke the ties in a third
        # way. That call may be off by as much as ties are seen to matter, and no more.
        effect = self._judge(plain, replayed)
        explained = all(
            not mine.fault or (mine.overall <= 3 * tie.overall and mine.worst <= 3 * tie.worst)
            for mine, tie in zip(findings, effect)
        )
        return second if explained else findings, replayed

    def _record_choices(self) -> Outputs:
        """The step runs again for this: recording its first call could change its path."""
        self.reporter.enter(Phase.VERDICT, self.subject.device)
        try:
            step = self.subject.set_up(self.subject.make())
            recorder = ties.ChoiceRecorder()
            with recorder:
                returned = step()
            outputs = snapshot(returned)
        except Exception:  # It cannot be recorded, as under vmap, so the verdict stands.
            return {}
        self._choices = recorder.choices
        return outputs

    def _with_rounding_allowed(self, findings: list[Finding], right: Outputs) -> list[Finding]:
        try:
            modes = (self._replayer(), rounding.Rounder(self.precision))
            rounded = reference.compute(self.reporter, self.subject, *modes).outputs
        except Exception:  # Likewise.
            return findings
        honest = {each.name: each for each in self._judge(rounded, right)}
        allowed = [
            rounding.excused(each, honest[each.name], right[each.name].numel()) for each in findings
        ]
        if allowed != findings:
            self.notes.append(
                f"limits follow how much the step amplifies {self.precision} rounding"
            )
        return allowed

    def _with_chance_zeros_allowed(self, findings: list[Finding], right: Outputs) -> list[Finding]:
        """A lone sum can cancel to near zero by luck, which magnifies its relative error."""
        faults = [each for each in findings if each.fault]
        if any(
            right[each.name].numel() > _FEW_ELEMENTS
            or not 0 < each.overall <= _MOST_MAGNIFIED * each.limit
            for each in faults
        ):
            return findings
        subjects = (replace(self.subject, seed=self.subject.seed + step) for step in (1, 2, 3))
        others = [reference.compute(self.reporter, each).outputs for each in subjects]
        allowed = {}
        for each in faults:
            usual = statistics.median(verdict.rms(other[each.name]) for other in others)
            limit = each.limit * usual / (verdict.rms(right[each.name]) or math.inf)
            if each.overall > limit:
                return findings
            allowed[each.name] = replace(each, limit=limit, fault=None, detail=None)
        self.notes.append(f"{', '.join(allowed)}: near zero by chance, so judged at its usual size")
        return [allowed.get(each.name, each) for each in findings]

    def _without_random_outputs(
        self, findings: list[Finding], right: reference.Reference
    ) -> list[Finding]:
        other = reference.compute(self.reporter, self.subject, reseed=True).outputs
        unsteady = {each.name for each in self._judge(other, right.outputs) if each.fault}
        random = [each.name for each in findings if each.fault and each.name in unsteady]
        if not random:
            return findings
        if not right.drew_randomness and all(e.name in random for e in findings if e.fault):
            raise CaseError(
                f"{random[0]} changes from one float64 run to the next, though the step draws "
                "nothing from torch's generator; take its inputs from make"
            )
        self._leave_unchecked(random, "random, so only shape, NaN and Inf were checked")
        return [each for each in findings if each.name not in random]


def _only_drift(findings: list[Finding]) -> bool:
    faults = [each for each in findings if each.fault]
    return bool(faults) and all(each.is_drift for each in faults)
