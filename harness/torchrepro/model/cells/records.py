"""What a run leaves behind: its stack, and what each cell was seen to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.failures import Failure
from torchrepro.model.cells.modes import MODES
from torchrepro.model.errors import Exit
from torchrepro.shared.messages.outcomes import JUDGE_VERSION, Fault, Outcome, OutputError
from torchrepro.shared.messages.progress import Timing
from torchrepro.shared.messages.stacks import Stack

FORMAT = 1


class Expected(Enum):
    """How a cell stood against the expectations and the advisory that applied to it."""

    KNOWN = "known"
    FIXED = "fixed"
    CHANGED = "changed"


class Absence(Enum):
    """Why a cell could only be skipped, whatever else was installed."""

    NO_GPU = "no GPU"
    OTHER_DEVICE = "runs only on"
    OLD_TORCH = "needs a newer torch"


@dataclass(frozen=True)
class Citation:
    """What a bundled case's advisory said of a failure."""

    found_in: str
    fixed_in: str | None = None
    """A later release than the one that ran."""
    workaround: str | None = None
    came_back: str | None = None
    """Why this stack should not have the fault, which makes the failure a new one."""


@dataclass(frozen=True)
class SharedResult:
    """What a cell did in a shared process, where it then did otherwise in one of its own."""

    outcome: Outcome
    signature: str | None = None
    message: str | None = None


@dataclass(frozen=True)
class Cell:
    case: str
    variant: str
    mode: str
    outcome: Outcome
    signature: str | None = None
    message: str | None = None
    location: str | None = None
    checked: bool = True
    matches_report: bool = False
    expected: Expected | None = None
    errors: tuple[OutputError, ...] = ()
    precision: str | None = None
    backend: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    timing: Timing | None = None
    threads: int | None = None
    duration_s: float | None = None
    file: str | None = None
    source: str | None = None
    source_hash: str | None = None
    phases_s: Mapping[str, float] = field(default_factory=dict, compare=False)
    faults: tuple[Fault, ...] = ()
    """Every faulty output. `errors` has the figures of the first few."""
    absence: Absence | None = None
    advisory: Citation | None = None
    graph_breaks: tuple[str, ...] = ()
    shared: bool = False
    """Whether it ran in a long-lived process; on a CPU, after another cell."""
    when_shared: SharedResult | None = None
    left_changed: tuple[str, ...] = ()
    """What it changed for good in a process that it could have shared, which therefore ended."""
    imports_hash: str | None = None
    """Of the user's own files that it imported, if there are any."""

    @property
    def id(self) -> CellId:
        return CellId(self.case, self.variant, self.mode)

    @property
    def label(self) -> str:
        return self.id.label

    @property
    def device(self) -> str:
        return self.id.device

    @property
    def failure(self) -> Failure | None:
        if not self.outcome.failed:
            return None
        return Failure.of(self.outcome, self.signature, self.faults)

    @property
    def missed_cudnn(self) -> bool:
        """Whether its mode is meant to test cuDNN, and the step never reached that."""
        mode = MODES.get(self.mode)
        return bool(mode and mode.expects_cudnn and self.backend and "cudnn" not in self.backend)

    @property
    def is_new_failure(self) -> bool:
        return self.outcome.failed and self.expected is not Expected.KNOWN

    @property
    def lacks_its_device(self) -> bool:
        return self.absence in (Absence.NO_GPU, Absence.OTHER_DEVICE)

    @property
    def is_in_doubt(self) -> bool:
        """Whether it says nothing, or failed in a shared process though not in its own."""
        if self.when_shared and self.when_shared.outcome.failed and not self.outcome.failed:
            return True
        return self.outcome is Outcome.INCONCLUSIVE


class StackId(NamedTuple):
    """One environment on one kind of hardware, through whatever versions it has held."""

    name: str
    hardware: str


@dataclass(frozen=True)
class Header:
    id: str
    started: str
    stack: Stack
    environment: str | None = None
    harness: str | None = None
    seed: int = 0
    judge: int = JUDGE_VERSION
    timed: bool | None = None
    """Whether its cells were timed, if the run says."""

    @property
    def stack_id(self) -> StackId:
        name = self.environment or main_versions(self.stack)
        return StackId(name, self.stack.gpu or self.stack.processor)


@dataclass(frozen=True)
class Run:
    header: Header
    cells: tuple[Cell, ...]
    finished: str | None = None
    """When it ended, or None for a run that was cut short."""


def main_versions(stack: Stack) -> str:
    cudnn = f", cuDNN {stack.cudnn}" if stack.gpu and stack.cudnn else ""
    return f"torch {stack.torch}{cudnn}"


def by_id(cells: Iterable[Cell]) -> dict[CellId, Cell]:
    """Of a cell that was run twice, the first failure counts, or else the last result."""
    found: dict[CellId, Cell] = {}
    for cell in cells:
        if cell.id not in found or not found[cell.id].outcome.failed:
            found[cell.id] = cell
    return found


def exit_status(cells: Iterable[Cell], *, complete: bool = True) -> Exit:
    cells = list(cells)
    if any(cell.is_new_failure for cell in cells):
        return Exit.FAILED
    unsure = any(cell.is_in_doubt for cell in cells)
    if unsure or not complete or not any(cell.outcome.ran for cell in cells):
        return Exit.UNKNOWN
    return Exit.OK
