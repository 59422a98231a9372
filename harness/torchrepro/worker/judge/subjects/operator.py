"""One operator's call, judged from the very inputs that it had. A large one is judged in parts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.backend import flags
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.calls import chunking, operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.calls.operator_results import Results
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict, broken
from torchrepro.worker.judge.compare.verdict import Comparison
from torchrepro.worker.judge.noise import perturbed_runs
from torchrepro.worker.judge.noise.choices import Choices
from torchrepro.worker.judge.noise.shadows import Lineage
from torchrepro.worker.judge.oracles import exact_values, formulas, widening
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.references.placing import HOST
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.subject import (
    Budget,
    Named,
    NoiseModel,
    Outputs,
    Perturbation,
    Rerun,
    as_output,
)
from torchrepro.worker.judge.subjects.call import CallSubject, WideRun, is_no_narrower, on_meta
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real
from torchrepro.worker.tensors.trees import tensors_in

# In elements. The float64 copies of such parts take about 0.7 GB and 5 GB.
_USUAL_PART, _LARGEST_PART = 1 << 24, 1 << 27
_SHARE_OF_GPU_MEMORY = 0.1
_MOST_IN_A_SAMPLE = {"cpu": 1 << 20, "cuda": 1 << 23}
_MOST_WORK_FOR_THE_HOST = 1_000_000_000
"""About 20 s of one core."""


class OperatorSubject(CallSubject):
    def __init__(
        self, call: OpCall, got: Results, device: torch.device, place: torch.device, budget: Budget
    ) -> None:
        """`call` has its arguments as they were before it ran on `device`, and is left as it is."""
        super().__init__(device, place, budget, is_recurrent=call.traits.is_cudnn_rnn)
        self._call, self._got, self._device = call, got, device
        if call.traits.formula == "recurrent":
            self._limit_an_rnn(tensors_in(got))

    @property
    def noise_model(self) -> NoiseModel:
        return NoiseModel.FORMULA if formulas.takes_another_way(self._call) else NoiseModel.OWN

    def quick_reference(self) -> tuple[Outputs, Reference] | None:
        """The tensors of a list are looked at as one, since each look has a fixed cost."""
        call, got, place = self._call, self._got, self._place
        wide = widening.wide_options(call, place)
        wide = wide.mapped(placing.once_each(lambda each: placing.wide(each, place)))
        updated = (name for name in operator_results.updated(call) if name in got)
        before = {name: as_real(_joined(wide.arguments[name], copy=True)) for name in updated}
        run = WideRun(self.kernels)
        convolves = place != HOST and call.traits.family is Family.CONVOLUTION
        with flags.plain_kernels() if convolves else contextlib.nullcontext():
            returned = run.run(wide, lambda each: widening.run(each, self._device))
        self.extra, self.explains_nan = run.extra(), run.explains_nan
        right = {k: v for k, v in operator_results.named(wide, returned).items() if tensors_in(v)}
        if run.calls_a_replaced_kernel or not run.is_fit:
            return None
        is_single = bool(call.floats) and precision.of_dtype(call.floats[0].dtype) == "float32"
        formats = run.product_formats() if is_single else frozenset()
        owed = iter(widening.result_dtypes(call, tensors_in(right)))
        outputs, wanted = {}, {}
        for name, value in right.items():
            dtypes = [next(owed) for _ in tensors_in(value)]
            if name in call.written_names:
                dtypes = [each.dtype for each in tensors_in(call.arguments[name])]
            own = tensors_in(got.get(name))
            is_uniform = len(set(dtypes)) == len({each.dtype for each in own}) == 1
            if not is_uniform or [e.shape for e in own] != [e.shape for e in tensors_in(value)]:
                return None
            values = _joined(value).detach()
            is_inexact = precision.is_float(values.dtype)
            cancelled = perturbed_runs.cancelled_size(wide, values) if is_inexact else 0.0
            lineage = Lineage(formats, cancelled=cancelled)
            wanted[name] = RightValues(as_real(values), dtypes[0], lineage, before.get(name))
            outputs[name] = as_output(_joined(got[name]), values.device)
        return outputs, Reference(wanted, work=run.work)

    def reference(self) -> tuple[Outputs, Reference]:
        self.inputs = operator_results.flat(_read(self._call))
        return self._outputs(), self.perturbed(Perturbation())

    def may_have(self, name: str, dtype: torch.dtype, right: Reference) -> bool:
        """The reference goes by type promotion. Where a kernel does not, its meta kernel says so.

        Each device keeps a norm's statistics and the like in float32 or in an input's type.
        """
        call, expected = self._call, right.outputs[name].dtype
        # A backward call leaves its first result out if its input needs no gradient.
        first = "output0" if call.traits.is_backward else next(iter(right.outputs))
        is_auxiliary = name != first and name in self._got
        if is_auxiliary and call.traits.family is Family.NORM and precision.is_float(dtype):
            return dtype in (torch.float32, *(each.dtype for each in call.floats))
        try:
            meta = call.changed({"device": torch.device("meta")}) if call.given("device") else call
            meta = meta.mapped(placing.once_each(on_meta))
            stated = operator_results.named(meta, meta.run())
            owed = {**stated, **operator_results.flat(stated)}[name]
        except Exception:
            return is_no_narrower(dtype, expected)
        return all(each.dtype == dtype for each in tensors_in(owed))

    def broken_relations(self) -> list[OutputVerdict]:
        call, first = self._call, next(iter(self._got.values()), None)
        if not isinstance(first, torch.Tensor):
            return []
        return exact_values.wrong_values(call.name, call.arguments, first)

    def stored_values(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return operator_results.stored_and_lost(self._call)

    @functools.cached_property
    def rerun(self) -> Rerun:
        """An operator's choices show in its arguments and results, so it need not run again."""
        choices = Choices()
        choices.note(self._call, lambda: tensors_in(self._got))
        return Rerun(choices, self._outputs())

    def _outputs(self) -> Outputs:
        named = operator_results.flat(self._got)
        return {name: as_output(each, self._place) for name, each in named.items()}

    def _set_up(self) -> tuple[list[torch.Tensor], Callable[[], Named]]:
        copy = self._call.mapped(placing.once_each(lambda each: placing.dense(each, each.device)))
        read = {id(each) for each in tensors_in(_read(copy))}
        for each in copy.written:
            if id(each) not in read:
                each.zero_()
        return copy.tensors, lambda: operator_results.flat(operator_results.named(copy, copy.run()))


def judge(live: OpCall, before: OpCall, returned: Any, budget: Budget) -> list[OutputVerdict]:
    """`before` is `live` with copies of what the call has since written to."""
    got = operator_results.named(live, returned)
    device = placing.device_among([*live.tensors, *tensors_in(got)])
    if aliased := _aliased(live, before, got):
        return aliased
    before, got = chunking.without_repeats(live, before, got)
    is_left = bool(before.written or not live.written)
    return _Parts(device, budget).judge(before, got) if is_left else []


def values_read(call: OpCall) -> list[Any]:
    overwritten = set(call.written_names) - set(operator_results.updated(call))
    return [value for name, value in call.arguments.items() if name not in overwritten]


def _read(call: OpCall) -> Results:
    read = values_read(call)
    given = ((k, v) for k, v in call.arguments.items() if any(v is each for each in read))
    return {k: v if isinstance(v, torch.Tensor) else tensors_in(v) for k, v in given}


def _aliased(live: OpCall, before: OpCall, got: Results) -> list[OutputVerdict]:
    """By its schema, a result is in new memory unless it is an argument that was written to."""

    def shared(call: OpCall, results: Results) -> set[str]:
        given = {storages.identity(each) for each in call.tensors}
        new = operator_results.flat(
            {k: v for k, v in results.items() if k not in call.written_names}
        )
        return {k for k, v in new.items() if v.numel() and storages.identity(v) in given}

    if names := shared(live, got):  # A few schemas are wrong, and then the same holds for copies.
        copy = before.mapped(placing.once_each(lambda each: placing.wide(each, each.device)))
        results = operator_results.named(copy, copy.run())
        is_wide = all(each.dtype == precision.widest(each.dtype) for each in tensors_in(results))
        names = names - shared(copy, results) if is_wide else set()
    detail = "it shares memory with an input"
    return [broken(name, FaultKind.ALIASING, detail) for name in sorted(names)]


class _Parts:
    def __init__(self, device: torch.device, budget: Budget) -> None:
        self._device, self._budget = device, budget

    @functools.cached_property
    def _most_in_a_part(self) -> int:
        """Fewer parts are quicker on a GPU, so they grow with what the program itself holds."""
        if self._device == HOST:
            return _USUAL_PART
        held = torch.cuda.memory_allocated(self._device) * _SHARE_OF_GPU_MEMORY
        return min(max(int(held) // placing.BYTES_PER_ELEMENT, _USUAL_PART), _LARGEST_PART)

    def judge(self, call: OpCall, got: Results) -> list[OutputVerdict]:
        sampler = self._budget.sampler
        if (count := chunking.length_of_lists(call)) > 1:
            if sampler:
                return self._of_one(call, got, sampler.randrange(count))
            return self._of_lists(call, got, count)
        results = tensors_in(got)
        elements = sum(each.numel() for each in (*call.tensors, *results))
        elements += 2 * formulas.attention.scores_of(call)
        most = _MOST_IN_A_SAMPLE[self._device.type] if sampler else _USUAL_PART
        is_large = elements > most and (bool(sampler) or elements > self._most_in_a_part)
        if is_large and results and (halves := chunking.halves(call, got)):
            return self._of_parts([sampler.choice(halves)] if sampler else halves)
        if placing.fits(elements, self._device):
            try:
                found = pipeline.judge(self._subject(call, got))
                return found if pipeline.has_fault(found) else self._on_the_host(call, got) or found
            except Exception as error:
                if not placing.is_lack_of_memory(error) or self._device == HOST:
                    raise
        if results and (halves := chunking.halves(call, got)):
            return self._of_parts(halves)
        is_quick = results and perturbed_runs.work_of(call, results) <= _MOST_WORK_FOR_THE_HOST
        if self._device == HOST or not is_quick or not placing.fits(elements, HOST):
            raise placing.TooLarge
        call = call.mapped(placing.once_each(torch.Tensor.cpu))
        return pipeline.judge(OperatorSubject(call, got, self._device, HOST, self._budget))

    def _subject(self, call: OpCall, got: Results) -> OperatorSubject:
        return OperatorSubject(call, got, self._device, self._place(call, got), self._budget)

    def _place(self, call: OpCall, got: Results) -> torch.device:
        results = tensors_in(got)
        if self._device == HOST or not results or call.traits.is_bound_to_device:
            return self._device
        work = perturbed_runs.work_of(call, results) + 10 * formulas.attention.scores_of(call)
        return HOST if work <= placing.MOST_WORK_ON_HOST[self._budget.is_ample] else self._device

    def _on_the_host(self, call: OpCall, got: Results) -> list[OutputVerdict]:
        """The faults of a large call's last part. The GPU's float64 kernel may share them."""
        is_own = call.kind is Kind.GENERAL and not (call.traits.is_product or call.traits.formula)
        if (
            not (is_own and tensors_in(got))
            or self._budget.sampler
            or self._place(call, got) == HOST
        ):
            return []
        while self._place(call, got) != HOST:
            if not (halves := chunking.halves(call, got)):
                return []
            call, got = halves[-1]
        with contextlib.suppress(RuntimeError):  # The CPU may have no such kernel.
            found = pipeline.judge(self._subject(call, got))
            return found if pipeline.has_fault(found) else []
        return []

    def _of_parts(self, pieces: list[chunking.Part]) -> list[OutputVerdict]:
        found: list[OutputVerdict] = []
        for call, got in pieces:
            if pipeline.has_fault(own := self.judge(call, got)):
                return own
            found += map(_without_tensors, own)
        return found

    def _of_lists(self, call: OpCall, got: Results, count: int) -> list[OutputVerdict]:
        found: list[OutputVerdict] = []
        lists = [e for e in call.arguments.values() if isinstance(e, (list, tuple)) and e]
        sizes = [
            sum(e.numel() for e in tensors_in([each[at] for each in lists])) for at in range(count)
        ]
        most = self._most_in_a_part // 2
        if not placing.fits(min(2 * sum(sizes), 2 * most), self._device):
            most = placing.spare_bytes(self._device) // (2 * placing.BYTES_PER_ELEMENT)
        for start, stop in chunking.groups(sizes, most):
            if stop - start > 1:
                own = pipeline.quick_pass(self._subject(*chunking.of_lists(call, got, start, stop)))
                if own is not None and not pipeline.has_fault(own):
                    found += map(_without_tensors, own)
                    continue
            for at in range(start, stop):
                if pipeline.has_fault(own := self._of_one(call, got, at)):
                    return own
                found += map(_without_tensors, own)
        return found

    def _of_one(self, call: OpCall, got: Results, at: int) -> list[OutputVerdict]:
        return at_item(self.judge(*chunking.of_lists(call, got, at, at + 1)), at)


def at_item(found: list[OutputVerdict], at: int) -> list[OutputVerdict]:
    """Verdicts on lists of one tensor, named for its place in the whole lists."""
    return [replace(each, name=f"{each.name.removesuffix('0')}{at}") for each in found]


def _joined(value: Any, *, copy: bool = False) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.clone() if copy else value
    return torch.cat([each.reshape(-1) for each in value])


def _without_tensors(found: OutputVerdict) -> OutputVerdict:
    """A part's float64 values must be freed before the next part's are made."""
    nothing = torch.empty(min(found.comparison.got.numel(), 1), device=HOST)
    return replace(found, comparison=Comparison(nothing, nothing, None), before=None)
