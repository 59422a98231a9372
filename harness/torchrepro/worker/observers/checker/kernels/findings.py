"""Writing down what was shown of a kernel, and a faulty one's case."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.kernels import Evidence, Relation
from torchrepro.shared.logs import check_log
from torchrepro.shared.logs.check_log import Reach
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.observers.checker import deferred
from torchrepro.worker.observers.checker.kernels.records import Frame, SeenKernel
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops.kernels import identities, sources
from torchrepro.worker.watch.watch import Watch

_WORKAROUNDS = {
    Relation.LAYOUT: "contiguous copies of its inputs and upstream gradient",
}
"""Only what the finding itself has tried."""


class Findings:
    def __init__(self, watch: Watch, registry: CallRegistry) -> None:
        self._watch, self._registry = watch, registry

    def shown(self, frame: Frame, known: SeenCall, evidence: Evidence | None) -> None:
        assert frame.seen
        found = replace(identities.provenance(frame.seen.owner), launches=(*frame.launches,))
        self._registry.introduce(known)
        self._watch.write_once(check_log.KernelShown(known.number, found, evidence))

    def described(self, seen: SeenKernel, kernel: KernelCall) -> Call | None:
        with contextlib.suppress(Exception):  # The finding matters more than its case.
            return sources.describe(kernel, seen.owner, (), identities.references.get(seen.owner))
        return None

    def report(
        self,
        seen: SeenKernel,
        known: SeenCall,
        judgement: Judgement,
        call: Call | None,
        *,
        values: KernelCall | None = None,
        reach: Reach | None = None,
    ) -> None:
        registry, place = self._registry, replace(seen.place, backward=known is seen.backward)
        registry.judged(known, judgement)
        if not registry.is_new_line(known, seen.place):
            return
        registry.found(known, place, judgement, None)
        if reach:
            self._watch.write(check_log.Traced(known.operator, place.line, reach))
        if call:
            advice = filter(None, [judgement.relation and _WORKAROUNDS.get(judgement.relation)])
            found = Investigation(call, judgement, reproduces=True, workarounds=(*advice,))
            self._watch.write(
                check_log.Investigated(known.number, found, self._saved(known, values))
            )

    def _saved(self, known: SeenCall, kernel: KernelCall | None) -> str | None:
        tensors = kernel.tensors if kernel and self._registry.saves_tensors else {}
        if not (tensors and deferred.has_room(self._watch.folder, [*tensors.values()])):
            return None
        path = f"{self._watch.log.stem}-kernel-{known.number}.pt"
        torch.save(dict(deferred.on_the_host(tensors)), path)
        return path
