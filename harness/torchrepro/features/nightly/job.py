"""A night's jobs: each is an environment's run, its comparison with the last, and its report."""

import contextlib
import dataclasses
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from torchrepro.features.nightly import baseline, fuzzing, plans, triage
from torchrepro.features.nightly.plans import NightPlan
from torchrepro.model import versions
from torchrepro.model.cells.records import Run, by_id
from torchrepro.model.changes.nights import JobReport, JobStatus
from torchrepro.model.environments import Environment
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.services import environments, locks
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import Runner
from torchrepro.services.history import nights, store
from torchrepro.services.history.attempts import Attempt

_MOST_MESSAGE = 2000
_GRACE_S = 10


def run_here(plan: NightPlan, environments: Sequence[str], say: Progress) -> list[JobReport]:
    """On this machine, one environment after another."""
    reports = []
    for name in environments:
        report = plans.new_report(name, _hardware())
        tell = prefixed(say, report.environment)
        nights.write(plan.results, report)
        with guarded(plan, report, tell):
            if refresh(plan, name, report, tell).status is not JobStatus.UNBUILT:
                perform(plan, name, report, tell)
        reports.append(nights.reread(plan.results, report))
    return reports


def prefixed(say: Progress, name: str) -> Progress:
    return lambda line: say(f"[{name}] {line}")


@contextlib.contextmanager
def guarded(plan: NightPlan, report: JobReport, say: Progress) -> Iterator[None]:
    """Whatever ends a job, its report says so, and only an interrupt ends the other jobs."""
    try:
        yield
    except KeyboardInterrupt:
        stopped(plan, report, "the job was interrupted or cancelled")
        raise
    except (UserError, OSError) as error:
        stopped(plan, report, str(error))
    except Exception as error:
        say(traceback.format_exc())
        stopped(plan, report, f"a fault in torchrepro: {error!r}")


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


def refresh(plan: NightPlan, name: str, report: JobReport, say: Progress) -> JobReport:
    """Build the environment if need be. The report that comes back is UNBUILT if that failed."""
    try:
        environment = environments.find(name)
        if environment.torch or environment.cudnn:
            environments.prepare(environment, say, refresh=can_move(environment))
    except (UserError, OSError) as error:
        return ended(plan, report, JobStatus.UNBUILT, str(error))
    return report


def can_move(environment: Environment) -> bool:
    """An environment pinned to its patch is never looked up again, so it needs no network."""
    return any(
        wanted == versions.LATEST or len(versions.parse(wanted).release) < 3
        for wanted in (environment.torch, environment.cudnn)
        if wanted
    )


def perform(plan: NightPlan, name: str, report: JobReport, say: Progress) -> JobReport:
    with contextlib.ExitStack() as held:
        try:
            environment = environments.find(name)
            interpreter = environments.prepare(environment, say)
            runner = held.enter_context(Runner(interpreter, plan.settings))
            say(f"running the suite on {runner.stack.lines()[0]}")
        except (UserError, OSError) as error:
            return ended(plan, report, JobStatus.UNBUILT, str(error))
        problem = _run_suite(plan, name, report, runner.session)
        run = _run_of(plan, report)
        if run is None or not run.finished:
            return stopped(plan, report, problem)
        before = baseline.read(plan.results, run)
        report = baseline.compared(report, before, run)
        nights.write(plan.results, report)  # A kill during the reruns must not lose the failures.
        cells = by_id(run.cells)
        new = [cells[each.id] for each in report.findings]
        findings = triage.examine(new, before, environment, runner, plan, say)
        report = _cleaned(plan, dataclasses.replace(report, findings=findings))
        if plan.fuzz:
            report = fuzzing.perform(plan, plan.fuzz, report, runner, say)
    return ended(plan, report, JobStatus.DONE)


def stopped(plan: NightPlan, report: JobReport, why: str) -> JobReport:
    """Close the report of a job that did not finish. The cells that it got through still count."""
    with contextlib.suppress(UserError):
        if (stored := nights.reread(plan.results, report)).fuzz:
            return ended(plan, stored, JobStatus.STOPPED, why)  # All but its fuzzing was complete.
    if run := _run_of(plan, report):
        report = baseline.compared(report, baseline.read(plan.results, run), run)
    return ended(plan, report, JobStatus.STOPPED, why)


def stop_on_sigterm() -> None:
    """Treat it as Ctrl-C, so that the suite's processes end and the report says what happened."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def ended(
    plan: NightPlan, report: JobReport, status: JobStatus, message: str | None = None
) -> JobReport:
    report = _cleaned(plan, dataclasses.replace(report, status=status, message=message))
    nights.write(plan.results, report)
    if not store.as_stored(plan.results / f"{report.run}.jsonl").exists():
        Attempt(plan.results, report.environment).record_failure(report.message or status.value)
    return report


def _cleaned(plan: NightPlan, report: JobReport) -> JobReport:
    """Without this machine's names and paths."""
    clean = machine.redactor([plan.results]).text
    findings = tuple(
        dataclasses.replace(each, bisect=each.bisect and clean(each.bisect)[:_MOST_MESSAGE])
        for each in report.findings
    )
    message = report.message and clean(report.message)[:_MOST_MESSAGE]
    return dataclasses.replace(report, message=message, findings=findings)


def _run_of(plan: NightPlan, report: JobReport) -> Run | None:
    try:
        return store.read_run(plan.results / f"{report.run}.jsonl")
    except UserError:
        return None


def _run_suite(plan: NightPlan, name: str, report: JobReport, session: str) -> str:
    """Returns how the suite ended. It gets a new process, since pytest runs only once in each."""
    command = [sys.executable, "-m", "torchrepro", "run", f"--env={name}", *plan.words()]
    variables = {**os.environ, "TORCHREPRO_SESSION": session, "TORCHREPRO_RUN_ID": report.id}
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            status = child.wait()
        finally:
            _end(child)
        if status < 0:
            return f"the suite was killed by signal {-status}"
        log.seek(max(log.tell() - _MOST_MESSAGE, 0))
        last = log.read().decode(errors="replace").strip().splitlines()[-6:]
    return "\n".join([f"the suite stopped with status {status}", *last])


def _end(child: subprocess.Popen[bytes]) -> None:
    child.send_signal(signal.SIGINT)
    try:
        child.wait(_GRACE_S)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
