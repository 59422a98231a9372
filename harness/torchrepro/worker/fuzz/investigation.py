"""Shrinking a suspect. Each trial runs in a fork, since any of them may crash or hang."""

from __future__ import annotations

import functools
import multiprocessing
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Callable

import torch

from torchrepro.shared.calls import patterns, reduction_passes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.reduction_passes import CallReducer, ReductionPass
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.fuzzing import InvestigateTask, SuspectShrunk
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators import names
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import causes, extremes, metamorphic, trials
from torchrepro.worker.fuzz.generators import chains
from torchrepro.worker.ops import reducing


def investigate(task: InvestigateTask, send: Callable[[SuspectShrunk], None]) -> None:
    call, seed = decode(Call, task.suspect.call), task.suspect.seed
    forked = _ForkedJudge()
    judge = functools.partial(forked, seed=seed)
    judgement = judge(call)
    if call.kernel:  # It checks few of its sizes, so a smaller call may fail as an invalid one.
        trigger = (*reduction_passes.conditions(call), f"seen with {reduction_passes.shapes(call)}")
        if judgement.outcome.failed:
            seen = Investigation(call, judgement, seed, reproduces=True, trigger=trigger)
            send(SuspectShrunk(encode(seen), task.suspect.cause))
        return
    if not judgement.outcome.failed and (second := metamorphic.after_dense(call)):
        forked.end()  # It has a plan for this call's own layout by now.
        call, judgement = second, judge(second)
    if not judgement.outcome.failed:
        return
    send(SuspectShrunk(encode(Investigation(call, judgement, seed)), task.suspect.cause))
    is_chain = call.operator in chains.NAMES
    first: list[ReductionPass] = [_shorten_chain] if is_chain else []
    first += [patterns.use_ordinary_values] if extremes.without(call) != call else []
    found = reducing.investigate(
        call,
        seed=seed,
        seconds=task.seconds * (2 if is_chain else 1),  # A chain has statements as well as sizes.
        judge=forked,
        first_passes=first,
    )
    judge = functools.partial(forked, seed=found.seed)
    if found.judgement.outcome.failed:
        send(SuspectShrunk(encode(found), causes.of(found.call, found.judgement, judge)))


def _shorten_chain(reducer: CallReducer) -> None:
    reducer.keep_first(each for _, each in chains.with_one_view(reducer.best))
    reducer.keep_while(chains.shorter)


class _ForkedJudge:
    """One fork serves until a call kills it or faults the GPU."""

    def __init__(self) -> None:
        self._fork: tuple[BaseProcess, Connection] | None = None

    def __call__(self, call: Call, seed: int) -> Judgement:
        process, pipe = self._fork = self._fork or self._start()
        found: Judgement | None = None
        has_run = False
        try:
            pipe.send((call, seed))
            while (message := pipe.recv()) is None:
                has_run = True
            answer: tuple[Judgement, bool] = message
            found, is_sound = answer
            if is_sound:
                return found
        except (EOFError, OSError):
            pass
        process.join()
        self._fork = None
        if found or has_run or process.exitcode == -signal.SIGKILL:
            return found or Judgement(Outcome.INCONCLUSIVE)
        return Judgement(Outcome.TIMEOUT if process.exitcode == -signal.SIGPROF else Outcome.CRASH)

    def end(self) -> None:
        if self._fork:
            self._fork[0].kill()
            self._fork[0].join()
        self._fork = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        near, far = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(far,), daemon=True
        )
        process.start()
        far.close()
        return process, near

    def _serve(self, pipe: Connection) -> None:
        """It says when the call has run, since a death after that is the reference's."""
        torch.set_num_threads(VariantInfo().threads)
        while True:
            call, seed = pipe.recv()
            try:
                if call.compiled or call.kernel or call.operator.endswith(names.PAST_2G):
                    found = trials.judge(call, seed, on_return=lambda: pipe.send(None))
                else:
                    error = trials.run(call, seed).error
                    pipe.send(None)
                    found = (
                        trials.of_error(call, seed, error) if error else trials.judge(call, seed)
                    )
            except Exception:  # Shrinking can describe a call that cannot be built.
                found = trials.REFUSED
            is_sound = exceptions.gpu_fault() is None
            pipe.send((found, is_sound))
            if not is_sound:
                return
