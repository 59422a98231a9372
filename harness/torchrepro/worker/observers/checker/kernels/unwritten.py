"""Memory that a kernel has left unwritten. It is a fault once its contents get anywhere."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.logs.check_log import Reach
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.checker.reach import dependence
from torchrepro.worker.observers.checker.reach.wrong_elements import Fault, WrongElements
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch.watch import Watch

Report = Callable[[Reach, "str | None"], None]
"""It takes where they arrived, and who first read them."""

_SAMPLED_BYTES = 256


class FreshMemory:
    """The storages that `empty` has made, and that nothing has been given since."""

    def __init__(self) -> None:
        self._fresh: dict[int, tuple[StorageWeakRef, torch.Tensor]] = {}

    def noted(self, tensor: Any) -> Any:
        if "triton" in sys.modules and is_plain(tensor) and tensor.numel():
            self._fresh = {k: v for k, v in self._fresh.items() if not v[0].expired()}
            weak = StorageWeakRef(storages.of(tensor))
            self._fresh[weak.cdata] = (weak, _start_of(tensor).clone())
        return tensor

    def used(self, tensors: Iterable[torch.Tensor]) -> None:
        for each in filter(is_plain, tensors) if self._fresh else ():
            self._fresh.pop(storages.identity(each), None)

    def holds(self, tensor: torch.Tensor) -> bool:
        """NumPy or an extension may have filled it unseen, which its first bytes then show."""
        found = self._fresh.get(storages.identity(tensor))
        return found is not None and torch.equal(found[1], _start_of(tensor))


def _start_of(tensor: torch.Tensor) -> torch.Tensor:
    return storages.as_bytes(tensor)[:_SAMPLED_BYTES]


class Unwritten(WrongElements):
    """Unlike a wrong result, a buffer that is only held, or never read, is no fault."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._reports: dict[Fault, Report] = {}
        self._readers: dict[Fault, str] = {}

    def marks(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        found = {name: self._marks_of(e) for name, e in tensors.items() if self._among([e])}
        return {name: each.clone() for name, each in found.items() if each.any()}

    def left(
        self,
        results: list[tuple[torch.Tensor, torch.Tensor]],
        given: Iterable[torch.Tensor],
        fault: Fault,
        report: Report,
    ) -> None:
        """A kernel has made `results`. It is blamed unless it was `given` such elements."""
        faults = frozenset(e for each in self._among(given).values() for e in each.source.faults)
        if not faults:
            faults = frozenset([fault]) - self._settled
            self._reports[fault] = report
        with self._tracing(faults):
            # Fresh memory may hold NaN, which a product with zero does not mask.
            found = [
                dependence.of_a_fault(each, marks, each.new_full((), torch.nan), None)
                for each, marks in results
                if marks.any() or self._among([each])
            ]
            if faults and found:
                self._mark(found, faults)

    def settle(self, faults: Iterable[Fault], reach: Reach) -> None:
        for fault in set(faults) - self._settled:
            self._settled.add(fault)
            self._reports[fault](reach, self._readers.get(fault))
        super().settle((), reach)

    def next_step(self) -> None:
        self._sweep()
        self._settle_gradients(self._marked.values())

    def _read_out(self, faults: Iterable[Fault]) -> None:
        self.settle(faults, Reach.OUTPUT)

    def _carried(
        self, returned: Any, call: OpCall, given: list[Any], probes: dependence.Probes | None
    ) -> Any:
        for fault in (each for marked in given for each in marked.source.faults) if probes else ():
            self._readers.setdefault(fault, f"{call.name} at {self._watch.place().line}")
        return super()._carried(returned, call, given, probes)

    def _sweep(self) -> None:
        if self._watch.regions.unseen_runs != self._unseen_runs:
            self._marked.clear()
        super()._sweep()
