"""`with torchrepro.check()`: checking a block of code in the process that runs it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrepro import watch_log
from torchrepro.features.check import answers, checking, report
from torchrepro.model import watched_runs
from torchrepro.model.checks import Checked
from torchrepro.model.errors import Exit
from torchrepro.services import call_files, watching
from torchrepro.services.interpreter import Interpreter
from torchrepro.worker.process.watched import WatchedProcess
from torchrepro.worker.watch.steps import StepsDone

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
        """Whether calls were checked, and none is faulty."""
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
) -> Iterator[Report]:
    """Check each operator that the block calls, and print the answer. An exception propagates.

    After `steps`, the rest of the block is skipped.
    """
    import torch  # noqa: F401

    if steps is not None and not steps > 0:
        raise ValueError(f"steps is {steps!r}; it must be a number above 0")
    if watch_log.FOLDER_VARIABLE in os.environ:
        raise RuntimeError("torchrepro is already watching this process")
    request, found = checking.Request(Path(out), steps, every_call, save_tensors), Report()
    call_files.check_folder(Path(out))
    error: BaseException | None = None
    with watching.scratch_folder() as folder:
        variables = watching.prepare(folder, request.settings, os.environ)
        process = WatchedProcess.of_a_block(str(folder), request.settings)
        try:
            with contextlib.ExitStack() as undo:
                for name, value in variables.items():  # For the processes that the block starts.
                    undo.callback(_restore, name, os.environ.get(name))
                    os.environ[name] = value
                process.start()
                yield found
        except StepsDone:
            pass
        except BaseException as raised:
            error = raised
            raise
        finally:
            process.end(error)
            processes = watching.read(folder, checking.ENTRIES)
            ending = watched_runs.ending(processes, 0)
            found._checked = checking.finish(_PROGRAM, processes, ending, Interpreter(), Path(out))
            print(found, file=sys.stderr)


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
