"""What the log of a captured program says, however the program ended."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchrepro.model import text
from torchrepro.model.programs.recordings import CallEnding, FailedCall, PlacedCall, Recording
from torchrepro.model.programs.watched_runs import Process
from torchrepro.services.programs import watching
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs import capture_log, watch_log
from torchrepro.shared.logs.capture_log import CaptureSettings, Pass, PassFailed, Recorded

_REQUESTS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP")


def recorded_process(folder: Path) -> Process | None:
    """None until the program has imported torch. One that calls `exec` has several logs."""
    processes = reversed(watching.read(folder, capture_log.ENTRIES))
    return next((each for each in processes if each.is_main and each.torch), None)


def read(
    folder: Path, settings: CaptureSettings, death: str | None = None, *, was_forced: bool = False
) -> Recording:
    """`death` says how the process ended, if its status was not 0."""
    process = recorded_process(folder)
    stopped = None
    if was_forced or (process and process.all(capture_log.OutOfTime)):
        stopped = f"{settings.seconds:g} s"
    elif process and process.ended and process.ended.stopped:
        stopped = text.counted(settings.steps or 0, "step")
    if process is None:
        return Recording(error=None if was_forced else death, stopped=stopped)
    log = _Log(process, folder)
    failure = log.failure(death, was_forced)
    others = [each for each in log.calls() if not failure or not _is_alike(each, failure)]
    raised = process.all(capture_log.ProgramRaised)
    is_explained = failure is not None and failure.ending not in (CallEnding.CAUGHT, CallEnding.NAN)
    return Recording(
        torch=process.torch,
        calls=(*([failure] if failure else []), *others),
        error=None if is_explained or was_forced else raised[-1].error if raised else death,
        last=log.call_in(process.finished_last) if process.finished_last in log.passes else None,
        stopped=stopped,
        unseen=tuple(_not_recorded(process)),
        left_out=sum(each.is_over_limit for each in process.all(Recorded)),
        is_cut_short=process.is_cut_short,
    )


def _not_recorded(process: Process) -> Iterator[str]:
    """What the recorder left out, and what the watch could not show it."""
    yield from (each.what for each in process.all(capture_log.NotRecorded))
    for each in process.all(watch_log.Unseen):
        if each.why.reason is not Reason.CUSTOM_BACKWARD:  # Its operators are recorded.
            yield f"{each.what}: {each.why.words}"
    for failed in process.all(watch_log.WatchFailed):
        yield f"torchrepro itself failed: {failed.message.splitlines()[-1]}"


class _Log:
    def __init__(self, process: Process, folder: Path) -> None:
        self._process, self._folder = process, folder
        self._calls = {each.number: each for each in process.all(Recorded)}
        self._outputs = {each.call: each.outputs for each in process.all(capture_log.Returned)}
        # A full disk can leave out any entry.
        self.passes = {each.number: each for each in process.all(Pass) if each.call in self._calls}

    def call_in(self, number: int) -> PlacedCall:
        found = self.passes[number]
        call = replace(
            self._calls[found.call].call,
            outputs=self._outputs.get(found.call, ()),
            gradients=found.gradients,
            order=found.order,
        )
        return PlacedCall(call, found.place)

    def calls(self) -> list[PlacedCall]:
        by_call = defaultdict(list)
        for each in self.passes.values():
            if not self._calls[each.call].is_over_limit:
                by_call[each.call].append(each)
        return [
            replace(self.call_in(each.number), place=passes[0].place)
            for passes in by_call.values()
            for each in _widest(passes)
        ]

    def failure(self, death: str | None, was_forced: bool) -> FailedCall | None:
        process = self._process
        failed = [each for each in reversed(process.all(PassFailed)) if each.number in self.passes]
        raised = next((each for each in failed if each.error), None)
        ends = process.all(capture_log.ProgramRaised)
        if raised and ends and ends[-1].by_call:
            return self._failed(CallEnding.RAISED, raised.number, str(raised.error), raised)
        running = [number for _, number in process.in_flight if number in self.passes]
        if running and death and not ends:
            was_asked = was_forced or death.endswith(_REQUESTS_TO_STOP)
            return self._failed(
                CallEnding.UNFINISHED if was_asked else CallEnding.DIED, running[-1], death
            )
        if nan := next((each for each in failed if not each.error), None):
            message = "its output has NaN, though its inputs are finite"
            return self._failed(CallEnding.NAN, nan.number, message, nan)
        if raised:
            return self._failed(CallEnding.CAUGHT, raised.number, str(raised.error), raised)
        return None

    def _failed(
        self, ending: CallEnding, number: int, message: str, entry: PassFailed | None = None
    ) -> FailedCall:
        found = self.call_in(number)
        path = self._folder / capture_log.tensors_file(self.passes[number].call, entry)
        tensors = str(path) if path.exists() else None
        readings = self._process.all(capture_log.GpuMemory) if found.call.device == "cuda" else []
        memory = readings[-1] if readings else None
        return FailedCall(found.call, found.place, ending, message, tensors, memory)


def _is_alike(one: PlacedCall, other: PlacedCall) -> bool:
    return one.call.identity == other.call.identity and one.call.arguments == other.call.arguments


def _widest(passes: Sequence[Pass]) -> list[Pass]:
    """Leaves out those that another one includes, since an RNN's gradients arrive one by one."""
    distinct: dict[tuple[int, frozenset[object]], Pass] = {}
    for each in passes:
        gradients = frozenset((at, one.for_a_kernel) for at, one in each.gradients.items())
        distinct.setdefault((each.order, gradients), each)
    return [
        each
        for own, each in distinct.items()
        if not any(key != own and key[0] >= own[0] and key[1] >= own[1] for key in distinct)
    ]
