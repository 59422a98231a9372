"""One tensor at a point that two runs reach. The trusted run's values stand in for a reference."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision
from torchrepro.worker.judge.noise.shadows import Lineage
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.subject import (
    ExtraRoundoff,
    NoiseModel,
    Outputs,
    Perturbation,
    Subject,
    as_output,
)
from torchrepro.worker.tensors.plain import as_real


class MeetingSubject(Subject):
    kernels = KernelPrecision()
    noise_model = NoiseModel.ONE_RUN

    def __init__(
        self,
        name: str,
        new: torch.Tensor,
        old: torch.Tensor,
        coarsest: str,
        *,
        before: torch.Tensor | None = None,
        again: torch.Tensor | None = None,
    ) -> None:
        """An update began from `before`. `again` is the trusted run's, with simulated rounding."""
        is_float = precision.is_float(new.dtype) or precision.is_float(old.dtype)
        got = as_output(new, new.device)
        self._got = {name: replace(got, values=_comparable(got.values, is_float, widens=False))}
        self._name, self._again = name, again
        if again is None:  # Both runs round, and a measurement takes a run of the whole program.
            self.extra = ExtraRoundoff(narrow=2, is_slow_to_measure=True)
        self._coarsest = coarsest
        if precision.is_float(old.dtype):
            self._coarsest = precision.coarsest([coarsest, precision.of_dtype(old.dtype)])
        self._want = RightValues(
            _comparable(old, is_float),
            old.dtype,
            Lineage(frozenset([self._coarsest])),
            None if before is None else _comparable(before, is_float),
        )

    def reference(self) -> tuple[Outputs, Reference]:
        return self._got, Reference({self._name: self._want})

    def quick_reference(self) -> tuple[Outputs, Reference]:
        return self.reference()

    def perturbed(self, perturbation: Perturbation) -> Reference:
        """A run in a real dtype often rounds back to the same value, which measures nothing."""
        right = self._want.values
        if self._again is None or not right.is_floating_point():
            return self.reference()[1]
        lane = _comparable(self._again, True)
        sizes = magnitudes.finite_size(right) + magnitudes.typical(right)
        least = sizes * (FORMATS[self._coarsest].roundoff / 4)
        signs = torch.arange(right.numel(), device=right.device).view(right.shape) % 2 * 2 - 1
        lane = torch.where((lane - right).abs() < least, right + least * signs, lane)
        return Reference({self._name: replace(self._want, lanes=(lane,))})

    def may_have(self, name: str, dtype: torch.dtype, right: Reference) -> bool:
        """Releases differ in their types. Only a narrower one changes a program's numbers."""
        old = self._want.dtype
        return not (old and precision.is_narrower(dtype, old))


def quick_verdict(
    new: torch.Tensor, old: torch.Tensor, coarsest: str, before: torch.Tensor | None = None
) -> OutputVerdict:
    """It has a fault unless rounding plainly explains the difference."""
    found = pipeline.quick_pass(MeetingSubject("", new, old, coarsest, before=before))
    assert found
    return found[0]


def measured_verdict(
    name: str, new: torch.Tensor, old: torch.Tensor, again: torch.Tensor, coarsest: str
) -> OutputVerdict | None:
    """None if the trusted run does not repeat itself here, so that nothing can be compared."""
    if again.shape != old.shape:
        return None
    if not precision.is_float(old.dtype) and not torch.equal(again, old.to(again)):
        return None
    subject = MeetingSubject(name, new, old, coarsest, again=again)
    return pipeline.Examination(subject, *subject.reference()).run()[name]


def _comparable(tensor: torch.Tensor, is_float: bool, *, widens: bool = True) -> torch.Tensor:
    real = as_real(tensor)
    if not is_float:
        return real.long()
    return real.double() if widens or not real.is_floating_point() else real
