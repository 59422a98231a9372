"""From a subject to a verdict on each of its outputs: right, wrong, or unchecked with a reason.

What the subject owes is checked first. The quick pass then settles most outputs. Only those that
it leaves open have their allowance measured, and only what is still wrong meets the waivers.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.judge import later_calls, waivers
from torchrepro.worker.judge.compare import allowance, magnitudes, precision, verdict
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict, broken
from torchrepro.worker.judge.compare.verdict import Comparison, Verdict
from torchrepro.worker.judge.measurements import Measurements
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.subject import GRADIENT, NoiseModel, Outputs, Subject
from torchrepro.worker.judge.tolerances import SMALL_WORK, TolerancePolicy

Verdicts = dict[str, OutputVerdict]

_STRONGER = 5.0
"""Such noise reaches about as far as an element's allowance does."""


def judge(subject: Subject) -> list[OutputVerdict]:
    found = quick_pass(subject)
    if found is None or has_fault(found):
        got, right = subject.reference()
        found = list(Examination(subject, got, right).run().values())
    return found if has_fault(found) else subject.broken_relations() or found


def quick_pass(subject: Subject) -> list[OutputVerdict] | None:
    """Against the subject's cheap reference, if it has one. A fault here is only a suspicion."""
    if (pair := subject.quick_reference()) is None:
        return None
    got, right = pair
    found = _debts(subject, got, right)
    for name in right.outputs.keys() - found.keys():
        own, want = got[name].values, right.outputs[name].values
        if own.shape == want.shape and torch.equal(own, want.to(own)):
            found[name] = OutputVerdict(name, Comparison(own, want, None), Verdict(), 0.0)
    left = {name: each for name, each in right.outputs.items() if name not in found}
    policy = TolerancePolicy(subject, got, replace(right, outputs=left))
    found.update({name: policy.quick(name, got[name], want) for name, want in left.items()})
    return [found[name] for name in right.outputs]


def has_fault(found: list[OutputVerdict]) -> bool:
    return any(each.verdict.fault for each in found)


def _debts(subject: Subject, got: Outputs, right: Reference) -> Verdicts:
    """The outputs that are missing or have the wrong dtype. A missing gradient is set to zero."""
    found = {}
    for name, want in right.outputs.items():
        if name not in got and (name.startswith(GRADIENT) or not want.values.numel()):
            got[name] = Output(torch.zeros_like(want.values), want.dtype or want.values.dtype)
        elif name not in got:
            detail = f"no tensor, expected shape {tuple(want.values.shape)}"
            found[name] = broken(name, FaultKind.SHAPE, detail)
        elif not _has_dtype(got[name], want) and not subject.may_have(name, got[name].dtype, right):
            own, owed = map(
                precision.dtype_name, (got[name].dtype, want.dtype or want.values.dtype)
            )
            found[name] = broken(name, FaultKind.DTYPE, f"{own}, expected {owed}")
    return found


def _has_dtype(got: Output, want: RightValues) -> bool:
    """A reference that ran on float64 copies shows only whether an output is floating-point."""
    if want.dtype is None:
        is_float = want.values.is_floating_point()
        return got.dtype == want.values.dtype or is_float == precision.is_float(got.dtype)
    return got.dtype == want.dtype


class Examination:
    """The stages that follow a full reference. Each looks again at the outputs that are open."""

    def __init__(
        self, subject: Subject, got: Outputs, right: Reference, runs: Measurements | None = None
    ) -> None:
        self._subject, self._got, self._right = subject, dict(got), right
        self.runs = runs or Measurements(subject, right)
        self.policy = TolerancePolicy(subject, got, right)
        self.measured: Reference | None = None
        self._found: Verdicts = {}
        self._lanes = 1
        self._is_trusted = False

    def run(self) -> Verdicts:
        debts = _debts(self._subject, self._got, self._right)
        for name, want in self._right.outputs.items():
            self._found[name] = debts.get(name) or self.policy.quick(name, self._got[name], want)
        stages = (
            self._replay_ties,
            self._measure,
            self._measure_jumps,
            self._doubt_the_replay,
            self._measure_own_operators,
        )
        for stage in stages if self._right.is_shadowed else ():
            if self._open:
                stage()
        if self.measured:
            self._tighten(self.measured)
        self._waive()
        return self._found

    @property
    def _open(self) -> list[str]:
        """The outputs whose fault could still be put down to rounding."""
        kinds = [FaultKind.OFF, FaultKind.DIFFERS]
        kinds += [FaultKind.NAN, FaultKind.INF] if self._right.work <= SMALL_WORK else []
        faulty = (name for name, each in self._found.items() if each.verdict.fault in kinds)
        return [name for name in faulty if not self.policy.is_strict(name)]

    def _replayed(self, lanes: int, is_trusted: bool, strength: float = 1.0) -> Reference | None:
        """A choice can guard a pole, as `x == 0` does a division by `x`.

        Where rounding kept only the subject off the pole, its choice would send the reference in.
        """
        found = self.runs.replayed(lanes, is_trusted, strength)
        if found is None or not self._right.has_choices:
            return found
        outputs = dict(found.outputs)
        for name in outputs.keys() & self._got.keys():
            want, plain, got = outputs[name], self._right.outputs[name], self._got[name]
            is_alike = want.values.shape == plain.values.shape == got.values.shape
            if is_alike and not magnitudes.is_finite(want.values):
                is_lost = ~want.values.isfinite() & got.values.isfinite().to(want.values.device)
                values = torch.where(is_lost, plain.values.to(want.values), want.values)
                outputs[name] = replace(want, values=values)
        return replace(found, outputs=outputs)

    def _replay_ties(self) -> None:
        """In a large step near ties are the likely cause, and cost far less than a measurement."""
        right = self._right
        self._is_trusted = self._repeats_itself(right)
        is_wide = self.policy.coarsest in ("float32", "float64")
        if right.work > SMALL_WORK and right.has_choices and is_wide:
            replayed = self._replayed(1, self._is_trusted) or right
            for name in self._open:
                self._found[name] = self.policy.quick(name, self._got[name], replayed.outputs[name])

    def _measure(self) -> None:
        for lanes in self.runs.lane_counts():
            needs_a_run = lanes > 1 or self._right.has_choices
            measured = self._replayed(lanes, self._is_trusted) if needs_a_run else self._right
            if measured is None:
                return
            self.measured, self._lanes = measured, lanes
            for name in self._open:
                want = measured.outputs[name]
                self._found[name] = self.policy.measured(name, self._got[name], want)
            # More lanes are for what is left at the edge of its allowance, not for a plain fault.
            left = [self._found[name].verdict for name in self._open]
            if not left or any(each.is_plainly_off for each in left):
                return

    def _measure_jumps(self) -> None:
        """Beside a kink or a pole an element's error is not in proportion to the noise.

        So where an output is right as a whole, stronger noise shows how far each element can go.
        """
        found = [self._found[name] for name in self._open]
        strays = [e for e in found if e.verdict.is_right_as_a_whole and e.comparison.allowance]
        if not strays or self._lanes == 1 or self._subject.noise_model is NoiseModel.ONE_RUN:
            return
        far = self._replayed(self._lanes, self._is_trusted, _STRONGER)
        for each in strays:
            want, usual = far and far.outputs[each.name], each.comparison.allowance
            if want and usual and want.values.shape == each.comparison.got.shape:
                wider = allowance.stretched(usual, want.values, want.lanes)
                again = verdict.judge(replace(each.comparison, allowance=wider))
                self._found[each.name] = each if again.fault else replace(each, verdict=again)

    def _doubt_the_replay(self) -> None:
        """One tie that fell otherwise in the recorded run shows only once the rest are replayed."""
        if self._is_trusted and self.measured and not self._repeats_itself(self.measured):
            self.measured = self._replayed(self._lanes, False) or self.measured

    def _measure_own_operators(self) -> None:
        """A formula can be exact where the subject's operators round, so their noise is added.

        That noise may be the very fault that the formula is there to show, so the fixed limit must
        be met too.
        """
        if not self.measured or self._subject.noise_model is not NoiseModel.FORMULA:
            return
        unseen = self.policy.unseen_formats(self.measured)
        for name in self._open:
            got, want = self._got[name], self.measured.outputs[name]
            if self.policy.fixed(name, got, want, unseen).verdict.fault:
                continue
            noisy = self.runs.own(self._lanes)
            own = noisy and noisy.outputs.get(name)
            if own and own.lanes and own.values.shape == want.values.shape:
                moved = zip(want.lanes or [want.values] * len(own.lanes), own.lanes)
                lanes = tuple(lane + (other - own.values).to(lane) for lane, other in moved)
                found = self.policy.measured(name, got, replace(want, lanes=lanes))
                self._found[name] = self._found[name] if found.verdict.fault else found

    def _tighten(self, measured: Reference) -> None:
        """Where the measured allowance is too wide to prove anything, the fixed limit may do."""
        for name, found in self._found.items():
            want = measured.outputs[name]
            if found.unchecked and not (want.lineage.is_random or want.lineage.doubts):
                unseen = self.policy.unseen_formats(measured)
                strict = self.policy.fixed(name, self._got[name], want, unseen)
                is_formula = self._subject.noise_model is NoiseModel.FORMULA
                # A formula's wide allowance shows that it is badly conditioned, not the subject.
                if is_formula or not (strict.verdict.fault or strict.unchecked):
                    self._found[name] = strict

    def _waive(self) -> None:
        right = self.measured or self._right
        for name, found in self._found.items():
            if found.verdict.fault and found.detail is None and not self.policy.is_strict(name):
                self._found[name] = waivers.applied(
                    waivers.Evidence(found, self._subject, self._got, right, self.policy, self.runs)
                )

    def _repeats_itself(self, right: Reference) -> bool:
        """Whether the recorded run had the errors of the judged one, and so made its choices."""
        again = self._subject.rerun.outputs if self._right.has_choices else None
        for name in self._open:
            if again is None or name not in again:
                return False
            first, second = self._got[name].values, again[name].values
            if first.shape != second.shape or not first.is_floating_point():
                if later_calls.difference(first, second):
                    return False
                continue
            error = first - right.outputs[name].values.to(first.device)
            # One tie that fell otherwise moves few elements, which only the largest gap shows.
            for size in (magnitudes.rms, _largest):
                if size(first - second) > size(error) / 2:
                    return False
        return True


def _largest(values: torch.Tensor) -> float:
    return float(magnitudes.finite_size(values).max()) if values.numel() else 0.0
