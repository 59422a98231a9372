"""One run: workers take rounds until the time is up, and look into each new cause at once."""

import concurrent.futures
import contextlib
import dataclasses
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from torchrepro.features.fuzz import catalogue, confirming, schedule
from torchrepro.features.fuzz.children import FuzzChildren
from torchrepro.features.fuzz.plans import WORKER_GIB, FuzzPlan, FuzzTally
from torchrepro.model.changes.nights import FuzzFinding
from torchrepro.model.errors import StackError
from torchrepro.model.text import Progress
from torchrepro.services.execution.runner import Runner
from torchrepro.services.execution.supervision import Transcript
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.fuzzing import Round, RoundTask, Suspect
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import COMPILING_S
from torchrepro.shared.messages.tasks import Raised

_TICK_S = 0.25
_ROUND_S = 180.0
"""The child limits each call's own time. This limit is for one that waits, using none."""
_HUGE_GIB = 20.0
_MOST_TRIES = 3
"""How many suspects of one cause are looked into."""
_EFFORT_OF_A_DEATH = {"cpu": 30.0, "cuda": 300.0}
_EFFORT_OF_A_HANG = 5000.0
_MOST_FAILED_STARTS = 5


def run(
    runner: Runner, plan: FuzzPlan, say: Progress, show: Callable[[FuzzTally], None]
) -> FuzzTally:
    """`show` is called a few times a second. Ctrl-C ends the run, with what it has found."""
    with tempfile.TemporaryDirectory() as spare:
        found = catalogue.gather(runner, plan, Path(spare), say)
        return _Campaign(runner, plan, found, say).run(show)


class _Campaign:
    def __init__(
        self, runner: Runner, plan: FuzzPlan, found: catalogue.Catalogue, say: Progress
    ) -> None:
        self._runner, self._plan, self._folder, self._say = runner, plan, found.folder, say
        eager, compiled = found.operators.weights, found.operators.compiled_weights
        groups = schedule.groups(plan.modes)
        weights = {group: compiled if group[0].compiled else eager for group in groups}
        self._schedule = schedule.Schedule(plan.seed, weights)
        self._tally = FuzzTally(notes=list(found.notes))
        self._gib = _HUGE_GIB if plan.huge else WORKER_GIB
        self._lock = threading.Lock()
        self._tries: Counter[confirming.Lead] = Counter()
        self._claimed: set[confirming.Lead] = set()
        """Those that have a finding, or that a worker is looking into."""
        self._workers: list[FuzzChildren] = []
        self._stopped = threading.Event()
        self._failed_starts = 0
        self._has_failed_itself = False
        for mode in plan.modes:  # A compiler's warm-up is no part of the budget.
            runner.server_for(mode).new_connection().close()
        self._start = time.monotonic()

    def run(self, show: Callable[[FuzzTally], None]) -> FuzzTally:
        with concurrent.futures.ThreadPoolExecutor(self._plan.workers) as pool:
            pending = {pool.submit(self._work, each) for each in range(self._plan.workers)}
            try:
                while pending:
                    done, pending = concurrent.futures.wait(pending, _TICK_S)
                    for each in done:
                        each.result()
                    self._tally.seconds = time.monotonic() - self._start
                    with self._lock:
                        show(self._tally)
            except KeyboardInterrupt:
                self._tally.is_interrupted = True
            finally:
                self._stopped.set()
                while concurrent.futures.wait(pending, 0.05).not_done:
                    for worker in self._workers:
                        worker.interrupt()
        for finding in self._tally.findings:
            self._tally.doubts.pop(finding.cause, None)
        return self._tally

    def _is_over(self) -> bool:
        is_late = time.monotonic() - self._start >= self._plan.seconds
        has_enough = self._plan.calls is not None and self._tally.calls >= self._plan.calls
        return is_late or has_enough or self._stopped.is_set()

    def _work(self, number: int) -> None:
        own = Runner(self._runner.interpreter, session=self._runner.session)
        with own, contextlib.closing(FuzzChildren(own, number)) as children:
            self._workers.append(children)
            while not self._is_over():
                with self._lock:
                    stream = self._schedule.take()
                if stream is None:
                    return
                for suspect in self._round(children, stream):
                    self._look_into(own, children, suspect)

    def _round(self, children: FuzzChildren, stream: schedule.Stream) -> list[Suspect]:
        """If a call ends the child, a new one takes the round's other steps."""
        mode, plan = stream.modes[0], self._plan
        task = RoundTask(
            str(self._folder),
            stream.operator,
            stream.round_seed,
            stream.modes,
            tuple(sorted(stream.kernels)),
            samples_only=bool(plan.like),
            huge=plan.huge,
        )
        seconds = _ROUND_S + (COMPILING_S if mode.compiled or plan.huge else 0)
        suspects: list[Suspect] = []
        kernels: list[str] = []
        effort = 0.0
        while True:
            transcript = children.run(task, mode, seconds, self._gib)
            if self._stopped.is_set():
                break
            done = self._account_for(transcript)
            effort += done.effort
            kernels += done.kernels
            suspects += done.suspects
            if transcript.is_idle:
                break
            outcome = _ending(transcript)
            effort += _EFFORT_OF_A_DEATH[mode.device]
            effort += _EFFORT_OF_A_HANG if outcome in (Outcome.TIMEOUT, Outcome.OOM) else 0
            if done.running and outcome in (Outcome.CRASH, Outcome.TIMEOUT):
                ending = encode(Judgement(outcome))
                cause = f"{done.running.cause}: {outcome.value}"
                suspects.append(dataclasses.replace(done.running, judgement=ending, cause=cause))
            if not done.step or done.step < task.first_step or self._is_over():
                break
            task = dataclasses.replace(task, first_step=done.step + 1)
        with self._lock:
            if mode.device == "cuda":
                self._tally.gpus.add(children.device(mode).identity)
            self._schedule.give_back(stream, effort, kernels)
        return suspects

    def _account_for(self, transcript: Transcript) -> Round:
        done, raised = transcript.last(Round), transcript.last(Raised)
        with self._lock:
            self._failed_starts = 0 if done and not raised else self._failed_starts + 1
            why = raised.message if raised else transcript.output.strip()[-400:]
            if self._failed_starts >= _MOST_FAILED_STARTS and not self._tally.calls:
                raise StackError(f"no call can be made: {why or 'each worker dies as it starts'}")
            if raised and not self._has_failed_itself:
                self._has_failed_itself = True
                self._tally.notes.append(
                    f"a round failed in torchrepro itself: {why} ({raised.location})"
                )
            self._tally.add(done or Round())
        return done or Round()

    def _look_into(self, runner: Runner, children: FuzzChildren, suspect: Suspect) -> None:
        cause, stack = suspect.cause, self._runner.stack
        call, judgement = decode(Call, suspect.call), decode(Judgement, suspect.judgement)
        lead = (cause, confirming.advisory(call, judgement, stack))
        with self._lock:
            self._tally.failing_calls[cause] += 1
            if not self._claim(lead):
                return
        try:
            shrunk = confirming.shrink(children, suspect, self._gib)
            small = shrunk.investigation
            known = confirming.advisory(call, small.judgement, stack, small.call)
            with self._lock:  # The smallest form can turn out to be a fault that is known already.
                if lead[1] and known != lead[1]:  # A later suspect may be what this one resembled.
                    self._claimed.discard(lead)
                    lead = (cause, known)
                    self._claimed.add(lead)
                if self._absorb(cause, (shrunk.cause, known)):
                    return
            if self._stopped.is_set():
                raise confirming.Unconfirmed("the run was interrupted")
            outcome = confirming.confirm(runner, shrunk)
        except confirming.Unconfirmed as why:
            with self._lock:
                self._claimed.discard(lead)
                self._tally.doubts[cause] = (
                    "the run was interrupted" if self._stopped.is_set() else str(why)
                )
            return
        with self._lock:
            if not self._absorb(cause, (shrunk.cause, known)):
                self._tally.doubts.pop(cause, None)
                self._claimed.add((shrunk.cause, known))
                self._announce(confirming.keep(self._plan.out, shrunk, outcome, stack, known))

    def _claim(self, lead: confirming.Lead) -> bool:
        cause, known = lead
        is_taken = lead in self._claimed if known else any(cause == e for e, _ in self._claimed)
        if is_taken or self._tries[lead] >= _MOST_TRIES or self._stopped.is_set():
            return False
        self._tries[lead] += 1
        self._claimed.add(lead)
        return True

    def _absorb(self, first_cause: str, lead: confirming.Lead) -> bool:
        """Whether an earlier finding stands for this one."""
        findings = confirming.absorbed(self._tally.findings, lead)
        if findings is not None:
            self._tally.findings = findings
            self._tally.doubts.pop(first_cause, None)
        return findings is not None

    def _announce(self, finding: FuzzFinding) -> None:
        self._tally.findings.append(finding)
        self._say(f"found: {finding.headline} ({finding.case})")


def _ending(transcript: Transcript) -> Outcome | None:
    """None if the child left by itself, or was killed from outside."""
    if transcript.stopped_for:
        return transcript.stopped_for
    if transcript.status == -signal.SIGPROF:
        return Outcome.TIMEOUT
    outside = (None, 0, -signal.SIGKILL, -signal.SIGTERM)
    return None if transcript.status in outside else Outcome.CRASH
