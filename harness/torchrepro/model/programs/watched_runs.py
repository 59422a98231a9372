"""What the processes of a watched program wrote down, and how the program ended."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from torchrepro.shared.logs.watch_log import Activity, Began, Ended, Failure, TorchLoaded

T = TypeVar("T")

_FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


@dataclass(frozen=True)
class Process:
    began: Began
    entries: tuple[object, ...]
    in_flight: tuple[tuple[Activity, int], ...] = ()
    """What its threads were doing as it ended, with the number of each call, the latest last."""
    fatal: str = ""
    """Python's own account of a fatal signal."""
    is_cut_short: bool = False
    finished_last: int = 0
    """The number of the last call to return, if its observer noted that."""

    @property
    def pid(self) -> int:
        return self.began.pid

    @property
    def is_main(self) -> bool:
        return self.began.is_main

    @property
    def rank(self) -> int | None:
        return self.began.rank

    @property
    def torch(self) -> str | None:
        return next((each.version for each in self.all(TorchLoaded)), None)

    @property
    def ended(self) -> Ended | None:
        return next(iter(self.all(Ended)), None)

    def all(self, kind: type[T]) -> list[T]:
        return [each for each in self.entries if isinstance(each, kind)]

    def crash(self, status: int) -> str | None:
        """The fatal signal that ended it before its program had, given the first one's status."""
        if self.ended is not None:
            return None
        if self.is_main and -status in _FATAL:
            return death(status)
        first = self.fatal.partition("\n")[0].removeprefix("Fatal Python error: ")
        return f"killed: {first}" if first else None


@dataclass(frozen=True)
class Ending:
    status: int = 0
    """Negative for a signal."""
    failure: Failure | None = None
    interrupted: bool = False
    stopped: bool = False

    @property
    def is_clean(self) -> bool:
        return not (self.status or self.failure or self.interrupted)

    @property
    def words(self) -> str:
        if self.interrupted:
            return "was interrupted"
        if self.failure:
            where = f" at {self.failure.place.line}" if self.failure.place else ""
            return f"raised{where}: {self.failure.message.splitlines()[0]}"
        if self.status:
            return ("was " if self.status < 0 else "") + death(self.status)
        return "was stopped" if self.stopped else "ran to its end"


def ending(processes: Sequence[Process], status: int, *, interrupted: bool = False) -> Ending:
    """`processes` are in the order in which they ended."""
    ends = [(each, each.ended) for each in processes if each.ended]
    main = next((end for each, end in ends if each.is_main), None)
    failures = [end.failure for _, end in ends if end.failure]
    failure = main.failure if main else None
    if failure is None or _is_relayed(failure):
        # A launcher only says that a rank has failed. The first rank to fail has the real error.
        failure = failures[0] if failures and failure else None
    if main and not main.failure and status < 0:
        status = 0  # The program had ended, so this is from looking into a finding.
    return Ending(
        status,
        failure,
        interrupted or bool(main and main.interrupted),
        any(end.stopped for _, end in ends),
    )


def death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"


def _is_relayed(failure: Failure) -> bool:
    relays = ("ChildFailedError", "ProcessRaisedException", "CalledProcessError")
    return failure.message.startswith(relays)
