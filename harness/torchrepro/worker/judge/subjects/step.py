"""The outputs of a case's step, on its first call and on later ones."""

from __future__ import annotations

import collections
import contextlib
import functools
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.messages.progress import Phase, Reporter
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.backend import kernels, memory
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.loaded_case import LoadedCase, host_turn
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.spec import Step
from torchrepro.worker.judge import later_calls
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.measurements import Measurements
from torchrepro.worker.judge.noise.choices import ChoiceRecorder, Choices
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision
from torchrepro.worker.judge.pipeline import Examination, Verdicts
from torchrepro.worker.judge.references import reference
from torchrepro.worker.judge.references.reference import Reference, ReferenceRequest
from torchrepro.worker.judge.references.reference_make import ReferenceMake
from torchrepro.worker.judge.subject import NoiseModel, Outputs, Perturbation, Rerun, Subject
from torchrepro.worker.judge.tolerances import TolerancePolicy

_MOST_WORK_FOR_ONE_THREAD = 30_000_000
_NOTES = {
    Reason.RANDOM: "random, so only shape, NaN and Inf were checked",
    Reason.NAN_IN_REFERENCE: "NaN in float64 too; give formulas as reference=",
    Reason.EMPTY: "no elements, so nothing was compared",
}


class StepSubject(Subject):
    def __init__(
        self, reporter: Reporter, subject: LoadedCase, make: Make, observed: kernels.Observed
    ) -> None:
        """`make` and `observed` are those of the cell's own first call."""
        self.notes: list[str] = []
        self.precision: str | None = None
        self.options = subject.options
        self.explains_nan = callable(self.options.reference)
        self._reporter = reporter
        self._subject = subject
        self.kernels = _kernel_precision(subject, make, observed)
        self._request = ReferenceRequest(subject, self.kernels, on_device=make.has_drawn_on_the_gpu)
        self._given = {precision.of_dtype(e) for e in make.dtypes if precision.is_float(e)}
        self._named_dtypes: set[torch.dtype] = set()
        self.observed = observed.formats(subject.device)

    def run(self, later: LaterCalls, stem: str) -> list[OutputVerdict]:
        memory.keep_freed_memory()  # Only now: the step was timed on the usual allocator.
        self.right = right = reference.shared(self._reporter, self._request, stem)
        self._request = replace(
            self._request, on_device=self._request.on_device or right.depends_on_device
        )
        if right.outputs.keys() != later.first.keys():
            raise CaseError(
                f"the step returns {sorted(later.first)}, its reference {sorted(right.outputs)}"
            )
        self._enter_verdict(later.first)
        torch.set_num_threads(1)  # The verdict works on windows that are too small to share.
        self._runs = Measurements(self, right)
        found = self.judge(later.first)
        if not _faulty(found) and later.furthest:
            found = self._with_a_later_call(found, later.furthest, later.furthest_call)
        self.notes[:0] = [*right.notes, *self._runs.notes]
        self._note_unchecked(found)
        return list(found.values())

    def judge(self, got: Outputs) -> Verdicts:
        """Of some outputs of one call."""
        owed = {name: self.right.outputs[name] for name in got}
        examination = Examination(self, got, replace(self.right, outputs=owed), self._runs)
        self.precision = self.precision or examination.policy.coarsest
        found = examination.run()
        self._refuse_an_unsteady_reference(found, examination.measured)
        return found

    def can_repeat(self, calls: int) -> bool:
        """Whether the step is one that can be called so often, as its reference shows."""
        with contextlib.suppress(Exception):
            return bool(reference.compute(self._reporter, replace(self._request, calls=calls)))
        return False

    def perturbed(self, perturbation: Perturbation) -> Reference:
        request = replace(
            self._request,
            kernels=replace(self.kernels, overflows=perturbation.overflows),
            lanes=perturbation.lanes,
            strength=perturbation.strength,
            replayer=perturbation.replayer,
        )
        return self._computed(request)

    def own_perturbed(self, lanes: int) -> Reference:
        def own(make: ReferenceMake, **arguments: Any) -> Step:
            make.take_the_cells_way()
            return self._subject.function(make, **arguments)

        given = self.options.reference
        options = replace(self.options, reference="cpu" if callable(given) else given)
        variant = replace(self._subject, function=own, options=options)
        return self._computed(replace(self._request, subject=variant, lanes=lanes))

    @property
    def most_bytes(self) -> int:
        """A case that declares much memory gets as much in float64, if that is free."""
        place = torch.device(self._subject.device if self._request.on_device else "cpu")
        declared = int(2 * self.options.memory * 2**30)
        return max(super().most_bytes, min(declared, memory.free_bytes(place) // 2))

    def may_have(self, name: str, dtype: torch.dtype, right: Reference) -> bool:
        """A formula may be wider than the step, which owes an input's type or one that it names."""
        want = right.outputs[name]
        if self.kernels.has_formulas and want.dtype and precision.is_float(want.dtype):
            own, written = precision.of_dtype(dtype), precision.of_dtype(want.dtype)
            if precision.is_narrower(dtype, want.dtype):
                if own in ((want.lineage.inputs & self._given) or self._given):
                    return True
                if written == "float64" and self.rerun.outputs and dtype in self._named_dtypes:
                    return True
        return super().may_have(name, dtype, right)

    def _computed(self, request: ReferenceRequest) -> Reference:
        if self.right.work <= _MOST_WORK_FOR_ONE_THREAD:
            request = replace(request, threads=1)
        try:
            return reference.with_shadows(self._reporter, request)
        finally:
            self._enter_verdict({})

    @functools.cached_property
    def rerun(self) -> Rerun:
        self._reporter.enter(Phase.VERDICT, self._subject.device)
        recorder = _Recorder(self._named_dtypes)
        torch.set_num_threads(self._subject.options.threads)  # The count changes results.
        try:
            with recorder.watching():
                returned = self._subject.set_up(self._subject.make())()
            return Rerun(recorder.choices, outputs.snapshot(returned))
        except Exception:  # It cannot be recorded, so no choice is replayed.
            return Rerun(Choices())
        finally:
            torch.set_num_threads(1)

    @property
    def noise_model(self) -> NoiseModel:
        if callable(self.options.reference):
            return NoiseModel.FORMULA
        if not self.kernels.has_formulas:
            return NoiseModel.OWN
        ran = {traits_of(name).family for name, _ in self.right.operators}
        others = self.rerun.choices.operators - self.right.operators
        is_same_way = all(_is_fused_form(name, ran) for name, _ in others)
        return NoiseModel.OWN if is_same_way else NoiseModel.FORMULA

    def _with_a_later_call(self, first: Verdicts, got: Outputs, call: int) -> Verdicts:
        """The verdicts on a later call, if it is wrong where the first call was right."""

        def unchecked(detail: str) -> Verdicts:
            why = Unchecked(Reason.LATER_CALL, detail)
            return {name: replace(e, unchecked=e.unchecked or why) for name, e in first.items()}

        try:
            calls = min(call, later_calls.MOST_CALLS)
            then = reference.compute(self._reporter, replace(self._request, calls=calls))
        except Exception:
            return unchecked("gave other values, and has no reference")
        now = self.right.outputs
        if not got.keys() == now.keys() == then.outputs.keys():
            return unchecked("returned other outputs")
        steady = [
            n for n in got if not later_calls.difference(now[n].values, then.outputs[n].values)
        ]
        found = self.judge({name: got[name] for name in steady})
        policy = TolerancePolicy(self, got, self.right)
        for name in got.keys() - set(steady) if call == calls else ():
            # The step has a state, whose rounding errors pile up. A NaN is a fault all the same.
            own = policy.only_nan(name, got[name], then.outputs[name])
            found.update({name: own} if own.verdict.fault else {})
        if _faulty(found):
            self.notes.append("the first call was right; a later one was not")
            return found
        waived = {k: v for k, v in found.items() if v.unchecked and v.unchecked.reason.is_waiver}
        return {**first, **waived}

    def _refuse_an_unsteady_reference(self, verdicts: Verdicts, again: Reference | None) -> None:
        names = _faulty(verdicts)
        if again and names and not self.right.has_choices:
            pairs = ((self.right.outputs[n].values, again.outputs[n].values) for n in names)
            if all(later_calls.difference(*pair) > FORMATS["float32"].limit for pair in pairs):
                raise CaseError(
                    f"{names[0]} changes from one float64 run to the next, though the step draws "
                    "nothing from torch's generator; take its inputs from make"
                )

    def _enter_verdict(self, got: dict[str, Output]) -> None:
        tensors = [each.values for each in got.values()]
        tensors += [each.values for each in self.right.outputs.values()]
        on_gpu = any(each.is_cuda for each in tensors)
        self._reporter.enter(Phase.VERDICT, "cuda" if on_gpu else host_turn(self._subject.device))

    def _note_unchecked(self, verdicts: Verdicts) -> None:
        if verdicts and not any(each.comparison.got.numel() for each in verdicts.values()):
            for name, each in verdicts.items():
                verdicts[name] = replace(each, unchecked=Unchecked(Reason.EMPTY))
        reasons = collections.defaultdict(list)
        for name, each in verdicts.items():
            if each.unchecked and not each.verdict.fault:
                reasons[_NOTES.get(each.unchecked.reason, each.unchecked.words)].append(name)
        for why, names in reasons.items():
            self.notes.append(f"{', '.join(names[:4])}{' and more' if names[4:] else ''}: {why}")


class _Recorder(ChoiceRecorder):
    """Also notes each dtype that the step gives an operator as an argument."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    def handle(self, call: OpCall) -> Any:
        self._dtypes.update(e for e in call.arguments.values() if isinstance(e, torch.dtype))
        return super().handle(call)


def _faulty(verdicts: Verdicts) -> list[str]:
    return [name for name, each in verdicts.items() if each.verdict.fault]


def _is_fused_form(operator: str, plain: set[Family]) -> bool:
    """Whether it is a backend's form of operators of these families, and rounds as they do."""
    traits = traits_of(operator)
    has_products = traits.family is not Family.NORM and Family.MATRIX in plain
    return traits.is_fused and (traits.family in plain or has_products)


def _kernel_precision(
    subject: LoadedCase, make: Make, observed: kernels.Observed
) -> KernelPrecision:
    formats = [observed.format_in_cudnn(operator) for operator in ("conv", "rnn")]
    if subject.options.precision in ("tf32", "float16", "bfloat16"):
        formats = [subject.options.precision] * 2
    return KernelPrecision(
        convolutions=formats[0],
        matrices=formats[1],
        device=subject.device,
        transforms_convolutions=bool({"cudnn", "nnpack"} & {*observed.libraries(subject.device)}),
        approximates_gates=any(traits_of(name).is_cudnn_rnn for name in observed.kernels),
        has_formulas=make.has_formulas or callable(subject.options.reference),
    )
