"""Which elements of a call's results depend on some marked elements of its inputs.

The call runs on copies in which those elements have other values, and its results become the other
values of the next call. So it needs no rule for each operator, and a product with zero, a
selection and an overwrite all count as masking.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.references import placing
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in

_RIGHT, _FAR = _VERSIONS = range(2)
_FAR_TIMES = 8.0
"""Times the largest value: past any error, yet well short of what an additive mask subtracts."""
_ROUNDINGS = 2.0
_NOISE = 4.0
"""Times the difference between two runs of a kernel that adds in no fixed order."""


class Untraceable(Exception):
    """A call that cannot be run on other values."""


@dataclass(frozen=True)
class Dependent:
    """A tensor, a truth value for each of its elements, and what they would otherwise be."""

    tensor: torch.Tensor
    marks: torch.Tensor
    others: Sequence[torch.Tensor]
    """Had the faulty call been right, and had it been far off."""
    eps: float
    """Of the coarsest dtype on their way from that call."""


@dataclass(frozen=True)
class Marks:
    """The marked elements of one storage."""

    where: torch.Tensor
    others: Sequence[torch.Tensor]
    """As in `Dependent`, for the marked elements alone."""
    eps: float

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return _view(self.where, tensor)

    def storage(self, tensor: torch.Tensor, version: int) -> torch.Tensor:
        """A flat copy of all that a tensor lies in, with other values."""
        if self.others[version].dtype != tensor.dtype:
            raise Untraceable
        return _flat(tensor).masked_scatter(self.where, self.others[version])


def updated(old: Marks | None, new: Dependent) -> Marks | None:
    """None once no element is marked."""
    tensor = new.tensor
    if old is None and not new.marks.any():
        return None
    where = old.where.clone() if old else torch.zeros_like(_flat(tensor), dtype=torch.bool)
    _view(where, tensor).copy_(new.marks)
    others = []
    for version in _VERSIONS:
        whole = old.storage(tensor, version) if old else _flat(tensor).clone()
        _view(whole, tensor).copy_(new.others[version])
        others.append(whole[where])
    return Marks(where, others, max(new.eps, old.eps if old else 0)) if where.any() else None


def of_a_fault(
    tensor: torch.Tensor, wrong: torch.Tensor, right: torch.Tensor, old: Marks | None
) -> Dependent:
    """Far values have one sign so that no sum cancels, and differ so that no norm removes them."""
    if not _is_float(tensor):
        raise Untraceable
    tensor, generator = tensor.detach(), torch.Generator(tensor.device).manual_seed(0)
    size = min(_FAR_TIMES * max(_largest(tensor), 1.0), torch.finfo(tensor.dtype).max / 2)
    far = torch.empty_like(tensor).uniform_(1, 2, generator=generator) * size
    rest = [_view(old.storage(tensor, each), tensor) if old else tensor for each in _VERSIONS]
    others = [torch.where(wrong, own, each) for own, each in zip((right.to(tensor), far), rest)]
    return Dependent(tensor, wrong | old.of(tensor) if old else wrong, others, _eps(tensor))


class Probes:
    """Made before the call itself runs, so that they have its inputs and its random numbers."""

    def __init__(self, call: OpCall, marks: Mapping[int, Marks]) -> None:
        marked = [each for each in call.tensors if storages.identity(each) in marks]
        _refuse_if_unsafe(call, marked)
        self._call, self._marks = call, marks
        self._is_reordered = any(each.dtype in (torch.int32, torch.int64) for each in marked)
        self._eps = max(marks[storages.identity(each)].eps for each in marked)
        self._others = [self._run(version) for version in _VERSIONS]
        self._same = self._run(None) if any(each.is_cuda for each in call.tensors) else None

    def dependent(self, returned: Any) -> list[Dependent]:
        """For each of the call's own results."""
        found = []
        for at, real in enumerate(_results(self._call, returned)):
            right, far = others = [each[at] for each in self._others]
            if not (real.shape == right.shape == far.shape and is_plain(real)):
                raise Untraceable
            noise = _largest(real - self._same[at]) if self._same and _is_float(real) else 0.0
            marks = self._moved(real, right, _NOISE * noise)
            # Far values may overflow inside a kernel that then masks them.
            marks |= self._moved(real, far, _NOISE * noise) & far.isfinite()
            if _is_float(real):
                others[_FAR] = torch.where(far.isfinite(), far, right)
            elif real.is_cuda and marks.any() and not _gives_valid_indices(self._call):
                raise Untraceable
            found.append(Dependent(real.detach(), marks, others, max(self._eps, _eps(real))))
        return found

    def _moved(self, real: torch.Tensor, other: torch.Tensor, noise: float) -> torch.Tensor:
        """Other indices, as of a mixture's experts, move rows to where kernels round otherwise."""
        marks = _differs(real, other, noise)
        if self._is_reordered and _is_float(real) and real.dim() > 1:
            allowed = (real.abs() + magnitudes.typical(real)) * (_ROUNDINGS * self._eps) + noise
            marks &= (marks & ~((real - other).abs() <= allowed)).any(-1, keepdim=True)
        return marks

    def _run(self, version: int | None) -> list[torch.Tensor]:
        call, changed = self._call, {}
        marks = {} if version is None else self._marks
        written = {storages.identity(each) for each in call.written} - marks.keys()
        copy_of = storages.copier([e for e in call.tensors if storages.identity(e) in written])

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            key = storages.identity(tensor)
            if version is None or key not in marks:
                return copy_of(tensor) if key in written else tensor
            if key not in changed:
                changed[key] = marks[key].storage(tensor, version)
            return _view(changed[key], tensor)

        other = call.mapped(placing.once_each(copy))
        with isolation.same_generators(placing.device_among(call.tensors)):
            return _results(other, other.run())


def _refuse_if_unsafe(call: OpCall, marked: Sequence[torch.Tensor]) -> None:
    """An index or a probability that is out of range would end the program's use of its GPU."""
    drops = call.traits.support == "dropout" or call.draws_dropout
    draws = call.kind is Kind.RANDOM or call.draws_dropout
    if (
        not call.operator.is_aten
        or call.traits.domain == "probabilities"
        or (draws and (not drops or flags.are_held()))
        or any(each.is_complex() for each in marked)
        or not all(map(is_plain, call.tensors))
    ):
        raise Untraceable


def _gives_valid_indices(call: OpCall) -> bool:
    """Other values lead to whole numbers that other data could too, unless one is cast to them."""
    return not (call.kind is Kind.CAST and call.floats)


def _results(call: OpCall, returned: Any) -> list[torch.Tensor]:
    """Without seeds, workspaces and open tails, which may be memory that was never written."""
    specified = tensors_in(operator_results.named(call, returned))
    if call.traits.has_open_tail:
        return specified
    found = {id(each): each for each in (*tensors_in(returned), *call.written)}
    return [each for key, each in found.items() if key in map(id, specified) or _is_float(each)]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0).set_(storages.of(tensor))


def _view(flat: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The part that stands for a tensor, of something with an element for each of its storage's."""
    if len(flat) != storages.of(tensor).nbytes() // tensor.element_size():
        raise Untraceable
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _differs(one: torch.Tensor, other: torch.Tensor, noise: float) -> torch.Tensor:
    is_same = (one == other) | (one.isnan() & other.isnan())
    return ~(is_same | ((one - other).abs() <= noise) if noise else is_same)


def _largest(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _eps(tensor: torch.Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if _is_float(tensor) else 0.0
