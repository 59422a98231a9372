"""Trying the usual workarounds for a failure, at the size that the user has."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.calls import workarounds
from torchrepro.shared.calls.description import Call, Flags
from torchrepro.shared.calls.workarounds import Workaround
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Mode

_WRAPPER = """\
from torchrepro.worker.observers.changed_calls import wrap_case

{case.name} = wrap_case({case.path!r}, {case.name!r}, __name__, {workaround!r}, {marker!r})
"""


@dataclass(frozen=True)
class WorkaroundTrial:
    workaround: str
    cell: Cell

    @property
    def works(self) -> bool:
        return self.cell.outcome is Outcome.PASS


def attempts(runner: Runner, job: Job) -> Iterator[WorkaroundTrial]:
    """Each workaround that changes something for this case, timed."""
    timed = replace(runner.settings, timed=True)
    with tempfile.TemporaryDirectory(prefix="torchrepro-workarounds-") as folder:
        wrapper, marker = Path(folder, "wrapped_case.py"), Path(folder, "applied")

        def attempt(workaround: Workaround) -> WorkaroundTrial | None:
            if mode := _mode_with(workaround, job.mode):
                return WorkaroundTrial(workaround.title, runner.run(replace(job, mode=mode), timed))
            is_on_cpu = workaround is Workaround.CPU and job.mode.device == "cpu"
            if job.case.is_script or workaround in workarounds.FLAGS or is_on_cpu:
                return None
            marker.unlink(missing_ok=True)
            source = _WRAPPER.format(case=job.case, workaround=workaround.name, marker=str(marker))
            wrapper.write_text(source, "utf-8")
            cell = runner.run(replace(job, case=replace(job.case, path=str(wrapper))), timed)
            return WorkaroundTrial(workaround.title, cell) if marker.exists() else None

        for each in Workaround:
            if each in (Workaround.UNCOMPILED, Workaround.SIXTEEN_PARTS):
                continue
            found = attempt(each)
            if found and each is Workaround.TWO_PARTS and not found.works:
                found = attempt(Workaround.SIXTEEN_PARTS) or found
            if found:
                yield found


def _mode_with(workaround: Workaround, mode: Mode) -> Mode | None:
    flags = Flags(onednn=mode.onednn, cudnn=mode.cudnn, benchmark=mode.benchmark)
    call = Call("any", mode.device, {}, {}, flags)
    changed = workarounds.applied(workaround, call)
    return MODES[changed.mode] if workaround in workarounds.FLAGS and changed != call else None
