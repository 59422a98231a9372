"""Which elements of a call's results depend on some marked elements of its inputs.

The call runs on copies in which those elements have other values. So it needs no rule for each
operator, and a product with zero, a selection and an overwrite all count as masking.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.references import placing
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in

Marks = Mapping[int, torch.Tensor]
"""For some storages, a truth value for each of their elements."""
Change = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_FAR = 8.0
"""Times the largest value: past any error, yet well short of what an additive mask subtracts."""
_NOISE = 4.0
"""Times the difference between two runs of a kernel that adds in no fixed order."""


class Untraceable(Exception):
    """A call that cannot be run on other values."""


def view(marks: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The marks of a tensor's own elements."""
    if len(marks) != storages.of(tensor).nbytes() // tensor.element_size():
        raise Untraceable
    return marks.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Probes:
    """Made before the call itself runs, so that they have its inputs and its random numbers."""

    def __init__(self, call: OpCall, marks: Marks) -> None:
        _refuse_if_unsafe(call, marks)
        self._call, self._marks = call, marks
        self._near = self._run(lambda values, sizes: values.nan_to_num(0, 0, 0) + sizes)
        self._far = [self._run(_far(sign)) for sign in (1, -1)]
        is_cuda = any(each.is_cuda for each in call.tensors)
        self._same = self._run(lambda values, _: values) if is_cuda else None

    def dependent(self, returned: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each of the call's own results, with a truth value for each of its elements."""
        found = []
        for at, real in enumerate(_results(self._call, returned)):
            if real.shape != self._near[at].shape or not is_plain(real):
                raise Untraceable
            noise = _largest(real - self._same[at]) if self._same and _is_float(real) else 0.0
            differs = _differs(real, self._near[at], noise)
            for other in self._far:  # Far values may overflow inside a kernel that then masks them.
                differs |= _differs(real, other[at], noise) & other[at].isfinite()
            found.append((real, differs))
        return found

    def _run(self, change: Change) -> list[torch.Tensor]:
        call, changed = self._call, {}
        written = {storages.identity(each) for each in call.written} - self._marks.keys()
        copy_of = storages.copier([e for e in call.tensors if storages.identity(e) in written])

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            key = storages.identity(tensor)
            if key not in self._marks:
                return copy_of(tensor) if key in written else tensor
            if key not in changed:
                values = tensor.new_empty(0).set_(storages.of(tensor))
                changed[key] = torch.where(self._marks[key], change(values, _sizes(values)), values)
            return changed[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        other = call.mapped(placing.once_each(copy))
        with isolation.same_generators(placing.device_among(call.tensors)):
            return _results(other, other.run())


def _refuse_if_unsafe(call: OpCall, marks: Marks) -> None:
    """An index or a probability that is out of range would end the program's use of its GPU."""
    marked = [each for each in call.tensors if storages.identity(each) in marks]
    drops = call.traits.support == "dropout" or call.draws_dropout
    draws = call.kind is Kind.RANDOM or call.draws_dropout
    if (
        not call.operator.is_aten
        or call.traits.domain == "probabilities"
        or (draws and (not drops or flags.are_held()))
        or not all(map(_is_float, marked))
        or not all(map(is_plain, call.tensors))
    ):
        raise Untraceable


def _results(call: OpCall, returned: Any) -> list[torch.Tensor]:
    """Without seeds and workspaces, which may be memory that was never written."""
    specified = {id(each) for each in tensors_in(operator_results.named(call, returned))}
    found = {id(each): each for each in (*tensors_in(returned), *call.written)}
    return [each for key, each in found.items() if key in specified or _is_float(each)]


def _far(sign: int) -> Change:
    def change(values: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        size = min(_FAR * max(_largest(values), 1.0), torch.finfo(values.dtype).max / 2)
        return sizes * (sign * size)

    return change


def _sizes(values: torch.Tensor) -> torch.Tensor:
    """From 1 to 2: of one sign so that no sum cancels, and unequal so that no norm removes them."""
    generator = torch.Generator(values.device).manual_seed(0)
    return torch.empty_like(values).uniform_(1, 2, generator=generator)


def _differs(one: torch.Tensor, other: torch.Tensor, noise: float) -> torch.Tensor:
    is_same = (one == other) | (one.isnan() & other.isnan())
    return ~(is_same | ((one - other).abs() <= _NOISE * noise) if noise else is_same)


def _largest(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1
