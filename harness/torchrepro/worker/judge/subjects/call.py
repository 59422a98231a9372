"""What the calls of an operator and of a function share: how their references are run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.operators.formats import HALVES
from torchrepro.shared.operators.traits import Family, Kind, Traits
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.noise import perturbed_runs, rounding
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision
from torchrepro.worker.judge.noise.perturbed_runs import PerturbedRuns
from torchrepro.worker.judge.noise.shadows import MATRIX, Lineage, Shadows
from torchrepro.worker.judge.oracles import formulas, replaced_kernels
from torchrepro.worker.judge.oracles.cross_checks import CrossChecks
from torchrepro.worker.judge.references import placing, reference
from torchrepro.worker.judge.references.evaluation import MOST_CALLS, Evaluation
from torchrepro.worker.judge.references.reference import Reference
from torchrepro.worker.judge.subject import Budget, ExtraRoundoff, Named, Perturbation, Subject
from torchrepro.worker.tensors.plain import as_real
from torchrepro.worker.tensors.trees import tensors_in

_MOST_CALLS_OF_A_NARROW_RNN = 2_000
"""In 16 bits even a sound one needs measuring, which takes minutes if it is long."""
_MOST_WIDE_ROUNDINGS, _MOST_NARROW_ROUNDINGS = 32.0, 2.0
"""The errors of a chain of operators seldom add up to more. If they do, they are measured."""
_ROUNDINGS_OF_A_FORMULA = 3.0
"""Fused attention rounds its weights, their gradient and its row sums."""
_EXACT = (Kind.CONSTANT, Kind.CAST, Kind.MOVE)


class CallSubject(Subject):
    def __init__(
        self, device: torch.device, place: torch.device, budget: Budget, *, is_recurrent: bool
    ) -> None:
        """The call ran on `device`, and its float64 values live in `place`."""
        self.kernels = placing.kernel_precision(device, is_recurrent=is_recurrent)
        self.operators: set[Traits] = set()
        self.drawn = budget.drawn
        self._place, self._budget = place, budget
        self._most_calls = MOST_CALLS

    def _set_up(self) -> tuple[list[torch.Tensor], Callable[[], Named]]:
        """New copies of the inputs, and a function that runs the call on them."""
        raise NotImplementedError

    @functools.cached_property
    def _spare_bytes(self) -> int:
        return placing.spare_bytes(self._place)

    @property
    def most_bytes(self) -> int:
        return min(super().most_bytes, self._spare_bytes // 4)

    def _limit_an_rnn(self, results: Collection[torch.Tensor]) -> None:
        is_narrow = any(precision.dtype_name(each.dtype) in HALVES for each in results)
        if is_narrow and not self._budget.is_ample:
            self._most_calls = _MOST_CALLS_OF_A_NARROW_RNN

    def perturbed(self, perturbation: Perturbation) -> Reference:
        shadows, lanes = Shadows(str(self._place)), perturbation.lanes
        runs = PerturbedRuns(
            shadows,
            replace(self.kernels, overflows=perturbation.overflows),
            CrossChecks(self.kernels.device == "cuda"),
            lanes,
            perturbation.strength,
            perturbation.replayer,
        )
        evaluation = _BoundedEvaluation(
            runs, self._spare_bytes // (3 * lanes), self._most_calls, self.operators
        )
        inputs, step = self._set_up()
        for each in inputs:
            if precision.is_float(each.dtype):
                shadows.extend(each, Lineage(inputs=frozenset([precision.of_dtype(each.dtype)])))
        shadows.in_step = True
        with flags.plain_kernels(), evaluation.running():
            named = step()
        return reference.collected(evaluation, named, as_real)


class WideRun(DispatchMode):
    """Follows a plain run on float64 copies, which is the quick pass's reference."""

    def __init__(self, kernels: KernelPrecision) -> None:
        super().__init__()
        self.is_fit = True
        """Whether every operator gave float64 values that no cross-check disputes."""
        self.explains_nan = True
        self.calls_a_replaced_kernel = False
        self.work = 0
        self._kernels = kernels
        self._cross_checks = CrossChecks(kernels.device == "cuda")
        self._families: set[str] = set()
        self._roundings: list[float] = []
        self.has_formula = self._cancels = False

    def handle(self, call: OpCall) -> Any:
        return self.run(call, OpCall.run)

    def run(self, call: OpCall, kernel: Callable[[OpCall], Any]) -> Any:
        formula = formulas.of(call)
        self.explains_nan = self.explains_nan and _follows_ieee(call)
        returned = (formula or kernel)(call)
        results = [*tensors_in(returned), *([] if tensors_in(returned) else call.written)]
        if call.kind is Kind.CONSTANT or not results:
            return returned
        self.work += perturbed_runs.work_of(call, results)
        if call.kind not in _EXACT:
            self._roundings.append(rounding.of_long_sums(call, results, self._kernels))
        if family := MATRIX if call.traits.is_cudnn_rnn else rounding.product_family(call):
            self._families.add(family)
        if call.traits.family in (Family.ATTENTION, Family.SOFTMAX):
            self._cancels |= call.traits.is_backward
        if formula:
            self.has_formula = True
            self.calls_a_replaced_kernel |= replaced_kernels.any_is_replaced()
        elif replaced_kernels.is_replaced(call):
            self.calls_a_replaced_kernel = True
        elif call.kind is Kind.RANDOM or self._cross_checks.consult(call, returned):
            self.is_fit = False
        if not formula and call.kind is not Kind.MOVE:  # What it moves may be narrow constants.
            self.is_fit &= all(each.dtype == precision.widest(each.dtype) for each in results)
        return returned

    def extra(self, *, is_recurrent: bool = False) -> ExtraRoundoff:
        """A function of one operator gets just what that operator gets alone."""
        further = max(len(self._roundings) - 1, 0)
        chain = min(sum(self._roundings) + 2 * further, _MOST_WIDE_ROUNDINGS)
        narrow = min(further, _MOST_NARROW_ROUNDINGS)
        return ExtraRoundoff(
            max([chain, *self._roundings]),
            _ROUNDINGS_OF_A_FORMULA if self.has_formula else narrow,
            self.has_formula or is_recurrent,
            self._cancels,
        )

    def product_formats(self) -> frozenset[str]:
        """In which it would have multiplied float32 values."""
        if not self._families:
            return frozenset()
        gates = [MATRIX] if self._kernels.approximates_gates else []
        return frozenset([*self._families, *gates, flags.matmul_format(self._kernels.device)])


class ByFormulas(DispatchMode):
    """For a float64 run of operators that have no float64 form."""

    def handle(self, call: OpCall) -> Any:
        return (formulas.of(call) or OpCall.run)(call)


def _follows_ieee(call: OpCall) -> bool:
    """Some elementary functions are formulas, which may multiply an infinity by zero."""
    if call.kind is Kind.FUNCTION:
        return all(not e.is_complex() and magnitudes.is_finite(e) for e in call.floats)
    return call.kind in _EXACT or (
        call.kind is Kind.BASIC and not any(map(torch.is_complex, call.floats))
    )


class _BoundedEvaluation(Evaluation):
    """Gives up before it has taken the memory that the program will need."""

    def __init__(
        self, runs: PerturbedRuns, bytes_per_lane: int, most_calls: int, seen: set[Traits]
    ) -> None:
        super().__init__(runs, is_off_device=False, most_calls=most_calls)
        self._most_bytes, self._seen = bytes_per_lane, seen

    def handle(self, call: OpCall) -> Any:
        self._seen.add(call.traits)
        elements = sum(each.numel() for each in call.tensors)
        if call.traits.family is Family.MATRIX:
            with contextlib.suppress(IndexError):
                elements += call.tensors[-2].shape[:-1].numel() * call.tensors[-1].shape[-1]
        if 8 * elements + self.shadows.peak_bytes // self.runs.count > self._most_bytes:
            raise placing.TooLarge
        return super().handle(call)


def is_no_narrower(dtype: torch.dtype, than: torch.dtype | None) -> bool:
    """For a result whose dtype no meta kernel states. A wider one earns no looser limit."""
    is_alike = than is not None and precision.is_float(dtype) == precision.is_float(than)
    return is_alike and not (than and precision.is_narrower(dtype, than))


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
