"""Checking the reference's own float64 kernels against other ways to the same value."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.judge.calls import chunking
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.tensors.trees import map_tensors, tensors_in

_MOST_ELEMENTS = 1 << 16
_MOST_SCANNED = 1 << 10
_MOST_LAYOUTS = 64
"""Of one operator. A loop may give it a new shape for each position of an axis."""
_AGREES = 1e-3
_NEGLIGIBLE = 1e-9
_FAR = 1e6
"""It stands for an infinity, and still fits an index of 32 bits."""

Way = tuple[str, Callable[[OpCall], Any]]


@dataclass(frozen=True)
class Disagreement:
    operator: str
    against: tuple[str, ...]
    """The ways that agree with each other, and not with the kernel."""
    is_outvoted: bool

    @property
    def words(self) -> str:
        kernel, others = f"the CPU's float64 {self.operator}", " and ".join(self.against)
        if self.is_outvoted:
            return f"{kernel} stands alone against {others}, whose value the reference takes"
        return f"{kernel} disagrees with {others}, and nothing else decides between them"


class CrossChecks:
    """Asks about the first call of each operator and layout, if it is small."""

    def __init__(self, has_gpu: bool) -> None:
        self.disagreements: list[Disagreement] = []
        self.asked_the_gpu = False
        self._has_gpu = has_gpu
        self._layouts: Counter[str] = Counter()
        self._answers: dict[Any, tuple[Disagreement, Way] | None] = {}

    def consult(self, call: OpCall, result: Any) -> tuple[Disagreement, Way] | None:
        """A disagreement about `result`, with the way that gives the other value."""
        tensors = call.tensors
        is_simple = call.kind in (Kind.BASIC, Kind.CAST) or not call.floats
        if is_simple or call.written or tensors[0].is_cuda or not tensors_in(result):
            return None
        if max(each.numel() for each in (*tensors, *tensors_in(result))) > _MOST_ELEMENTS:
            return None
        key = (call.operator.function, *((each.shape, each.stride()) for each in tensors))
        if key not in self._answers:
            self._layouts[call.name] += 1
            if self._layouts[call.name] > _MOST_LAYOUTS:
                return None
            self._answers[key] = answer = self._compare(call, tensors_in(result)[0])
            if answer and answer[0] not in self.disagreements:
                self.disagreements.append(answer[0])
        return self._answers[key]

    def _compare(self, call: OpCall, own: torch.Tensor) -> tuple[Disagreement, Way] | None:
        if not own.is_floating_point():
            return None
        if _has_lost_digits(call, own):
            way: Way = ("complex128", _in_complex)
            return Disagreement(call.name, ("its complex form",), True), way
        noise = _NEGLIGIBLE * magnitudes.typical(call.floats[0])
        if _has_a_needless_nan(call, own, noise):
            return Disagreement(call.name, (_DECOMPOSED[0], "its limit"), True), _DECOMPOSED
        values = dict(_values(call, _ways(call), own))
        dissent = [way for way, value in values.items() if not agree(value, own, noise)]
        if not dissent:
            return None
        more: list[Way] = [("float32", _in_float32)]
        if call.traits.split or call.traits.is_pointwise:
            more.append(("its two halves", functools.partial(_in_halves, own)))
        if self._has_gpu:
            more.append(("float64 on the GPU", _on_the_gpu))
        self.asked_the_gpu = True  # A cell with a GPU and one without may now differ.
        values.update(_values(call, more, own))
        against = [way for way, value in values.items() if agree(value, values[dissent[0]], noise)]
        # The kernel's float32 form and its other layouts may share its code, and its fault.
        support = [
            way
            for way, value in values.items()
            if way[1] in (decomposed, _on_the_gpu, _mirrored) and agree(value, own, noise)
        ]
        if support and len(against) < 2:
            return None
        names = tuple(name for name, _ in against)
        return Disagreement(call.name, names, len(against) > 1 and not support), dissent[0]


def _has_lost_digits(call: OpCall, own: torch.Tensor) -> bool:
    """Whether a float64 result is just its complex form's, rounded to float32."""
    if call.kind is Kind.MOVE or own.dtype != torch.float64:
        return False
    if not torch.equal(own, own.float().double()) or torch.equal(own, own.half().double()):
        return False
    for _, value in _values(call, [("", _in_complex)], own):
        error = magnitudes.rms(value - own) / (magnitudes.rms(value) or 1.0)
        return FORMATS["float64"].limit < error < FORMATS["float32"].small_limit
    return False


def _has_a_needless_nan(call: OpCall, own: torch.Tensor, noise: float) -> bool:
    """Whether it is NaN at an infinity, where its decomposition gives the kernel's own limit."""
    if not magnitudes.has_nan(own) or any(map(magnitudes.has_nan, call.floats)):
        return False
    found = [value for _, value in _values(call, [("", _near_infinity)], own)]
    if found and magnitudes.is_finite(found[0]) and _can_decompose(call):
        found += [value for _, value in _values(call, [_DECOMPOSED], own)]
    return len(found) == 2 and magnitudes.is_finite(found[1]) and agree(found[0], found[1], noise)


def _near_infinity(call: OpCall) -> Any:
    return call.mapped(lambda x: x.nan_to_num(0, _FAR, -_FAR) if x.is_floating_point() else x).run()


def _in_halves(own: torch.Tensor, call: OpCall) -> Any:
    """A kernel may take another path for another size."""
    result = torch.empty_like(own)
    if not (halves := chunking.halves(call, {"": result})):
        raise NotImplementedError
    for half, place in halves:
        tensors_in(place)[0].copy_(tensors_in(half.run())[0])
    return result


def _in_complex(call: OpCall) -> Any:
    result = call.mapped(lambda x: x.to(torch.cdouble) if x.is_floating_point() else x).run()
    return map_tensors(lambda x: x.real.contiguous() if x.is_complex() else x, result)


def _ways(call: OpCall) -> Iterator[Way]:
    if not all(each.is_contiguous() for each in call.tensors):
        yield "contiguous inputs", lambda each: each.mapped(torch.Tensor.contiguous).run()
    if call.traits.rank == 2 and "scales_h" in call.operator.parameters:
        yield "its axes swapped", _mirrored
        if call.traits.is_separable:
            yield "one axis at a time", _axis_by_axis
    if _can_decompose(call):
        yield _DECOMPOSED


def _can_decompose(call: OpCall) -> bool:
    # A scan's decomposition compares every position with every other.
    if call.traits.family is Family.SCAN and call.tensors[0].numel() > _MOST_SCANNED:
        return False
    # The formulas of old releases have too many faults of their own.
    return call.kind is not Kind.MOVE and hasattr(torch, "compiler")


def _values(call: OpCall, ways: Any, own: torch.Tensor) -> Iterator[tuple[Way, torch.Tensor]]:
    for way in ways:
        with contextlib.suppress(Exception):  # This way is not open for this operator.
            value = tensors_in(way[1](call))[0]
            if value.shape == own.shape:
                yield way, value


def agree(one: torch.Tensor, other: torch.Tensor, noise: float) -> bool:
    """Where either is not finite, formulas and kernels differ by convention."""
    gap = magnitudes.rms(one - other)
    return not gap > _AGREES * max(magnitudes.rms(one), magnitudes.rms(other)) + noise


def decomposed(call: OpCall) -> Any:
    table = importlib.import_module("torch._decomp").decomposition_table
    return call.run(table[call.operator.function])


_DECOMPOSED: Way = ("torch's decomposition", decomposed)


def _mirrored(call: OpCall) -> Any:
    """Resampling treats height and width alike, but its kernels do not."""
    given = call.mapped(lambda x: x.transpose(-1, -2).contiguous()).arguments
    changes = {**given, "scales_h": given.get("scales_w"), "scales_w": given.get("scales_h")}
    for name in {"output_size", "input_size"}.intersection(given):
        changes[name] = [*given[name][:-2], given[name][-1], given[name][-2]]
    return call.changed(changes).run().transpose(-1, -2)


def _axis_by_axis(call: OpCall) -> Any:
    """Antialiasing has no decomposition, but is separable. Each pass resamples only rows."""
    given, result = call.arguments, call.arguments["self"]
    for size, scale in zip(reversed(given["output_size"]), ("scales_w", "scales_h")):
        changes = {"self": result.contiguous(), "output_size": [result.shape[-2], size]}
        scales = {"scales_h": None, "scales_w": given.get(scale)}
        result = call.changed({**changes, **scales}).run().transpose(-1, -2)
    return result


def _in_float32(call: OpCall) -> Any:
    result = call.mapped(lambda x: x.float() if x.is_floating_point() else x).run()
    return map_tensors(lambda x: x.double() if x.is_floating_point() else x, result)


def _on_the_gpu(call: OpCall) -> Any:
    return map_tensors(torch.Tensor.cpu, call.mapped(torch.Tensor.cuda).run())
