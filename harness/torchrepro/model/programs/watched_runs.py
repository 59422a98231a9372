"""What the processes of a watched program wrote down, and how the program ended."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torchrepro.model.cells import signatures
from torchrepro.shared.logs.check_log import NewCall
from torchrepro.shared.logs.watch_log import (
    Activity,
    Began,
    Dismissed,
    Ended,
    Failure,
    ThreadRaised,
    TorchLoaded,
)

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
        return self.fatal_signal

    @property
    def fatal_signal(self) -> str | None:
        first = self.fatal.partition("\n")[0].removeprefix("Fatal Python error: ")
        return f"killed: {first}" if first else None


@dataclass(frozen=True)
class Ending:
    status: int = 0
    """Negative for a signal."""
    failure: Failure | None = None
    interrupted: bool = False
    stopped: bool = False
    casualty: str | None = None
    """A thread or a child process that ended badly, as the rest of a sentence about "it"."""

    @property
    def is_clean(self) -> bool:
        return not (self.status or self.failure or self.interrupted or self.casualty)

    def is_like(self, other: Ending) -> bool:
        """Whether both are one failure, though two releases may word it differently."""
        if self.failure and other.failure:
            places = [each.place and each.place.line for each in (self.failure, other.failure)]
            kinds = [each.message.partition(":")[0] for each in (self.failure, other.failure)]
            return places[0] == places[1] and kinds[0] == kinds[1]
        return signatures.of_message(self.words) == signatures.of_message(other.words)

    @property
    def words(self) -> str:
        if self.interrupted:
            return "was interrupted"
        if self.failure:
            return _raised(self.failure)
        if self.status:
            return ("was " if self.status < 0 else "") + death(self.status)
        return self.casualty or ("was stopped" if self.stopped else "ran to its end")


def ending(processes: Sequence[Process], status: int, *, interrupted: bool = False) -> Ending:
    """`processes` are in the order in which they ended."""
    ends = [(each, each.ended) for each in processes if each.ended]
    main = next((end for each, end in ends if each.is_main), None)
    failures = [end.failure for _, end in ends if end.failure]
    failure = main.failure if main else None
    if status and not any(each.is_main for each in processes):  # A shell passes on only a status.
        failure = failures[-1] if failures else None
        status = 128 - status if status - 128 in signal.valid_signals() else status
    if failure is None or _is_relayed(failure):
        # A launcher only says that a rank has failed. The first rank to fail has the real error.
        failure = failures[0] if failures and failure else None
    if stopped := [end for _, end in ends if end.stopped]:  # The watch has killed the others.
        status = 0 if status == -signal.SIGKILL else status
        failure = failure or next((end.failure for end in stopped if end.failure), None)
    return Ending(
        status,
        failure,
        interrupted or bool(main and main.interrupted),
        bool(stopped),
        next(_casualties(processes, bool(stopped)), None),
    )


def _casualties(processes: Sequence[Process], was_stopped: bool) -> Iterator[str]:
    """A child that never used torch may be a probe that is meant to fail."""
    dismissed = {each.pid for process in processes for each in process.all(Dismissed)}
    for process in processes:
        yield from (f"had a thread that {_raised(e.failure)}" for e in process.all(ThreadRaised))
        end, has_worked = process.ended, bool(process.all(NewCall))
        if process.is_main or not (has_worked or process.torch or (end and end.status)):
            continue
        if process.fatal_signal:
            yield f"had a child process that was {process.fatal_signal}"
        elif end and end.failure:
            yield f"had a child process that {_raised(end.failure)}"
        elif not has_worked or process.pid in dismissed:
            continue
        elif end and end.status:
            yield f"had a child process that {death(end.status)}"
        elif not end and not was_stopped:
            yield "had a child process that was killed, or is still running"


def _raised(failure: Failure) -> str:
    where = f" at {failure.place.line}" if failure.place else ""
    return f"raised{where}: {failure.message.splitlines()[0]}"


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
