"""From outputs to their findings, running the reference again only as far as needed."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from torchrepro.shared.protocol import FaultKind
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.judge import later_calls
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.noise.choices import ChoiceReplayer, Choices
from torchrepro.worker.judge.references.reference import Reference
from torchrepro.worker.judge.standards import Standards

# In the units of `PerturbedRuns.work`.
SMALL_WORK = 3_000_000
_MOST_WORK_FOR_MANY_AT_ONCE = 600_000
_MOST_WORK_IN_MANY_LANES = 200_000_000
_MOST_BYTES_IN_LANES = 6 << 30
_MANY_LANES, _FEW_LANES = 13, 4
_STRETCH = 5.0

Findings = dict[str, Finding]


@dataclass(frozen=True)
class Rerun:
    """The cell, run once more under a recorder. Watching its first call could change its path."""

    choices: Choices
    outputs: dict[str, Output] | None = None


class Examination:
    """A subclass says how its subject, a case's step or a single call, is run again."""

    right: Reference
    _standards: Standards

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.precision: str | None = None
        self._most_bytes = _MOST_BYTES_IN_LANES
        self._runs: dict[tuple[int, float, bool | None], Reference | None] = {}

    def _measure(self, lanes: int, strength: float, replayer: ChoiceReplayer | None) -> Reference:
        raise NotImplementedError

    def _run_again(self) -> Rerun:
        raise NotImplementedError

    @property
    def _is_formula(self) -> bool:
        raise NotImplementedError

    def _refuse_an_unsteady_reference(self, findings: Findings, again: Reference | None) -> None:
        """Raises if the reference differs from one run to the next."""

    def _first_look(self, name: str, got: Output, *, is_small: bool) -> Finding:
        return self._standards.first_look(name, got, self.right, is_small=is_small)

    @functools.cached_property
    def _rerun(self) -> Rerun:
        return self._run_again()

    def judge(self, got: dict[str, Output]) -> Findings:
        """Of one call's outputs. `right` and `_standards` must be set."""
        standards, right = self._standards, self.right
        is_small = right.work <= SMALL_WORK
        findings = {name: self._first_look(name, got[name], is_small=is_small) for name in got}
        if not right.is_shadowed or not self._open(findings):
            return findings
        is_trusted = self._repeats_itself(got, self._open(findings), right)
        if not is_small and right.has_choices and self.precision in ("float32", "float64"):
            # Near ties are the likely cause, and replaying them costs far less than measuring.
            replayed = self._again(1, 1.0, is_trusted) or right
            for name in self._open(findings):
                findings[name] = standards.first_look(name, got[name], replayed, is_small=False)
            if not self._open(findings):
                return findings
        measured, lanes = None, 1
        for lanes in self._lane_counts():
            if lanes > 1 or right.has_choices:
                measured = self._again(lanes, 1.0, is_trusted) or measured
            for name in self._open(findings):
                findings[name] = standards.by_measure(name, got[name], measured or right)
            # More lanes are for what is left at the edge of its allowance, not for a plain fault.
            left = [findings[name].verdict for name in self._open(findings)]
            if not left or any(each.is_plainly_off for each in left):
                break
        strays = [n for n in self._open(findings) if findings[n].verdict.used_as_a_whole <= 1]
        strays = [n for n in strays if findings[n].comparison.allowance]
        if strays and measured and lanes > 1 and (far := self._again(lanes, _STRETCH, is_trusted)):
            for name in strays:
                findings[name] = standards.by_stretching(findings[name], got[name], far)
        # Beside the errors of all the ties that were replayed, one that was not may not have shown.
        left_off = self._open(findings)
        if is_trusted and measured and not self._repeats_itself(got, left_off, measured):
            measured = self._again(lanes, 1.0, False) or measured
        for name in self._open(findings) + [n for n, each in findings.items() if each.unchecked]:
            findings[name] = standards.last_word(
                findings[name], got[name], measured or right, is_formula=self._is_formula
            )
        tied = [n for n in self._open(findings) if measured and measured.outputs[n].lineage.ties]
        if tied and lanes > 1 and (free := self._again(lanes, 1.0, None)):
            for name in tied:
                findings[name] = standards.by_free_choices(findings[name], got[name], free)
        self._refuse_an_unsteady_reference(findings, measured)
        return findings

    def _open(self, findings: Findings) -> list[str]:
        """The outputs whose fault could still be put down to rounding."""
        kinds = [FaultKind.OFF, FaultKind.DIFFERS]
        kinds += [FaultKind.NAN, FaultKind.INF] if self.right.work <= SMALL_WORK else []
        return [
            name
            for name, each in findings.items()
            if each.verdict.fault in kinds and not self._standards.is_strict(name)
        ]

    def _lane_counts(self) -> list[int]:
        """How many lanes to measure with: at first, and then if that leaves a doubt."""
        work, most = self.right.work, self._most_bytes // max(self.right.peak_bytes, 1)
        if most < _FEW_LANES:
            return [1]
        if most < _MANY_LANES or work > _MOST_WORK_IN_MANY_LANES:
            return [_FEW_LANES]
        return [_MANY_LANES] if work <= _MOST_WORK_FOR_MANY_AT_ONCE else [_FEW_LANES, _MANY_LANES]

    def _again(self, lanes: int, strength: float, is_trusted: bool | None) -> Reference | None:
        """The reference with simulated rounding and the cell's choices, if it can be run so.

        With `is_trusted` None, each lane makes its own choices.
        """
        key = (lanes, strength, is_trusted)
        if key not in self._runs:
            replayer = None
            if self.right.has_choices and is_trusted is not None:
                replayer = ChoiceReplayer(self._rerun.choices, strength, is_trusted=is_trusted)
            self._runs[key] = None
            try:
                self._runs[key] = self._measure(lanes, strength, replayer)
            except Exception as error:
                why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                self.notes.append(f"the allowance could not be measured ({why})")
            note = "near ties were replayed in the reference"
            if replayer and replayer.has_changed_a_choice and note not in self.notes:
                self.notes.append(note)
        return self._runs[key]

    def _repeats_itself(self, got: dict[str, Output], names: list[str], right: Reference) -> bool:
        """Whether the recorded run had the errors of the judged one, and so made its choices."""
        again = self._rerun.outputs if self.right.has_choices else None
        if again is None or again.keys() != got.keys():
            return False
        for name in names:
            first, second = got[name].values, again[name].values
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
