"""A case on several ranks. The cell's process is rank 0, and its forks are the others.

The forks set the case up and call its step whenever rank 0 does. The judge sees one step, with the
outputs of every rank, and a reference in which the ranks take turns with no process group.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import faulthandler
import io
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torchrepro.worker.cases import exceptions, outputs
from torchrepro.worker.cases.exceptions import CaseError, RankError
from torchrepro.worker.cases.loaded_case import LoadedCase, seed_everything
from torchrepro.worker.cases.make import Make, Skipped
from torchrepro.worker.cases.spec import CaseFunction, Step
from torchrepro.worker.process import descendants

# gloo raises at once when a rank is gone. NCCL, and a rank that waits in Python, never do.
_PATIENCE_S = 5.0
_NEWS_S = 0.5
_JOIN, _SET_UP, _STEP = "join", "set up", "step"


@contextlib.contextmanager
def running(subject: LoadedCase, path: str, stem: str) -> Iterator[LoadedCase]:
    """The case as the judge sees it. Enter before CUDA starts, which no fork survives.

    Once left, only its reference can run. `stem` starts the name of a scratch file.
    """
    if not dist.is_available():
        raise Skipped("this torch has no torch.distributed")
    if subject.device == "cuda" and not dist.is_nccl_available():
        raise Skipped("this torch has no NCCL")
    group = _Group(subject, path, f"{stem}-{os.getpid()}.store")
    own = subject.options.reference
    reference = _in_turn(own, subject) if callable(own) else own
    options = dataclasses.replace(subject.options, reference=reference)
    try:
        group.start()
        yield dataclasses.replace(subject, function=group.set_up, options=options)
    finally:
        group.end()


def _in_turn(function: CaseFunction, subject: LoadedCase) -> CaseFunction:
    def set_up(make: Make, **arguments: Any) -> Step:
        makes = [copy.copy(make) for _ in range(subject.options.ranks)]
        steps = []
        for rank, own in enumerate(makes):
            own.rank = rank
            seed_everything(subject.seed)
            steps.append(function(own, **arguments))

        def step() -> dict[str, torch.Tensor]:
            returned = [_named(each()) for each in steps]
            make.depends_on_mode = any(each.depends_on_mode for each in makes)
            return _together(returned)

        return step

    return set_up


def _named(returned: object) -> dict[str, torch.Tensor]:
    """A rank may have nothing to show."""
    is_empty = returned is None or (isinstance(returned, dict) and not returned)
    return {} if is_empty else outputs.named(returned)


def _loaded(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), "cpu", weights_only=True)


def _together(by_rank: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {f"{name}_rank{n}": each for n, own in enumerate(by_rank) for name, each in own.items()}


class _Group:
    def __init__(self, subject: LoadedCase, path: str, store: str) -> None:
        self._subject, self._path, self._store = subject, path, store
        self._pids: list[int] = []
        self._pipes: list[Connection] = []
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._has_ended = threading.Event()

    def start(self) -> None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
        for rank in range(1, self._subject.options.ranks):
            near, far = Pipe()
            if not (pid := os.fork()):
                near.close()
                self._serve(rank, far)
            far.close()
            self._pids.append(pid)
            self._pipes.append(near)
        for rank in range(1, self._subject.options.ranks):
            threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
        self._on_all(_JOIN, lambda: self._join(0))

    def end(self) -> None:
        self._has_ended.set()
        for pid in self._pids:
            descendants.kill(pid)
        if dist.is_initialized() and self._subject.device == "cpu":  # NCCL would wait for the dead.
            dist.destroy_process_group()

    def set_up(self, make: Make, **arguments: Any) -> Step:
        if make.is_reference:
            return _in_turn(self._subject.function, self._subject)(make, **arguments)
        if self._has_ended.is_set():
            raise CaseError("its ranks have ended, so the step cannot run again")
        step = self._on_all(_SET_UP, lambda: self._subject.set_up(make))[0]

        def on_every_rank() -> dict[str, torch.Tensor]:
            own, *others = self._on_all(_STEP, lambda: _named(step()))
            return _together([own, *map(_loaded, others)])

        return on_every_rank

    def _join(self, rank: int) -> None:
        on_gpu, ranks = self._subject.device == "cuda", self._subject.options.ranks
        if on_gpu:
            torch.cuda.set_device(rank)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, f"file://{self._store}", rank=rank, world_size=ranks)

    def _on_all(self, order: str, own: Callable[[], Any]) -> list[Any]:
        """What each rank gives. Another rank's failure comes first, as the cause of rank 0's."""
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # Its listener says why it is gone.
                pipe.send(order)
        try:
            given = {0: own()}
        except Exception:
            with contextlib.suppress(queue.Empty):
                for _ in self._pipes:
                    self._reply(_NEWS_S)
            raise
        given.update(self._reply(None) for _ in self._pipes)
        return [given[rank] for rank in sorted(given)]

    def _reply(self, timeout: float | None) -> tuple[int, Any]:
        rank, reply = self._replies.get(timeout=timeout)
        if isinstance(reply, RankError):
            raise reply from None
        return rank, reply

    def _listen(self, rank: int) -> None:
        """In a thread, since rank 0 may be waiting for that rank in a collective."""
        reply = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                reply = self._pipes[rank - 1].recv()
                self._replies.put((rank, reply))
        if self._has_ended.is_set():
            return
        status = os.waitstatus_to_exitcode(os.waitpid(self._pids[rank - 1], 0)[1])
        if isinstance(reply, RankError) and self._has_ended.wait(_PATIENCE_S):
            return
        why = reply.raised.message if isinstance(reply, RankError) else f"status {status}"
        print(f"Unable to go on without rank {rank}, which ended with {why}", flush=True)
        if status < 0:  # The cell ends as that rank did.
            faulthandler.disable()
            signal.raise_signal(-status)
        os._exit(status if status > 0 else 1)

    def _serve(self, rank: int, pipe: Connection) -> NoReturn:
        try:
            descendants.die_with_parent()
            # A fork rebuilds torch's pool on first use, which aborts if gloo's threads race for it.
            torch.set_num_threads(self._subject.options.threads)
            while order := pipe.recv():
                saved = io.BytesIO()
                if order == _JOIN:
                    self._join(rank)
                elif order == _SET_UP:
                    make = self._subject.make()
                    make.rank = rank
                    step = self._subject.set_up(make)
                else:
                    torch.save({name: each.clone() for name, each in _named(step()).items()}, saved)
                pipe.send(saved.getvalue())
        except BaseException as error:
            pipe.send(exceptions.of_rank(error, rank, self._path))
        finally:
            os._exit(1)
