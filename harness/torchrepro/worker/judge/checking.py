"""From a step's outputs to their findings, running the reference again only as far as needed."""

from __future__ import annotations

import collections
import contextlib
import functools
from dataclasses import dataclass, replace

import torch

from torchrepro.protocol import FaultKind, Phase, Reporter
from torchrepro.worker.backend import kernels, memory
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.subject import Subject, host_turn
from torchrepro.worker.judge import later_calls, magnitudes, precision, reference
from torchrepro.worker.judge.choices import ChoiceRecorder, ChoiceReplayer, Choices
from torchrepro.worker.judge.findings import Finding
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.reference import Reference, Request
from torchrepro.worker.judge.rounding import Arithmetic
from torchrepro.worker.judge.standards import Standards

# In the units of `Lanes.work`.
_SMALL_WORK = 3_000_000
_MOST_WORK_FOR_MANY_AT_ONCE = 600_000
_MOST_WORK_IN_MANY_LANES = 200_000_000
_MOST_BYTES_IN_LANES = 6 << 30
_MANY_LANES, _FEW_LANES = 13, 4
_MOST_WORK_FOR_ONE_THREAD = 30_000_000
_STRETCH = 5.0
_FUSED = ("attention", "cudnn", "mkldnn", "transformer", "_fused_", "_norm")

Findings = dict[str, Finding]


@dataclass(frozen=True)
class _Rerun:
    """The cell, run once more under a recorder. Watching its first call could change its path."""

    choices: Choices
    outputs: dict[str, Output] | None = None


class Check:
    def __init__(
        self, reporter: Reporter, subject: Subject, make: Make, observed: kernels.Observed
    ) -> None:
        """`make` and `observed` are those of the cell's own first call."""
        self.notes: list[str] = []
        self.precision: str | None = None
        self._reporter = reporter
        self._subject = subject
        arithmetic = _arithmetic(subject, make, observed)
        self._request = Request(subject, arithmetic, on_device=make.has_drawn_on_the_gpu)
        self._given = set(make.dtypes)
        self._observed = observed.formats(subject.device)
        self._runs: dict[tuple[int, float, bool | None], Reference | None] = {}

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
        self._standards = Standards(self._request, right, self._given, observed)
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

    def judge(self, got: dict[str, Output]) -> Findings:
        """Of one call's outputs. `run` must have fetched the reference."""
        standards, right = self._standards, self.right
        is_small = right.work <= _SMALL_WORK
        findings = {n: standards.first_look(n, got[n], right, is_small=is_small) for n in got}
        if not right.is_shadowed or not self._open(findings):
            return findings
        is_trusted = self._repeats_itself(got, self._open(findings))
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
        kinds += [FaultKind.NAN, FaultKind.INF] if self.right.work <= _SMALL_WORK else []
        return [
            name
            for name, each in findings.items()
            if each.verdict.fault in kinds and not self._standards.is_strict(name)
        ]

    def _lane_counts(self) -> list[int]:
        """How many lanes to measure with: at first, and then if that leaves a doubt."""
        work, most = self.right.work, _MOST_BYTES_IN_LANES // max(self.right.peak_bytes, 1)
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
            request = replace(self._request, lanes=lanes, strength=strength, replayer=replayer)
            if self.right.work <= _MOST_WORK_FOR_ONE_THREAD:
                request = replace(request, threads=1)
            self._runs[key] = None
            try:
                self._runs[key] = reference.with_shadows(self._reporter, request)
            except Exception as error:
                why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                self.notes.append(f"the allowance could not be measured ({why})")
            self._enter_verdict({})
            note = "near ties were replayed in the reference"
            if replayer and replayer.has_changed_a_choice and note not in self.notes:
                self.notes.append(note)
        return self._runs[key]

    @functools.cached_property
    def _rerun(self) -> _Rerun:
        self._reporter.enter(Phase.VERDICT, self._subject.device)
        recorder = ChoiceRecorder()
        torch.set_num_threads(self._subject.options.threads)  # The count changes results.
        try:
            with recorder.watching():
                returned = self._subject.set_up(self._subject.make())()
            return _Rerun(recorder.choices, outputs.snapshot(returned))
        except Exception:  # It cannot be recorded, so no choice is replayed.
            return _Rerun(Choices())
        finally:
            torch.set_num_threads(1)

    def _repeats_itself(self, got: dict[str, Output], names: list[str]) -> bool:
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
            error = first - self.right.outputs[name].values.to(first.device)
            if magnitudes.rms(first - second) > magnitudes.rms(error) / 2:
                return False
        return True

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
            if all(later_calls.difference(*pair) > precision.LIMITS["float32"] for pair in pairs):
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


def _arithmetic(subject: Subject, make: Make, observed: kernels.Observed) -> Arithmetic:
    formats = [observed.format_in_cudnn(operator) for operator in ("conv", "rnn")]
    if subject.options.precision in ("tf32", "float16", "bfloat16"):
        formats = [subject.options.precision] * 2
    return Arithmetic(
        convolutions=formats[0],
        matrices=formats[1],
        device=subject.device,
        transforms_convolutions=bool({"cudnn", "nnpack"} & {*observed.libraries(subject.device)}),
        approximates_gates=any("cudnn_rnn" in name for name in observed.kernels),
        has_formulas=make.has_formulas or callable(subject.options.reference),
    )
