"""A call whose values have a verdict of their own, and which owes one relation more."""

from __future__ import annotations

from collections.abc import Callable

from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.references.reference import Reference
from torchrepro.worker.judge.subject import Outputs, Subject

Oracle = Callable[[], list[OutputVerdict]]


class RelationSubject(Subject):
    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle

    def quick_reference(self) -> tuple[Outputs, Reference]:
        return {}, Reference({})

    def broken_relations(self) -> list[OutputVerdict]:
        return self._oracle()
