"""Knowing which call made a NaN or an Inf.

Many are harmless, such as a mask's. So each is followed from storage to storage, and matters only
when it arrives.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, Optional

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Cause, Origin
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

Explanation = tuple[Optional[Judgement], Sequence[OutputVerdict]]
Filter = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]

_MOST_MARKS = 4096


class State(IntEnum):
    FINITE = 0
    INF = 1
    NAN = 2


class Origins:
    def __init__(self, watch: Watch) -> None:
        self.is_replaying = False
        self._watch = watch
        self._marks: dict[int, tuple[StorageWeakRef, Origin]] = {}

    def of(self, tensor: torch.Tensor, here: Origin | None = None) -> Origin:
        """One that no call was seen to make came from outside, unless some calls ran unseen."""
        _, origin = self._marks.get(storages.identity(tensor), (None, Origin(Cause.UNKNOWN)))
        is_all_seen = self.is_replaying or not self._watch.regions.unseen_runs
        if origin.cause is Cause.UNKNOWN and is_all_seen:
            return here or Origin(Cause.GIVEN)
        return origin

    def follower(
        self, call: LiveCall, written: Sequence[torch.Tensor], tracked: Filter
    ) -> Callable[..., Any]:
        """Made before a call runs. It takes the call's result, and marks its NaN and Inf.

        Its `explain` has the call judged, and is asked only if the call made them itself.
        """
        written = tracked(written)
        before = list(zip(written, states(written)))

        def follow(result: Any, explain: Callable[[], Explanation], is_wrong: bool = False) -> Any:
            outputs = list({id(e): e for e in (*written, *tracked(tensors_in(result)))}.values())
            found = states(outputs)
            if not (made := max(found, default=State.FINITE)):
                return result
            tensors = [each for each, state in zip(outputs, found) if state]
            given, changed = (*call.args, *call.kwargs.values()), set(map(id, written))
            read = [each for each in tracked(tensors_in(given)) if id(each) not in changed]
            here = Origin(Cause.GIVEN, COMPILED if call.eager else call.name, call.place())
            origin = self._inherited([*before, *zip(read, states(read))], made, here)
            if is_wrong:
                origin = replace(here, cause=Cause.KERNEL)
            elif origin is None and any(type(e) is float and state_of(e) is made for e in given):
                origin = here
            origin = origin or _explained(here, *explain(), tensors)
            for each in tensors:
                self._mark(each, origin)
            return result

        return follow

    def _inherited(
        self, inputs: Sequence[tuple[torch.Tensor, State]], made: State, here: Origin
    ) -> Origin | None:
        """The origin of a call's NaN or Inf, or None if the call itself is that."""
        found = [(self.of(tensor, here), state) for tensor, state in inputs if state]
        # An Inf that is a mask's explains less than one that overflowed.
        for origin, state in sorted(found, key=lambda e: (-e[1], e[0].cause is Cause.GIVEN)):
            if state >= made or origin.cause is not Cause.GIVEN:
                return origin
        return None

    def _mark(self, tensor: torch.Tensor, origin: Origin) -> None:
        if len(self._marks) > _MOST_MARKS:
            self._marks = {k: v for k, v in self._marks.items() if not v[0].expired()}
        reference = StorageWeakRef(storages.of(tensor))  # It also keeps the address from reuse.
        self._marks[reference.cdata] = (reference, origin)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        self.is_replaying = True
        try:
            yield
        finally:
            self.is_replaying = False


def _explained(
    here: Origin,
    judgement: Judgement | None,
    verdicts: Sequence[OutputVerdict],
    outputs: Sequence[torch.Tensor],
) -> Origin:
    """For a call that made NaN or Inf itself."""
    if judgement is not None and judgement.outcome.failed:
        return replace(here, cause=Cause.KERNEL)
    is_right = judgement is not None and (
        judgement.checked or judgement.overflows or judgement.reason is Reason.NAN_IN_REFERENCE
    )
    if not is_right:
        return replace(here, cause=Cause.UNJUDGED)
    rights = [e.comparison.right for e in verdicts if e.comparison.right.numel() > 0]
    size = max(
        (float(magnitudes.finite_size(e).max()) for e in rights if e.dtype.is_floating_point),
        default=0,
    )
    dtype = min((each.dtype for each in outputs), key=lambda each: torch.finfo(each).max)
    if size <= torch.finfo(dtype).max:
        return replace(here, cause=Cause.MATHEMATICS)
    name, size = precision.dtype_name(dtype), min(float(f"{size:.2g}"), 1e308)
    return replace(here, cause=Cause.MATHEMATICS, dtype=name, magnitude=size)


def readable(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    floats = [e for e in tensors if is_plain(e) and e.is_floating_point() and e.element_size() > 1]
    return [each for each in floats if each.numel() and not storages.is_freed(each)]


def states(tensors: Sequence[torch.Tensor]) -> list[State]:
    """Of readable tensors, with one wait for each device and dtype."""
    found = [State.FINITE] * len(tensors)
    for group in groups(tensors):
        with torch.no_grad(), flags.waiting_allowed():
            values = largest([tensors[at] for at in group]).tolist()
        for at, value in zip(group, values):
            found[at] = state_of(value)
    return found


def groups(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for at, each in enumerate(tensors):
        groups.setdefault((each.device, each.dtype), []).append(at)
    return list(groups.values())


def largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each one's largest magnitude, which cannot overflow as a sum can, and keeps a NaN."""
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, math.inf))
    ends = torch.stack([end for each in tensors for end in (each.amin(), each.amax())])
    return ends.view(-1, 2).abs().amax(1)


def state_of(value: float) -> State:
    return State.NAN if math.isnan(value) else State.INF if math.isinf(value) else State.FINITE
