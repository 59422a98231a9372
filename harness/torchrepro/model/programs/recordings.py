"""What a capture saw: operator calls without their values, and the one that failed."""

from dataclasses import dataclass
from enum import Enum, auto

from torchrepro.shared.calls.description import Call
from torchrepro.shared.logs.capture_log import GpuMemory
from torchrepro.shared.logs.watch_log import CallSite


class CallEnding(Enum):
    RAISED = auto()
    CAUGHT = auto()
    DIED = auto()
    UNFINISHED = auto()
    NAN = auto()


@dataclass(frozen=True)
class PlacedCall:
    call: Call
    place: CallSite

    @property
    def line(self) -> str:
        """The line that made the call, which may be a library's."""
        return self.place.inside or self._own_line

    @property
    def rows(self) -> list[list[str]]:
        via = self._own_line if self.place.inside else None
        layer = self.place.module if "." in (self.place.module or "") else None
        named = {"at": self.line, "from": via, "layer": layer}
        return [[name, value] for name, value in named.items() if value]

    @property
    def _own_line(self) -> str:
        return f"{self.place.line.rpartition('/')[2]}   {self.place.code}".rstrip()


@dataclass(frozen=True)
class FailedCall(PlacedCall):
    ending: CallEnding
    message: str
    tensors: str | None = None
    """The file that holds its inputs, if they were asked for."""
    gpu_memory: GpuMemory | None = None
    """As it was at the failure, or when last read before it."""


@dataclass(frozen=True)
class Recording:
    torch: str | None = None
    """None if the program never imported it."""
    calls: tuple[PlacedCall, ...] = ()
    """A failed call is the first."""
    error: str | None = None
    """What ended the program, if no recorded call did."""
    last: PlacedCall | None = None
    """The call that returned last."""
    stopped: str | None = None
    unseen: tuple[str, ...] = ()
    left_out: int = 0
    is_cut_short: bool = False

    @property
    def failure(self) -> FailedCall | None:
        return next((each for each in self.calls[:1] if isinstance(each, FailedCall)), None)
