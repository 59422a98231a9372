"""Judging one operator's results from the very inputs that it had."""

from __future__ import annotations

import contextlib
import random
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchrepro.worker.backend import flags
from torchrepro.worker.judge import call_examination, first_sight, parts
from torchrepro.worker.judge.call_examination import Named, Repeatable
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.calls.operator_results import Results
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.compare.verdict import Comparison
from torchrepro.worker.judge.examination import SMALL_WORK, Rerun
from torchrepro.worker.judge.first_sight import Expected, Leeway
from torchrepro.worker.judge.noise import perturbed_runs, rounding
from torchrepro.worker.judge.noise.choices import Choices
from torchrepro.worker.judge.noise.rounding import KernelPrecision
from torchrepro.worker.judge.noise.shadows import MATRIX, Lineage
from torchrepro.worker.judge.oracles import formulas, replaced_kernels, widening
from torchrepro.worker.judge.oracles.cross_checks import CrossChecks
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.references.placing import HOST
from torchrepro.worker.tensors.trees import tensors_in

_MOST_IN_A_PART = {"cpu": 1 << 24, "cuda": 1 << 27}
_MOST_IN_A_SAMPLE = {"cpu": 1 << 20, "cuda": 1 << 23}
_MOST_WORK_FOR_THE_HOST = 1_000_000_000
# These take a workspace from their forward pass, which each device fills in its own way.
_BOUND_TO_THEIR_DEVICE = re.compile(
    r"(embedding_bag|ctc_loss|log_sigmoid).*backward|^_thnn|^cudnn_[^b]"
)


def judge(
    call: OpCall,
    got: Results,
    returned: Any,
    device: torch.device,
    *,
    is_patient: bool,
    part: random.Random | None = None,
) -> list[Finding]:
    """`call` has its arguments as they were before it ran on `device`, and is left as it is."""
    return _Judge(device, returned, is_patient, part).judge(call, got)


class _Judge:
    def __init__(
        self, device: torch.device, returned: Any, is_patient: bool, part: random.Random | None
    ) -> None:
        self._part = part
        self._device = device
        self._returned = returned
        self._is_patient = is_patient

    def judge(self, call: OpCall, got: Results) -> list[Finding]:
        if (count := parts.length_of_lists(call)) > 1:
            if self._part:
                return self._of_one(call, got, self._part.randrange(count))
            return self._of_lists(call, got, count)
        results = tensors_in(list(got.values()))
        if not results:
            return []
        elements = _elements(call, results)
        fits = placing.fits(elements, self._device)
        most = (_MOST_IN_A_SAMPLE if self._part else _MOST_IN_A_PART)[self._device.type]
        if elements > most and (halves := parts.halves(call, got)):
            return self._of_parts([self._part.choice(halves)] if self._part else halves)
        if fits:
            try:
                return self._whole(call, got, self._place(call, results))
            except Exception as error:
                if not _is_for_lack_of_memory(error) or self._device == HOST:
                    raise
        if halves := parts.halves(call, got):
            return self._of_parts(halves)
        is_quick = perturbed_runs.work_of(call, results) <= _MOST_WORK_FOR_THE_HOST
        if self._device == HOST or not is_quick or not placing.fits(elements, HOST):
            raise placing.TooLarge
        return self._whole(call.mapped(placing.once_each(torch.Tensor.cpu)), got, HOST)

    def _of_parts(self, pieces: list[parts.Part]) -> list[Finding]:
        self._returned = None
        found: list[Finding] = []
        for call, got in pieces:
            own = self.judge(call, got)
            if any(each.verdict.fault for each in own):
                return own
            found += map(_without_tensors, own)
        return found

    def _of_lists(self, call: OpCall, got: Results, count: int) -> list[Finding]:
        """Many tensors are looked at as one, since each look has a fixed cost."""
        self._returned = None
        found: list[Finding] = []
        lists = [e for e in call.arguments.values() if isinstance(e, (list, tuple)) and e]
        sizes = [
            sum(e.numel() for e in tensors_in([each[at] for each in lists])) for at in range(count)
        ]
        most = _MOST_IN_A_PART[self._device.type] // 2
        if not placing.fits(min(2 * sum(sizes), 2 * most), self._device):
            most = placing.spare_bytes(self._device) // (2 * placing.BYTES_PER_ELEMENT)
        for start, stop in parts.groups(sizes, most):
            part, its = parts.of_lists(call, got, start, stop)
            if stop - start > 1:
                place = self._place(part, tensors_in(list(its.values())))
                if (own := self._at_first_sight(part, its, place)) is not None:
                    found += map(_without_tensors, own)
                    continue
            for at in range(start, stop):
                own = self._of_one(call, got, at)
                if any(each.verdict.fault for each in own):
                    return own
                found += map(_without_tensors, own)
        return found

    def _of_one(self, call: OpCall, got: Results, at: int) -> list[Finding]:
        self._returned = None
        found = self.judge(*parts.of_lists(call, got, at, at + 1))
        return [replace(each, name=f"{each.name.removesuffix('0')}{at}") for each in found]

    def _place(self, call: OpCall, results: list[torch.Tensor]) -> torch.device:
        if self._device == HOST or _BOUND_TO_THEIR_DEVICE.search(call.name):
            return self._device
        work = perturbed_runs.work_of(call, results) + 10 * formulas.attention.scores_of(call)
        return HOST if work <= placing.MOST_WORK_ON_HOST[self._is_patient] else self._device

    def _whole(self, call: OpCall, got: Results, place: torch.device) -> list[Finding]:
        found = self._at_first_sight(call, got, place)
        if found is None:
            subject = Repeatable(
                lambda: _set_up(call),
                lambda: self._rerun(call, got, place),
                self._arithmetic(call),
                place,
                takes_another_way=formulas.takes_another_way(call),
                knows_dtypes=False,
            )
            named = operator_results.flat(got)
            if call.traits.formula == "recurrent":
                subject = subject.of_an_rnn(named, is_patient=self._is_patient)
            found = call_examination.examine(subject, named)
        if any(each.verdict.fault for each in found) and operator_results.has_repeated_indices(
            call
        ):
            why = "it stores several values in one place, of which any may stay"
            return [
                replace(e, verdict=replace(e.verdict, fault=None), unchecked=why) for e in found
            ]
        return [
            replace(e, unchecked=None) if operator_results.is_statistic(call, e.name) else e
            for e in found
        ]

    def _arithmetic(self, call: OpCall) -> KernelPrecision:
        return placing.arithmetic(self._device, is_recurrent=call.name.startswith("_cudnn_rnn"))

    def _rerun(self, call: OpCall, got: Results, place: torch.device) -> Rerun:
        """An operator's choices show in its arguments and results, so it need not run again."""
        choices, results = Choices(), tensors_in(list(got.values()))
        choices.note(call, lambda: results if self._returned is None else self._returned)
        named = operator_results.flat(got).items()
        return Rerun(choices, {k: call_examination.as_output(v, place) for k, v in named})

    def _at_first_sight(
        self, call: OpCall, got: Results, place: torch.device
    ) -> list[Finding] | None:
        formula = formulas.of(call)
        if replaced_kernels.any_is_replaced() if formula else replaced_kernels.is_replaced(call):
            return None
        wide = widening.wide_options(call, place)
        wide = wide.mapped(placing.once_each(lambda each: placing.wide(each, place)))
        before = {
            name: _joined(wide.arguments[name], copy=True)
            for name in operator_results.updated(call)
            if name in got
        }
        convolves = place != HOST and call.name.startswith("convolution")
        with flags.plain_kernels() if convolves else contextlib.nullcontext():
            returned = formula(wide) if formula else widening.run(wide, self._device)
        if not formula and CrossChecks(self._device != HOST).consult(wide, returned):
            return None
        right = operator_results.named(wide, returned)
        results = tensors_in(list(right.values()))
        arithmetic = self._arithmetic(call)
        formats = self._formats(call)
        expected = {}
        for name in got.keys() & right.keys():
            if _shapes(got[name]) != _shapes(right[name]):
                return None
            if len({each.dtype for each in tensors_in(got[name])}) > 1:
                return None
            if tensors_in(got[name]):
                values = _joined(right[name])
                is_inexact = precision.is_float(values.dtype)
                cancelled = perturbed_runs.cancelled_size(wide, values) if is_inexact else 0.0
                lineage = Lineage(formats, cancelled=cancelled)
                expected[name] = Expected(values, lineage, before.get(name))
        is_large = bool(formula) or perturbed_runs.work_of(wide, results) > SMALL_WORK
        roundings = rounding.of_long_sums(wide, results, arithmetic) if results else 0.0
        leeway = Leeway(roundings, 3.0 if formula else 0.0, is_large)
        joined = {name: _joined(got[name]) for name in expected}
        return first_sight.look(joined, expected, arithmetic, leeway)

    def _formats(self, call: OpCall) -> frozenset[str]:
        """In which it multiplies, if that may be coarser than its results."""
        family = rounding.product_family(call)
        if call.name.startswith("_cudnn_rnn"):
            family = MATRIX
        if family is None or not call.floats:
            return frozenset()
        is_single = precision.of_dtype(call.floats[0].dtype) == "float32"
        return frozenset([family, flags.matmul_format(self._device.type)] if is_single else [])


def _set_up(call: OpCall) -> tuple[list[torch.Tensor], Callable[[], Named]]:
    copy = call.mapped(placing.once_each(lambda each: placing.dense(each, each.device)))
    overwritten = set(call.written_names) - set(operator_results.updated(call))
    read = tensors_in([v for name, v in copy.arguments.items() if name not in overwritten])
    for each in tensors_in([copy.arguments.get(name) for name in overwritten]):
        if not any(each is other for other in read):
            each.zero_()
    return copy.tensors, lambda: operator_results.flat(operator_results.named(copy, copy.run()))


def _elements(call: OpCall, results: list[torch.Tensor]) -> int:
    own = sum(each.numel() for each in (*call.tensors, *results))
    return own + 2 * formulas.attention.scores_of(call)


def _shapes(value: Any) -> list[torch.Size]:
    return [each.shape for each in tensors_in(value)]


def _joined(value: Any, *, copy: bool = False) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.clone() if copy else value
    return torch.cat([each.reshape(-1) for each in value])


def _without_tensors(found: Finding) -> Finding:
    """A part's float64 values must be freed before the next part's are made."""
    nothing = torch.empty(min(found.comparison.got.numel(), 1))
    return replace(found, comparison=Comparison(nothing, nothing, None), before=None)


def _is_for_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, placing.TooLarge) or "out of memory" in str(error)
