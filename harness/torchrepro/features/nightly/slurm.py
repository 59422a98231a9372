"""A nightly on a cluster: one Slurm job for each environment and GPU type."""

import contextlib
import dataclasses
import math
import operator
import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrepro.features.nightly import job, plans
from torchrepro.features.nightly.plans import NightPlan
from torchrepro.model.changes.nights import JobReport, JobStatus
from torchrepro.model.environments import name_of
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.services.history import nights

ANY_GPU = "any"
_SUITE_MINUTES = 240
_POLL_S = (1.0, 30.0)
_FILE_DELAY_S = 5  # A node's last write may take a moment to show on a network file system.
_KEEP_LOGS_S = 14 * 86400


@dataclass(frozen=True)
class Cluster:
    gpus: tuple[str, ...] = ()
    sbatch: Mapping[str, str | bool] = field(default_factory=dict)
    wait_hours: float = 20.0

    def place(self, gpu: str | None) -> str:
        kinds = [gpu, self.sbatch.get("partition"), self.sbatch.get("constraint")]
        return " ".join(["Slurm", *(str(each) for each in kinds if each)])

    def options(self, gpu: str | None, fuzzing_s: float = 0) -> dict[str, str | bool]:
        # A requeued job would write a second run into the first one's file.
        own: dict[str, str | bool] = {"cpus-per-task": "4", "no-requeue": True}
        own["time"] = str(_SUITE_MINUTES + math.ceil(fuzzing_s / 60))
        if gpu:
            own["gres"] = "gpu:1" if gpu == ANY_GPU else f"gpu:{gpu}:1"
        return own | dict(self.sbatch)


def whole_minutes(limit: str | bool) -> int:
    """A time limit in any of sbatch's forms. submitit calculates with it, and so needs a number."""
    if str(limit).lower() in ("unlimited", "infinite"):
        return 0  # This is sbatch's number for no limit.
    found = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", str(limit))
    if found is None:
        raise UserError(f"--sbatch time: {limit!r} is no time limit, such as 90, 1:30:00 or 1-12")
    parts = list(map(int, found[2].split(":")))
    starts_with_hours = found[1] is not None or len(parts) == 3
    seconds = sum(map(operator.mul, parts, (3600, 60, 1) if starts_with_hours else (60, 1)))
    return int(found[1] or 0) * 1440 + math.ceil(seconds / 60)


def require() -> Any:
    try:
        import submitit
    except ImportError:
        raise UserError("--slurm needs submitit: install torchrepro with its slurm extra") from None
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if shutil.which(program) is None:
            raise UserError(f"--slurm needs {program} on PATH; leave it out to run on this machine")
    return submitit


def run(
    plan: NightPlan, environments: Sequence[str], cluster: Cluster, say: Progress
) -> list[JobReport]:
    logs = job.private_folder(plan) / "slurm"
    _forget_old(logs)
    reports: list[JobReport] = []
    waiting: dict[str, JobReport] = {}
    why = f"the Slurm job had not finished after {cluster.wait_hours:g} hours, and was cancelled"
    try:
        for name in environments:
            tell = job.prefixed(say, name_of(name))
            # It is built once, here: nodes may have no network, and all need the same versions.
            built = None
            for gpu in cluster.gpus or [None]:
                reports.append(report := plans.new_report(name, cluster.place(gpu)))
                nights.write(plan.results, report)
                with job.guarded(plan, report, tell):
                    built = built or job.refresh(plan, name, report, tell)
                    if built.status is JobStatus.UNBUILT:
                        job.ended(plan, report, built.status, built.message)
                        continue
                    options = cluster.options(gpu, plan.fuzz.seconds if plan.fuzz else 0)
                    number = _submit(plan, name, report, logs, options)
                    waiting[number] = report
                    tell(f"Slurm job {number}" + (f" for {gpu}" if gpu else ""))
        _wait(plan, waiting, time.monotonic() + cluster.wait_hours * 3600, say)
    except BaseException:
        why = "the nightly was interrupted, and cancelled its Slurm job"
        raise
    finally:
        if waiting:
            _ask("scancel", *waiting)
        for report in waiting.values():
            _close(plan, report, why)
    return [nights.reread(plan.results, report) for report in reports]


def on_node(plan: NightPlan, name: str, report: JobReport) -> None:
    job.stop_on_sigterm()  # submitit ignores it, which would leave a cancelled job running.
    with contextlib.suppress(KeyboardInterrupt), job.guarded(plan, report, print):
        job.perform(plan, name, report, print)


def _submit(
    plan: NightPlan, name: str, report: JobReport, logs: Path, options: Mapping[str, Any]
) -> str:
    submitit = require()
    executor = submitit.SlurmExecutor(logs, max_num_timeout=0)
    rest = dict(options)
    executor.update_parameters(
        job_name=f"torchrepro-{report.environment}",
        time=whole_minutes(rest.pop("time")),
        stderr_to_stdout=True,
        additional_parameters=rest,
        srun_args=[f"--cpus-per-task={rest['cpus-per-task']}"],  # Slurm 22.05 does not pass it on.
    )
    plan = dataclasses.replace(plan, require_cuda=plan.require_cuda or "gres" in options)
    try:
        return str(executor.submit(on_node, plan, name, report).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {error}") from None


def _wait(plan: NightPlan, waiting: dict[str, JobReport], deadline: float, say: Progress) -> None:
    """This asks squeue. submitit asks sacct, and so waits for ever where accounting is off."""
    pause = _POLL_S[0]
    while waiting and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.1, _POLL_S[1])
        queue = _ask("squeue", "--all", "--noheader", "--format=%i", f"--user={os.getuid()}")
        if queue is None:
            say("squeue does not answer; trying again")
            continue
        for number in waiting.keys() - set(queue.split()):
            if nights.reread(plan.results, waiting[number]).status is JobStatus.STARTED:
                time.sleep(_FILE_DELAY_S)
            why = f"Slurm job {number} ended early: cancelled, out of time or memory, or node lost"
            _close(plan, report := waiting.pop(number), why)
            status = nights.reread(plan.results, report).status
            say(f"[{report.environment}] Slurm job {number}: {status.value}")


def _close(plan: NightPlan, report: JobReport, why: str) -> None:
    if nights.reread(plan.results, report).status is JobStatus.STARTED:
        job.stopped(plan, report, why)


def _ask(*command: str) -> str | None:
    # The user's own SQUEUE_ settings could hide a running job.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.check_output(command, env=variables, text=True, timeout=120)
    except subprocess.SubprocessError:
        return None


def _forget_old(logs: Path) -> None:
    for path in logs.glob("*"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _KEEP_LOGS_S:
                path.unlink()
