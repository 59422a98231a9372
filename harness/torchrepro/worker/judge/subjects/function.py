"""A function judged as a whole, with its gradient: a composite, or a compiled graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.shared.operators.formats import HALVES
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.backend import flags
from torchrepro.worker.judge import finite_differences
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict, broken
from torchrepro.worker.judge.function_call import RESULT, FunctionCall
from torchrepro.worker.judge.noise.choices import ChoiceRecorder, Choices
from torchrepro.worker.judge.noise.shadows import Lineage
from torchrepro.worker.judge.oracles import widening
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.references.placing import HOST
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.subject import (
    GRADIENT,
    Budget,
    Named,
    NoiseModel,
    Outputs,
    Perturbation,
    Rerun,
    as_output,
)
from torchrepro.worker.judge.subjects.call import (
    ByFormulas,
    CallSubject,
    WideRun,
    is_no_narrower,
    on_meta,
)
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real


@dataclass(frozen=True)
class FunctionRun:
    right: FunctionCall
    """What gives the right results, with its arguments as they were. It is never run itself."""
    got: Named
    after: Named
    """The arguments as the call left them."""
    judged: FunctionCall | None = None
    """The judged call as it was, unless it is compiled and hides its operators."""
    operator: str | None = None
    """The name of torch's own function, whose results depend on no layout."""
    keeps_layouts: bool = False
    undefined: Collection[str] = ()
    """The results that each device fills in its own way."""


class FunctionSubject(CallSubject):
    def __init__(self, run: FunctionRun, budget: Budget) -> None:
        self._run, self._traits = run, traits_of(run.operator or "")
        self.inputs, device = run.right.tensors, run.right.device
        elements = self._elements()
        if not placing.fits(2 * elements, device):
            raise placing.TooLarge
        place = HOST if elements <= placing.MOST_WORK_ON_HOST[budget.is_ample] // 8 else device
        self._is_recurrent = self._traits.family is Family.RECURRENT
        super().__init__(device, place, budget, is_recurrent=self._is_recurrent or not run.operator)
        if self._is_recurrent:
            self._limit_an_rnn(run.got.values())
        self._changed = storages.unequal(run.after, self.inputs)
        self._wide: tuple[FunctionCall, Named] | None = None
        self._has_formula = False
        self._aliases: set[tuple[str, str]] = set()

    @property
    def noise_model(self) -> NoiseModel:
        if self._run.judged is None:
            return NoiseModel.SOURCE
        return NoiseModel.FORMULA if self._is_recurrent else NoiseModel.OWN

    def quick_reference(self) -> tuple[Outputs, Reference] | None:
        """The function on dense float64 copies."""
        if self._run.keeps_layouts:
            return None
        before = self._run.right.copy(lambda each: placing.wide(each, self._place), self._widened)
        before = replace(before, autocast=None, draw_upstream=None)
        copy, run = before.copy(torch.clone), WideRun(self.kernels)
        try:
            with flags.plain_kernels(), run:
                results = copy.run()
        except Exception:  # The full reference keeps real dtypes and devices.
            return None
        self.extra = run.extra(is_recurrent=self._is_recurrent)
        self.explains_nan, self._has_formula = run.explains_nan, run.has_formula
        self._wide = (before, results) if run.is_fit else None
        if run.calls_a_replaced_kernel or not run.is_fit:
            return None
        dtypes = (e.dtype for name, e in self._run.got.items() if name.startswith(RESULT))
        formats = frozenset(map(precision.of_dtype, filter(precision.is_float, dtypes)))
        lineage = Lineage(formats | run.product_formats() if "float32" in formats else formats)
        wanted = {
            name: RightValues(as_real(each.detach()), self._promoted(name, each), lineage)
            for name, each in results.items()
        }
        for name in self._run.after.keys() - results.keys():
            start, end = before.tensors[name].detach(), copy.tensors[name].detach()
            if name in self._changed or not storages.is_equal(end, start):
                is_update = start.shape == end.shape and not name.startswith("out")
                dtype, old = self.inputs[name].dtype, as_real(start) if is_update else None
                wanted[name] = RightValues(as_real(end), dtype, lineage, old)
        return self._paired(Reference(wanted, work=run.work))

    def reference(self) -> tuple[Outputs, Reference]:
        right, run = self.perturbed(Perturbation()), self._run
        if run.keeps_layouts:  # Only cuDNN's RNNs multiply in TF32 unasked.
            seen = (self._traits, *self.operators)
            has_rnn = any(each.family is Family.RECURRENT or each.may_end_an_rnn for each in seen)
            self.kernels = placing.kernel_precision(run.right.device, is_recurrent=has_rnn)

        def is_owed(name: str, want: RightValues) -> bool:
            if name not in self.inputs or name in run.got:
                return True
            return name in run.after and (name in self._changed or want.before is not None)

        owed = {name: each for name, each in right.outputs.items() if is_owed(name, each)}
        return self._paired(replace(right, outputs=owed))

    def may_have(self, name: str, dtype: torch.dtype, right: Reference) -> bool:
        """The reference goes by type promotion. Where a function does not, meta tensors show it."""
        call = self._run.right
        if self._run.judged is None:
            return super().may_have(name, dtype, right)
        if call.autocast:  # It does not act on meta tensors. Each operator is checked by itself.
            return precision.dtype_name(dtype) in (*HALVES, "float32") and name.startswith(RESULT)
        if not self.operators:  # The full reference costs less than torch's meta kernels.
            return False
        expected = right.outputs[name].dtype
        if self._traits.family is Family.NORM and name not in (RESULT, f"{RESULT}0"):
            return dtype in (torch.float32, *(each.dtype for each in self.inputs.values()))
        try:
            return call.copy(on_meta).forward()[name].dtype == dtype
        except Exception:
            return is_no_narrower(dtype, expected)

    def broken_relations(self) -> list[OutputVerdict]:
        run = self._run
        if run.judged is None:
            strays = sorted(_aliases(run.got, run.after) - self._aliases)
            words = "it shares memory with {}, unlike in eager"
            return [broken(name, FaultKind.ALIASING, words.format(e)) for name, e in strays]
        if self._wide and run.operator and not self._traits.skips_gradcheck:
            with ByFormulas() if self._has_formula else contextlib.nullcontext():
                return finite_differences.wrong_gradients(*self._wide)
        return []

    @functools.cached_property
    def rerun(self) -> Rerun:
        recorder, copy = ChoiceRecorder(), (self._run.judged or self._run.right).copy_as_laid_out()
        try:
            with recorder.watching():
                named = {**copy.tensors, **copy.run()}
        except Exception:  # It cannot be recorded, so no choice is replayed.
            return Rerun(Choices())
        return Rerun(recorder.choices, {k: as_output(v, self._place) for k, v in named.items()})

    def _paired(self, right: Reference) -> tuple[Outputs, Reference]:
        got = {**self._run.after, **self._run.got}
        owed = {k: v for k, v in right.outputs.items() if k not in self._run.undefined}
        right = replace(right, outputs=owed)
        return {k: as_output(got[k], self._place) for k in right.outputs if k in got}, right

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.device) or value in ("cpu", "cuda"):
            return self._place
        return precision.widest(value) if isinstance(value, torch.dtype) else value

    def _promoted(self, name: str, wide: torch.Tensor) -> torch.dtype:
        """The dtype that most functions would give a result."""
        if name.startswith(GRADIENT):
            return self.inputs[name.removeprefix(GRADIENT)].dtype
        call = self._run.right
        asked = [e for e in (*call.args, *call.kwargs.values()) if isinstance(e, torch.dtype)]
        floats = [each for each in self.inputs.values() if precision.is_float(each.dtype)]
        dtypes = asked or [each.dtype for each in [e for e in floats if e.dim()] or floats]
        base = functools.reduce(torch.promote_types, set(dtypes) or {torch.get_default_dtype()})
        return widening.like(base, wide.dtype)

    def _elements(self) -> int:
        tensors = list(self.inputs.values())
        count = sum(each.numel() for each in (*tensors, *self._run.got.values()))
        if self._traits.family is Family.ATTENTION and tensors[0].dim() > 1:
            keys = tensors[min(1, len(tensors) - 1)]
            count += 2 * tensors[0].shape[:-1].numel() * max(keys.shape[:-1][-1:], default=1)
        return count

    def _set_up(self) -> tuple[list[torch.Tensor], Callable[[], Named]]:
        run = self._run
        if run.keeps_layouts:
            copy = run.right.copy_as_laid_out()
        else:
            copy = run.right.copy(lambda each: placing.dense(each, each.device))
        copy = replace(copy, draw_upstream=None)

        def step() -> Named:
            with contextlib.nullcontext() if run.operator else flags.uncompiled():
                results = copy.run()
            self._aliases = _aliases(results, copy.tensors)
            return {**copy.tensors, **results}

        return [*copy.tensors.values(), *copy.upstream.values()], step


def _aliases(results: Named, inputs: Named) -> set[tuple[str, str]]:
    """Each result with each input whose memory it shares."""
    given: dict[int, list[str]] = {}
    for name, each in inputs.items():
        given.setdefault(storages.identity(each), []).append(name)
    own = {k: v for k, v in results.items() if k.startswith(RESULT) and v.numel()}
    return {(k, name) for k, v in own.items() for name in given.get(storages.identity(v), ())}
