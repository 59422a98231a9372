"""Trying the usual workarounds for a failure, at the size that the user has."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.calls.description import Workaround
from torchrepro.shared.protocol import Mode, Outcome

_WRAPPER = """\
from torchrepro.worker.ops.workarounds import wrap_case

{case.name} = wrap_case({case.path!r}, {case.name!r}, __name__, {workaround!r}, {marker!r})
"""


@dataclass(frozen=True)
class Attempt:
    workaround: str
    cell: Cell

    @property
    def works(self) -> bool:
        return self.cell.outcome is Outcome.PASS


def _other_modes(mode: Mode) -> dict[str, str]:
    if mode.device == "cpu":
        return {"oneDNN off": "cpu-native"} if mode.onednn else {"oneDNN on": "cpu-onednn"}
    if not mode.cudnn:
        return {"cuDNN on": "cuda-cudnn-default"}
    if mode.benchmark:
        return {"cuDNN off": "cuda-native", "benchmark off": "cuda-cudnn-default"}
    return {"cuDNN off": "cuda-native", "benchmark on": "cuda-cudnn-benchmark"}


def attempts(runner: Runner, job: Job) -> Iterator[Attempt]:
    """Each workaround that changes something for this case, timed."""
    timed = replace(runner.settings, timed=True)
    for name, mode in _other_modes(job.mode).items():
        yield Attempt(name, runner.run(replace(job, mode=MODES[mode]), timed))
    if job.case.is_script:
        return
    with tempfile.TemporaryDirectory(prefix="torchrepro-workarounds-") as folder:
        wrapper, marker = Path(folder, "wrapped_case.py"), Path(folder, "applied")

        def attempt(workaround: Workaround) -> Attempt | None:
            marker.unlink(missing_ok=True)
            source = _WRAPPER.format(case=job.case, workaround=workaround.value, marker=str(marker))
            wrapper.write_text(source, "utf-8")
            cell = runner.run(replace(job, case=replace(job.case, path=str(wrapper))), timed)
            return Attempt(workaround.value, cell) if marker.exists() else None

        splits = (Workaround.TWO_PARTS, Workaround.SIXTEEN_PARTS)
        yield from filter(None, (attempt(each) for each in Workaround if each not in splits))
        if halves := attempt(Workaround.TWO_PARTS):
            yield halves if halves.works else attempt(Workaround.SIXTEEN_PARTS) or halves
