"""Trying the usual ways round a failure, at the size that the user has."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model.modes import MODES
from torchrepro.model.records import Cell
from torchrepro.protocol import Mode, Outcome
from torchrepro.services.execution.runner import Job, Runner

_DETOURS = {
    "contiguous": "contiguous inputs",
    "channels_last": "channels_last inputs",
    "float32": "float32",
    "math": "math attention",
}
_PARTS = (2, 16)
_WRAPPER = """\
from torchrepro.worker.ops.workarounds import detoured

{name} = detoured({path!r}, {name!r}, __name__)
"""


@dataclass(frozen=True)
class Way:
    name: str
    cell: Cell

    @property
    def works(self) -> bool:
        return self.cell.outcome is Outcome.PASS


def other_modes(mode: Mode) -> dict[str, Mode]:
    if mode.device == "cpu":
        return (
            {"oneDNN off": MODES["cpu-native"]}
            if mode.onednn
            else {"oneDNN on": MODES["cpu-onednn"]}
        )
    if not mode.cudnn:
        return {"cuDNN on": MODES["cuda-cudnn-default"]}
    switch = ("off", "default") if mode.benchmark else ("on", "benchmark")
    return {
        "cuDNN off": MODES["cuda-native"],
        f"benchmark {switch[0]}": MODES[f"cuda-cudnn-{switch[1]}"],
    }


def attempt(runner: Runner, job: Job) -> Iterator[Way]:
    """Each way that changes something for this case, timed."""
    timed = dataclasses.replace(runner.settings, timed=True)
    for name, mode in other_modes(job.mode).items():
        yield Way(name, runner.run(dataclasses.replace(job, mode=mode), timed))
    if job.case.is_script:
        return
    with tempfile.TemporaryDirectory(prefix="torchrepro-ways-") as folder:
        wrapper, marker = Path(folder, "detoured_case.py"), Path(folder, "taken")
        wrapper.write_text(_WRAPPER.format(name=job.case.name, path=job.case.path), "utf-8")

        def detour(way: str, name: str) -> Way | None:
            marker.unlink(missing_ok=True)
            env = {"TORCHREPRO_WAY": way, "TORCHREPRO_WAY_TAKEN": str(marker)}
            variants = [dataclasses.replace(v, env={**v.env, **env}) for v in job.case.variants]
            case = dataclasses.replace(job.case, path=str(wrapper), variants=tuple(variants))
            changed = dataclasses.replace(job, case=case, variant=case.variant(job.variant.name))
            cell = runner.run(changed, timed)
            return Way(name, cell) if marker.exists() else None

        yield from filter(None, (detour(way, name) for way, name in _DETOURS.items()))
        split = None
        for parts in _PARTS:
            tried = detour(f"split:{parts}", f"the batch in {parts} parts")
            split = tried or split
            if tried is None or tried.works:
                break
        if split:
            yield split
