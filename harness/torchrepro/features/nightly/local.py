"""A nightly on this machine: one environment after another."""

from __future__ import annotations

import contextlib
import platform
import re
import socket
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from torchrepro.features.nightly import job, plans
from torchrepro.features.nightly.plans import NightPlan
from torchrepro.model.changes.nights import JobReport, JobStatus
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.services import locks
from torchrepro.services.history import nights


def run(plan: NightPlan, environments: Sequence[str], say: Progress) -> list[JobReport]:
    reports = []
    for name in environments:
        report = plans.new_report(name, _hardware())
        tell = prefixed(say, report.environment)
        nights.write(plan.results, report)
        with guarded(plan, report, tell):
            if job.refresh(plan, name, report, tell).status is not JobStatus.UNBUILT:
                job.perform(plan, name, report, tell)
        reports.append(nights.read(nights.path_of(plan.results, report)))
    return reports


def prefixed(say: Progress, name: str) -> Progress:
    return lambda line: say(f"[{name}] {line}")


@contextlib.contextmanager
def guarded(plan: NightPlan, report: JobReport, say: Progress) -> Iterator[None]:
    """Whatever ends a job, its report says so, and only an interrupt ends the other jobs."""
    try:
        yield
    except KeyboardInterrupt:
        job.stopped(plan, report, "the job was interrupted or cancelled")
        raise
    except (UserError, OSError) as error:
        job.stopped(plan, report, str(error))
    except Exception as error:
        say(traceback.format_exc())
        job.stopped(plan, report, f"a fault in torchrepro: {error!r}")


def private_folder(plan: NightPlan) -> Path:
    """The folder for locks and logs, which name this machine and so are never published."""
    folder = plan.results / ".nightly"
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder


@contextlib.contextmanager
def one_at_a_time(plan: NightPlan, say: Progress) -> Iterator[None]:
    """A second nightly on the same machine waits, and then compares with the first."""
    lock = private_folder(plan) / f"{quote(socket.gethostname(), safe='')}.lock"
    if locks.is_held(lock):
        say("waiting for another nightly on these results")
    with locks.locked(lock):
        yield


def _hardware() -> str:
    """This needs no torch, so that a failed build is filed with its machine's other runs."""
    for paths, label in (
        (sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")), "Model"),
        ([Path("/proc/cpuinfo")], "model name"),
    ):
        with contextlib.suppress(OSError, IndexError):
            return str(re.findall(rf"(?m)^{label}\s*:\s*(.+)$", paths[0].read_text())[0].strip())
    return platform.machine()
