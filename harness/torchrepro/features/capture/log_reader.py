"""Reading a capture's folder, however the program ended."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torchrepro.model.programs.recordings import Ending, FailedCall, Recording
from torchrepro.shared.calls import description
from torchrepro.shared.calls.description import Call, CallFailed, NewBackward, NewCall, Position
from torchrepro.shared.codec import decode

T = TypeVar("T")
_ENTRIES = {kind.__name__: kind for kind in description.LOG_ENTRIES}
_REQUESTS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP")


class _Log:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[type, list[Any]] = defaultdict(list)
        slots = b"\0"
        with contextlib.suppress(FileNotFoundError), (folder / description.LOG_FILE).open() as file:
            slots = (folder / description.SLOTS_FILE).read_bytes()
            for line in file:
                with contextlib.suppress(json.JSONDecodeError):  # The process died in mid-line.
                    fields = json.loads(line)
                    kind = _ENTRIES[fields["type"]]
                    self._entries[kind].append(decode(kind, fields))
        self.is_cut_short = bool(slots[-1])
        used = [] if self.is_cut_short else sorted(description.SLOT.iter_unpack(slots[:-1]))
        self.unfinished = Position(*used[-1][1:]) if used and used[-1][0] > 0 else None
        self.returned_last = Position(*used[0][1:]) if used and used[0][0] < 0 else None
        self._calls = {each.number: each.call for each in self.all(NewCall)}
        self._sites = {each.number: each.site for each in self.all(description.NewSite)}
        self._backwards = {each.number: each for each in self.all(NewBackward)}
        self._outputs = {each.call: each.outputs for each in self.all(description.CallReturned)}

    def all(self, kind: type[T]) -> list[T]:
        return self._entries[kind]

    def last(self, kind: type[T]) -> T | None:
        return next(reversed(self._entries[kind]), None)

    def call(self, number: int, backward: NewBackward | None) -> Call:
        call = replace(self._calls[number], outputs=self._outputs.get(number, ()))
        if backward is None:
            return call
        return replace(call, gradients=backward.gradients, order=backward.order)

    def call_at(self, position: Position) -> Call:
        call = self.call(position.call, self._backwards.get(position.backward))
        return replace(call, site=self._sites[position.site])

    def failure(
        self, ending: Ending, position: Position, message: str, entry: CallFailed | None = None
    ) -> FailedCall:
        call = self.call_at(position)
        path = self._folder / description.tensors_file(position.call, entry)
        tensors = str(path) if path.exists() else None
        memory = self.last(description.GpuMemory) if call.device == "cuda" else None
        return FailedCall(ending, call, position.order, message, tensors, memory)


def read(folder: Path, death: str | None = None, *, was_stopped: bool = False) -> Recording:
    """`death` says how the process ended, if its status was not 0."""
    log = _Log(folder)
    failure = _failure(log, death, was_stopped)
    backwards = defaultdict(list)
    for each in log.all(NewBackward):
        backwards[each.call].append(each)
    found = [failure.call] if failure else []
    for entry in log.all(NewCall):
        if not entry.is_over_limit:
            for backward in _widest(backwards[entry.number]) or [None]:
                call = log.call(entry.number, backward)
                if not failure or replace(call, site=failure.call.site) != failure.call:
                    found.append(call)
    started, stopped = log.last(description.TorchImported), log.last(description.ProgramStopped)
    raised = log.last(description.ProgramRaised)
    error = raised.error if raised else death
    is_explained = failure is not None and failure.ending not in (Ending.CAUGHT, Ending.NAN)
    return Recording(
        torch=started.version if started else None,
        calls=tuple(found),
        failure=failure,
        error=None if is_explained or was_stopped else error,
        last=log.call_at(log.returned_last) if log.returned_last else None,
        stopped=stopped.after if stopped else None,
        unseen=tuple(each.what for each in log.all(description.NotRecorded)),
        left_out=sum(each.is_over_limit for each in log.all(NewCall)),
        is_cut_short=log.is_cut_short,
    )


def _widest(backwards: Sequence[NewBackward]) -> list[NewBackward | None]:
    """Leaves out those that another one includes, since an RNN's gradients arrive one by one."""
    return [
        each
        for each in backwards
        if not any(
            other is not each
            and other.order >= each.order
            and other.gradients.items() >= each.gradients.items()
            for other in backwards
        )
    ]


def _failure(log: _Log, death: str | None, was_stopped: bool) -> FailedCall | None:
    latest_first = log.all(CallFailed)[::-1]
    raised = next((each for each in latest_first if each.error), None)
    end = log.last(description.ProgramRaised)
    if raised and end and end.by_call:
        return log.failure(Ending.RAISED, raised.position, str(raised.error), raised)
    if log.unfinished and death and not end:
        was_asked = was_stopped or death.endswith(_REQUESTS_TO_STOP)
        return log.failure(Ending.UNFINISHED if was_asked else Ending.DIED, log.unfinished, death)
    if nan := next((each for each in latest_first if not each.error), None):
        message = "its output has NaN, though its inputs are finite"
        return log.failure(Ending.NAN, nan.position, message, nan)
    if raised:
        return log.failure(Ending.CAUGHT, raised.position, str(raised.error), raised)
    return None
