"""`with torchrepro.check()`: checking a block of code in the process that runs it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrepro.features.check import accepting, answers, checking, findings, report
from torchrepro.model.errors import Exit
from torchrepro.model.programs import watched_runs
from torchrepro.model.programs.checks import Checked
from torchrepro.services import call_files
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import watching
from torchrepro.worker.process import block

_PROGRAM = "the block"


class Report:
    """It is filled in as the block ends. Its fields are those of `torchrepro check --json`."""

    def __init__(self) -> None:
        self._checked = Checked(_PROGRAM, trouble="the block has not ended yet")

    def to_json(self) -> dict[str, Any]:
        return report.for_json(self._checked)

    @property
    def findings(self) -> list[dict[str, Any]]:
        return list(self.to_json()["findings"])

    @property
    def reached(self) -> list[str]:
        return list(self.to_json()["reached"])

    @property
    def coverage(self) -> dict[str, Any]:
        return dict(self.to_json()["coverage"])

    @property
    def status(self) -> int:
        return int(self._checked.status)

    @property
    def ok(self) -> bool:
        """Whether calls were checked, none is faulty, and no gap is left."""
        return self._checked.status is Exit.OK

    def __repr__(self) -> str:
        return report.for_terminal(answers.of_check(self._checked))


@contextlib.contextmanager
def check(
    out: str | os.PathLike[str] = "findings",
    *,
    steps: int | None = None,
    every_call: bool = False,
    save_tensors: bool = False,
    expectations: str | os.PathLike[str] | None = None,
) -> Iterator[Report]:
    """Check each operator that the block calls, and print the answer. An exception propagates.

    After `steps`, the rest of the block is skipped.
    """
    if steps is not None and not steps > 0:
        raise ValueError(f"steps is {steps!r}; it must be a number above 0")
    block.refuse_if_watched()
    request, found = checking.CheckRequest(Path(out), steps, every_call, save_tensors), Report()
    call_files.check_folder(Path(out))
    known = accepting.Expectations(Path(expectations) if expectations else None)
    with watching.scratch_folder() as folder:
        variables = watching.prepare(folder, request.settings, os.environ)
        try:
            with block.watched(str(folder), request.settings, variables):
                yield found
        finally:
            processes = watching.read(folder, checking.ENTRIES)
            ending = watched_runs.ending(processes, 0)
            checked = findings.finish(_PROGRAM, processes, ending, Interpreter(), Path(out))
            found._checked = known.weigh(checked)
            print(found, file=sys.stderr)
