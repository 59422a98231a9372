"""Judging a function as a whole, with its gradient: a composite, or a compiled region."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags
from torchrepro.worker.judge import call_examination, first_sight, slopes
from torchrepro.worker.judge.applications import Application
from torchrepro.worker.judge.call_examination import Named, Repeatable
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.examination import SMALL_WORK, Rerun
from torchrepro.worker.judge.first_sight import Expected, Leeway
from torchrepro.worker.judge.noise import perturbed_runs, rounding
from torchrepro.worker.judge.noise.choices import ChoiceRecorder, Choices
from torchrepro.worker.judge.noise.shadows import MATRIX, Lineage
from torchrepro.worker.judge.oracles import formulas, replaced_kernels
from torchrepro.worker.judge.oracles.cross_checks import CrossChecks
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.references.placing import HOST
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import tensors_in

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ROUNDINGS, _NARROW_ROUNDINGS = 32.0, 2.0


@dataclass(frozen=True)
class Whole:
    right: Application
    """What gives the right results, with its arguments as they were. It is never run itself."""
    got: Named
    after: Named
    """The arguments as the call left them."""
    again: Callable[[], Application] | None = None
    """Gives the judged call on new copies, unless it is compiled and hides its operators."""
    operator: str | None = None
    """The name of torch's own function, whose results depend on no layout."""
    keeps_layouts: bool = False
    is_patient: bool = False


def judge(whole: Whole) -> list[Finding]:
    inputs, device = whole.right.tensors, whole.right.device
    elements = _elements(whole)
    if not placing.fits(2 * elements, device):
        raise placing.TooLarge
    place = HOST if elements <= placing.MOST_WORK_ON_HOST[whole.is_patient] // 8 else device
    name = whole.operator or ""
    arithmetic = placing.arithmetic(device, is_recurrent=name in _RECURRENT or not name)
    changed = frozenset(storages.unequal(whole.after, inputs))
    plain = None if whole.keeps_layouts else _PlainRun.of(whole.right, place)
    found = plain.first_sight(whole, changed, arithmetic) if plain else None
    if found is None:
        subject = Repeatable(
            lambda: _set_up(whole),
            lambda: _rerun(whole, place),
            arithmetic,
            place,
            takes_another_way=whole.operator is None or name in _RECURRENT,
            knows_dtypes=whole.again is None,
            inputs=frozenset(whole.after) - frozenset(whole.got),
            is_owed=lambda result: result not in inputs,
        )
        if name in _RECURRENT:
            subject = subject.of_an_rnn(whole.got, is_patient=whole.is_patient)
        found = call_examination.examine(subject, {**whole.after, **whole.got}, changed)
    if plain and whole.operator and not any(each.verdict.fault for each in found):
        return slopes.wrong_gradients(whole.operator, plain.before, plain.results) or found
    return found


def _elements(whole: Whole) -> int:
    tensors = list(whole.right.tensors.values())
    count = sum(each.numel() for each in (*tensors, *whole.got.values()))
    if "attention" in (whole.operator or "") and tensors[0].dim() > 1:
        keys = tensors[min(1, len(tensors) - 1)]
        count += 2 * tensors[0].shape[:-1].numel() * max(keys.shape[:-1][-1:], default=1)
    return count


def _set_up(whole: Whole) -> tuple[list[torch.Tensor], Callable[[], Named]]:
    if whole.keeps_layouts:
        copy = whole.right.copy_as_laid_out()
    else:
        copy = whole.right.copy(lambda each: placing.dense(each, each.device))
    copy = replace(copy, draw_upstream=None)

    def step() -> Named:
        with contextlib.nullcontext() if whole.operator else flags.uncompiled():
            return {**copy.tensors, **copy.run()}

    return [*copy.tensors.values(), *copy.upstream.values()], step


def _rerun(whole: Whole, place: torch.device) -> Rerun:
    recorder = ChoiceRecorder()
    copy = whole.again() if whole.again else whole.right.copy_as_laid_out()
    try:
        with recorder.watching():
            named = {**copy.tensors, **copy.run()}
    except Exception:  # It cannot be recorded, so no choice is replayed.
        return Rerun(Choices())
    return Rerun(
        recorder.choices, {k: call_examination.as_output(v, place) for k, v in named.items()}
    )


class _Listener(DispatchMode):
    """Notes what makes a run on float64 copies unfit to be a reference."""

    def __init__(self, has_gpu: bool) -> None:
        super().__init__()
        self.is_fit = True
        self.work = 0
        self.families: set[str] = set()
        self._witnesses = CrossChecks(has_gpu)

    def handle(self, call: OpCall) -> Any:
        if formula := formulas.of(call):
            return formula(call)
        returned = call.run()
        if call.kind is Kind.CONSTANT:
            return returned
        results = tensors_in(returned)
        self.work += perturbed_runs.work_of(call, results) if results else 0
        self.families.update(filter(None, [rounding.product_family(call)]))
        is_narrow = any(each.dtype != precision.widest(each.dtype) for each in results)
        if is_narrow or call.kind is Kind.RANDOM or self._witnesses.consult(call, returned):
            self.is_fit = False
        return returned


@dataclass(frozen=True)
class _PlainRun:
    """The function on dense float64 copies."""

    before: Application
    after: Named
    results: Named
    listener: _Listener

    @classmethod
    def of(cls, right: Application, place: torch.device) -> _PlainRun | None:
        def widened(value: Any) -> Any:
            if isinstance(value, torch.device) or value in ("cpu", "cuda"):
                return place
            return precision.widest(value) if isinstance(value, torch.dtype) else value

        before = right.copy(lambda each: placing.wide(each, place), widened)
        before = replace(before, autocast=None, draw_upstream=None)
        copy, listener = before.copy(torch.clone), _Listener(right.device != HOST)
        try:
            with flags.plain_kernels(), listener:
                results = copy.run()
        except Exception:  # The full examination keeps real dtypes and devices.
            return None
        return cls(before, copy.tensors, results, listener) if listener.is_fit else None

    def first_sight(
        self, whole: Whole, changed: frozenset[str], arithmetic: rounding.KernelPrecision
    ) -> list[Finding] | None:
        if replaced_kernels.any_is_replaced() or self.results.keys() != whole.got.keys():
            return None
        formats = {
            precision.of_dtype(each.dtype)
            for name, each in whole.got.items()
            if name.startswith("output") and precision.is_float(each.dtype)
        }
        if self.listener.families and "float32" in formats:
            formats |= {*self.listener.families, flags.matmul_format(arithmetic.device)}
            formats |= {MATRIX} if arithmetic.approximates_gates else set()
        lineage = Lineage(frozenset(formats))
        expected = {name: Expected(each, lineage) for name, each in self.results.items()}
        for name in whole.after.keys() - whole.got.keys():
            before = self.before.tensors[name]
            if name in changed or not storages.is_equal(self.after[name], before):
                is_update = before.shape == self.after[name].shape and not name.startswith("out")
                expected[name] = Expected(self.after[name], lineage, before if is_update else None)
        is_large = self.listener.work > SMALL_WORK or whole.operator in _RECURRENT
        leeway = Leeway(_ROUNDINGS, _NARROW_ROUNDINGS, is_large)
        return first_sight.look({**whole.after, **whole.got}, expected, arithmetic, leeway)
