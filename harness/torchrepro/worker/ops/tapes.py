"""Judging what compiled code gave against what the operators of its source give."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.compare.mismatch_report import broken
from torchrepro.worker.judge.function_call import RESULT
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.sources.tape import Memory, Tape, View
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.judge.subjects.meeting import quick_verdict
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real

RIGHT = Judgement(Outcome.PASS)

_MOST_MEASURED = 8
_GROSS = 0.01
"""Where Python has computed with rounded values, no noise is known, and only this much counts."""
_NEARER = 100
"""A result that is this much nearer to one run than to another is not so by chance."""


@dataclass(frozen=True)
class Source:
    """Some results of a tape."""

    tape: Tape
    memory: Memory
    views: Mapping[str, View]
    until: int = sys.maxsize
    is_read_by_python: bool = False
    idle: frozenset[int] = frozenset()

    def play(self, **how: int) -> dict[str, torch.Tensor]:
        with same_generators():
            return self._play(self.memory, **how)

    def _play(self, memory: Memory, **how: Any) -> dict[str, torch.Tensor]:
        return self.tape.play(memory, self.views, self.until, idle=self.idle, **how)

    def only(self, names: list[str]) -> Source:
        return replace(self, views={name: self.views[name] for name in names})

    def judge(self, got: Named, eager: Named) -> Judgement:
        """`eager` is what the operators gave, with rounding errors of their own."""
        found = [broken(k, *fault) for k, v in got.items() if (fault := _unlike(v, eager[k]))]
        if found:
            return judging.of_verdicts(found, [], [])
        got = {k: v for k, v in got.items() if self.views[k].slot not in self.tape.drawn}
        unequal = storages.unequal(got, eager)
        if unequal and (dropped := self.only(unequal)._dropped_cast(got, eager)):
            return dropped
        suspects = self.suspects({name: got[name] for name in unequal}, eager)
        return self.only(suspects[:_MOST_MEASURED])._measured(got, eager) if suspects else RIGHT

    def suspects(self, got: Named, eager: Named) -> list[str]:
        """Those that differ by more than rounding plainly explains."""
        suspects = [e for e in storages.unequal(got, eager) if self._is_suspect(got[e], eager[e])]
        # Memory that nothing has written may hold anything, and the tape lacks NumPy's writes.
        again = self.only(suspects).play(filling=1) if suspects else {}
        drawn = [name for name in suspects if self.views[name].slot in self.tape.drawn]
        return [e for e in suspects if e in drawn or not self._differs(again[e], eager[e])]

    def _measured(self, got: Named, eager: Named) -> Judgement:
        for name in self.views:  # An equality that needs its roundings makes NaN in float64 too.
            if magnitudes.has_nan(as_real(got[name])) and not eager[name].isnan().any():
                return self.as_it_is(name, got, eager)
        found = self._against_float64(got)
        if found.outcome.failed and self._against_float64(eager).outcome.failed:
            return unchecked(Reason.DOUBTED_REFERENCE, "its eager run is as far from float64")
        return found

    def _against_float64(self, values: Named) -> Judgement:
        slots = sorted(self.tape.needs(self.views.values(), self.until)[1])
        found = judging.judge_outputs(
            lambda *flat: self._play(dict(zip(slots, flat))),
            [self.memory[each] for each in slots],
            {},
            {name: values[name] for name in self.views},
        )
        detail, extent = (each.replace(f"{RESULT}_", "") for each in (found.detail, found.extent))
        return replace(found, detail=detail, extent=extent)

    def _dropped_cast(self, got: Named, eager: Named) -> Judgement | None:
        """It is within the noise of 16 bits, so the source is also run without the cast."""
        steps, _ = self.tape.needs(self.views.values(), self.until)
        if all(self.tape.undoes_a_cast(each) is None for each in steps):
            return None
        for name, uncast in self.play(drops_casts=True).items():
            own, right = got[name], eager[name]
            is_nearer = _distance(own, uncast) * _NEARER < _distance(own, right)
            if is_nearer and own.is_floating_point():
                stored = precision.of_dtype(own.dtype)
                if (found := quick_verdict(own, right, stored)).verdict.fault:
                    wrong = judging.of_verdicts([replace(found, name=name)], [], [])
                    return replace(wrong, relation=Relation.DROPPED_CAST)
        return None

    def _is_suspect(self, got: torch.Tensor, eager: torch.Tensor) -> bool:
        if self.is_read_by_python and _distance(got, eager) <= _GROSS * _distance(eager, 0):
            return False
        return self._differs(got, eager)

    def _differs(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        return bool(quick_verdict(one, other, self._coarsest(one)).verdict.fault)

    def _coarsest(self, tensor: torch.Tensor) -> str:
        return precision.coarsest([*self.tape.formats, flags.matmul_format(tensor.device.type)])

    def as_it_is(self, name: str, got: Named, eager: Named) -> Judgement:
        found = quick_verdict(got[name], eager[name], self._coarsest(got[name]))
        return judging.of_verdicts([replace(found, name=name)], [], [])


def same_generators() -> contextlib.AbstractContextManager[Any]:
    """A source may draw on a GPU, though it is given no tensor there."""
    has_a_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if has_a_gpu else placing.HOST
    return isolation.same_generators(device)


def _unlike(got: torch.Tensor, eager: torch.Tensor) -> tuple[FaultKind, str] | None:
    if got.shape != eager.shape:
        return FaultKind.SHAPE, f"shape {tuple(got.shape)}, expected {tuple(eager.shape)}"
    if got.dtype != eager.dtype:
        own, owed = map(precision.dtype_name, (got.dtype, eager.dtype))
        return FaultKind.DTYPE, f"{own}, expected {owed}"
    return None


def _distance(one: torch.Tensor, other: torch.Tensor | int) -> float:
    """NaN if either has one."""
    wide = as_real(one).double()
    return float((wide - (as_real(other) if isinstance(other, torch.Tensor) else other)).norm())
