"""The full examination of one call, for when its results do not pass at first sight."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.operators.traits import Family
from torchrepro.shared.protocol import FaultKind
from torchrepro.worker.backend import flags
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.compare.verdict import Comparison, Verdict
from torchrepro.worker.judge.examination import Examination, Rerun
from torchrepro.worker.judge.noise.choices import ChoiceReplayer
from torchrepro.worker.judge.noise.perturbed_runs import PerturbedRuns
from torchrepro.worker.judge.noise.rounding import KernelPrecision
from torchrepro.worker.judge.noise.shadows import Lineage, Shadows
from torchrepro.worker.judge.oracles.cross_checks import CrossChecks
from torchrepro.worker.judge.references import placing, reference
from torchrepro.worker.judge.references.evaluation import MOST_CALLS, Evaluation
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.standards import Standards
from torchrepro.worker.tensors.plain import as_real

Named = Mapping[str, torch.Tensor]
OPTIONS = Options()
_MOST_CALLS_OF_A_NARROW_RNN = 2_000


@dataclass(frozen=True)
class Repeatable:
    set_up: Callable[[], tuple[list[torch.Tensor], Callable[[], Named]]]
    """Gives new copies of the inputs, and a function that runs the call on them."""
    rerun: Callable[[], Rerun]
    arithmetic: KernelPrecision
    device: torch.device
    """Where the float64 values live."""
    takes_another_way: bool = False
    knows_dtypes: bool = True
    """Whether the reference shows which dtype each result should have."""
    inputs: frozenset[str] = frozenset()
    """The results that are only inputs, unless the call or its reference changes them."""
    most_calls: int = MOST_CALLS
    is_owed: Callable[[str], bool] = lambda _: False
    """Whether the call must give that result of its reference. A missing gradient is zero."""

    def of_an_rnn(self, got: Named, *, is_patient: bool) -> Repeatable:
        """In 16 bits even a sound one needs measuring, which takes minutes if it is long."""
        is_narrow = any(each.dtype in (torch.float16, torch.bfloat16) for each in got.values())
        if is_patient or not is_narrow:
            return self
        return replace(self, most_calls=_MOST_CALLS_OF_A_NARROW_RNN)


def examine(
    subject: Repeatable, got: Named, changed: frozenset[str] = frozenset()
) -> list[Finding]:
    """`changed` names those of the subject's inputs that the call has changed."""
    return _CallExamination(subject).run(got, changed)


def as_output(tensor: torch.Tensor, device: torch.device) -> Output:
    return Output(as_real(tensor.detach().to(device)), tensor.dtype)


def _zeros(right: RightValues) -> torch.Tensor:
    is_complex = right.dtype is not None and right.dtype.is_complex
    shape = right.values.shape[:-1] if is_complex else right.values.shape
    return right.values.new_zeros(shape, dtype=right.dtype)


def _missing(name: str, right: RightValues) -> Finding:
    comparison = Comparison(torch.empty(0), right.values, None)
    detail = f"no tensor, expected shape {tuple(right.values.shape)}"
    return Finding(name, comparison, Verdict(FaultKind.SHAPE), 0.0, detail=detail)


class _CallExamination(Examination):
    def __init__(self, subject: Repeatable) -> None:
        super().__init__()
        self._subject = subject
        self._spare_bytes = placing.spare_bytes(subject.device)
        self._most_bytes = min(self._most_bytes, self._spare_bytes // 4)
        self._dtypes: dict[str, torch.dtype] = {}

    def run(self, got: Named, changed: frozenset[str]) -> list[Finding]:
        subject = self._subject
        if not subject.knows_dtypes:
            self._dtypes = {name: each.dtype for name, each in got.items()}
        right = self._measure(1, 1.0, None)
        absent = [name for name in right.outputs if name not in got and subject.is_owed(name)]
        zeros = {name: _zeros(right.outputs[name]) for name in absent if name.startswith("grad_")}
        got = {**got, **zeros}
        kept = {
            name: each
            for name, each in right.outputs.items()
            if name in got
            and (name not in subject.inputs or name in changed or each.before is not None)
        }
        self.right = replace(right, outputs=kept)
        floats = [each.dtype for each in got.values() if precision.is_float(each.dtype)]
        observed = precision.coarsest(map(precision.of_dtype, floats))
        self._standards = Standards(OPTIONS, subject.arithmetic, self.right, set(floats), observed)
        self.precision = self._standards.coarsest
        found = self.judge({name: as_output(got[name], subject.device) for name in kept})
        missing = (_missing(name, right.outputs[name]) for name in absent if name not in zeros)
        return [*found.values(), *missing]

    def _measure(self, lanes: int, strength: float, replayer: ChoiceReplayer | None) -> Reference:
        subject = self._subject
        shadows = Shadows(str(subject.device))
        witnesses = CrossChecks(subject.arithmetic.device == "cuda")
        computed = PerturbedRuns(shadows, subject.arithmetic, witnesses, lanes, strength, replayer)
        evaluation = _BoundedEvaluation(
            computed, self._spare_bytes // (3 * lanes), subject.most_calls
        )
        inputs, step = subject.set_up()
        for each in inputs:
            if precision.is_float(each.dtype):
                shadows.extend(each, Lineage(inputs=frozenset([precision.of_dtype(each.dtype)])))
        shadows.in_step = True
        with flags.plain_kernels(), evaluation.running():
            named = step()
        right = reference.collected(evaluation, named, as_real)
        found = {
            name: replace(each, dtype=self._dtypes.get(name, each.dtype))
            for name, each in right.outputs.items()
        }
        return replace(right, outputs=found)

    def _run_again(self) -> Rerun:
        return self._subject.rerun()

    @property
    def _is_formula(self) -> bool:
        return self._subject.takes_another_way


class _BoundedEvaluation(Evaluation):
    """Gives up before it has taken the memory that the program will need."""

    def __init__(self, lanes: PerturbedRuns, bytes_per_lane: int, most_calls: int) -> None:
        super().__init__(lanes, is_off_device=False, most_calls=most_calls)
        self._most_bytes = bytes_per_lane

    def handle(self, call: OpCall) -> Any:
        elements = sum(each.numel() for each in call.tensors)
        if call.traits.family is Family.MATRIX:
            with contextlib.suppress(IndexError):
                elements += call.tensors[-2].shape[:-1].numel() * call.tensors[-1].shape[-1]
        if 8 * elements + self.shadows.peak_bytes // self.lanes.count > self._most_bytes:
            raise placing.TooLarge
        return super().handle(call)
