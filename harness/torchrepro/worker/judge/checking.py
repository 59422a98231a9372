"""From the outputs of a case's step to their findings."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import replace

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.protocol import Phase, Reporter
from torchrepro.worker.backend import kernels, memory
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.subject import Subject, host_turn
from torchrepro.worker.judge import later_calls
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.examination import Examination, Findings, Rerun
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.noise.choices import ChoiceRecorder, ChoiceReplayer, Choices
from torchrepro.worker.judge.noise.rounding import KernelPrecision
from torchrepro.worker.judge.references import reference
from torchrepro.worker.judge.references.reference import Reference, Request
from torchrepro.worker.judge.standards import Standards

_MOST_WORK_FOR_ONE_THREAD = 30_000_000
_FUSED = ("attention", "cudnn", "mkldnn", "transformer", "_fused_", "_norm")


class Check(Examination):
    def __init__(
        self, reporter: Reporter, subject: Subject, make: Make, observed: kernels.Observed
    ) -> None:
        """`make` and `observed` are those of the cell's own first call."""
        super().__init__()
        self._reporter = reporter
        self._subject = subject
        arithmetic = _arithmetic(subject, make, observed)
        self._request = Request(subject, arithmetic, on_device=make.has_drawn_on_the_gpu)
        self._given = set(make.dtypes)
        self._observed = observed.formats(subject.device)

    def run(self, later: LaterCalls, stem: str) -> list[Finding]:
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
        stored = (
            precision.of_dtype(e.dtype) for e in later.first.values() if precision.is_float(e.dtype)
        )
        observed = precision.coarsest([*stored, *self._observed])
        self._standards = Standards(
            self._subject.options, self._request.arithmetic, right, self._given, observed
        )
        self.precision = self._standards.coarsest
        self.notes += right.notes
        findings = self.judge(later.first)
        if not _faulty(findings) and later.furthest:
            findings = self._judge_later(later.furthest, later.furthest_call) or findings
        self._note_unchecked(findings)
        return list(findings.values())

    def can_repeat(self, calls: int) -> bool:
        """Whether the step is one that can be called so often, as its reference shows."""
        with contextlib.suppress(Exception):
            return bool(reference.compute(self._reporter, replace(self._request, calls=calls)))
        return False

    def _measure(self, lanes: int, strength: float, replayer: ChoiceReplayer | None) -> Reference:
        request = replace(self._request, lanes=lanes, strength=strength, replayer=replayer)
        if self.right.work <= _MOST_WORK_FOR_ONE_THREAD:
            request = replace(request, threads=1)
        try:
            return reference.with_shadows(self._reporter, request)
        finally:
            self._enter_verdict({})

    def _run_again(self) -> Rerun:
        self._reporter.enter(Phase.VERDICT, self._subject.device)
        recorder = ChoiceRecorder()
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
    def _is_formula(self) -> bool:
        """Whether the reference takes another way than the cell, whose rounding it cannot show."""
        if callable(self._subject.options.reference):
            return True
        if not self._request.arithmetic.has_formulas:
            return False
        own = self._rerun.choices.operators - self.right.operators
        ran = {name.removeprefix("native_") for name, _ in self.right.operators}
        # A backend's fused form of an operator is no other way, if the reference has the plain one.
        return any(
            not any(word in name for word in _FUSED) or not _has_plain_form(name, ran)
            for name, _ in own
        )

    def _judge_later(self, got: dict[str, Output], call: int) -> Findings | None:
        """The findings of a later call, if it is wrong where the first call was right."""
        if got.keys() != self.right.outputs.keys():
            return None
        try:
            calls = min(call, later_calls.MOST_CALLS)
            then = reference.compute(self._reporter, replace(self._request, calls=calls)).outputs
        except Exception:  # The step is not meant to be called again.
            return None
        now = self.right.outputs
        steady = [n for n in got if not later_calls.difference(now[n].values, then[n].values)]
        findings = self.judge({name: got[name] for name in steady})
        for name in got.keys() - set(steady) if call == calls else ():
            # The step has a state, whose rounding errors pile up. A NaN is a fault all the same.
            found = self._standards.only_nan(name, got[name], then[name])
            findings.update({name: found} if found.verdict.fault else {})
        if not _faulty(findings):
            return None
        self.notes.append("the first call was right; a later one was not")
        return findings

    def _refuse_an_unsteady_reference(self, findings: Findings, again: Reference | None) -> None:
        names = _faulty(findings)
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

    def _note_unchecked(self, findings: Findings) -> None:
        if findings and not any(each.comparison.got.numel() for each in findings.values()):
            for name, each in findings.items():
                findings[name] = replace(each, unchecked="no elements, so nothing was compared")
        reasons = collections.defaultdict(list)
        for name, each in findings.items():
            if each.unchecked and not each.verdict.fault:
                reasons[each.unchecked].append(name)
        for why, names in reasons.items():
            self.notes.append(f"{', '.join(names[:4])}{' and more' if names[4:] else ''}: {why}")


def _faulty(findings: Findings) -> list[str]:
    return [name for name, each in findings.items() if each.verdict.fault]


def _has_plain_form(fused: str, ran: set[str]) -> bool:
    if "norm" in fused:
        return any(name in fused for name in ran if "norm" in name) or "rms" in fused
    return bool(ran & {"mm", "addmm", "bmm", "_ctc_loss", "grid_sampler_2d"})


def _arithmetic(subject: Subject, make: Make, observed: kernels.Observed) -> KernelPrecision:
    formats = [observed.format_in_cudnn(operator) for operator in ("conv", "rnn")]
    if subject.options.precision in ("tf32", "float16", "bfloat16"):
        formats = [subject.options.precision] * 2
    return KernelPrecision(
        convolutions=formats[0],
        matrices=formats[1],
        device=subject.device,
        transforms_convolutions=bool({"cudnn", "nnpack"} & {*observed.libraries(subject.device)}),
        approximates_gates=any("cudnn_rnn" in name for name in observed.kernels),
        has_formulas=make.has_formulas or callable(subject.options.reference),
    )
