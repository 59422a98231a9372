"""A function that may be one of torch's own, and so have a mathematical definition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import RESULT
from torchrepro.worker.judge.oracles import exact_values
from torchrepro.worker.judge.subject import Budget
from torchrepro.worker.judge.subjects.function import FunctionRun, FunctionSubject


class DefinedFunction(FunctionSubject):
    def __init__(self, run: FunctionRun, budget: Budget, arguments: Mapping[str, Any]) -> None:
        super().__init__(run, budget)
        self._arguments = arguments

    def broken_relations(self) -> list[OutputVerdict]:
        run, found = self._run, []
        # Autocast would round the arguments before the function had them.
        if run.operator and RESULT in run.got and not run.right.autocast:
            found = exact_values.wrong_values(run.operator, self._arguments, run.got[RESULT])
        return found or super().broken_relations()
