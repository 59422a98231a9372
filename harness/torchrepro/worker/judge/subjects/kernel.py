"""A custom kernel's results, held against another run of it or against a plain function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.judge.references.reference import Reference
from torchrepro.worker.judge.subject import Budget, Named, Outputs, Perturbation
from torchrepro.worker.judge.subjects.function import FunctionRun, FunctionSubject
from torchrepro.worker.judge.subjects.meeting import MeetingSubject


class TwoRunsSubject(MeetingSubject):
    """One result of two runs that must agree. Rounding is measured on the kernel itself."""

    def __init__(
        self,
        name: str,
        new: torch.Tensor,
        old: torch.Tensor,
        coarsest: str,
        jittered: Callable[[], Sequence[torch.Tensor]],
    ) -> None:
        """`jittered` gives `old` again, from inputs that are moved by a rounding."""
        super().__init__(name, new, old, coarsest)
        self._lanes = functools.cache(
            lambda: [MeetingSubject(name, new, old, coarsest, again=each) for each in jittered()]
        )

    def perturbed(self, perturbation: Perturbation) -> Reference:
        runs = [each.perturbed(perturbation).outputs[self._name] for each in self._lanes()]
        lanes = tuple(lane for each in runs for lane in each.lanes)
        return Reference({self._name: replace(self._want, lanes=lanes)})


class PlainSubject(FunctionSubject):
    """Rounding is simulated on the plain function's operators, as for a compiled graph."""

    def __init__(self, plain: FunctionCall, got: Named, *, is_opaque: bool) -> None:
        super().__init__(FunctionRun(plain, got, {}), Budget())
        self.kernels = replace(self.kernels, matrices="float32", approximates_gates=False)
        if is_opaque and self.kernels.device == "cuda":
            self.kernels = replace(self.kernels, matrices="tf32")

    def quick_reference(self) -> tuple[Outputs, Reference] | None:
        """A fused kernel rounds in its own order, and has its own elementary functions."""
        found = super().quick_reference()
        self.extra = replace(self.extra, is_slow_to_measure=True)
        return found

    def may_have(self, name: str, dtype: torch.dtype, right: Reference) -> bool:
        """A kernel chooses the types of its results, as a loss that stays in float32 does."""
        return dtype.is_floating_point == right.outputs[name].values.is_floating_point()

    def broken_relations(self) -> list[OutputVerdict]:
        return []
