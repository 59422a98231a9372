"""What a run leaves behind: its stack, and what each cell was seen to do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from torchrepro.model.errors import Exit

FORMAT = 1


class Outcome(Enum):
    PASS = "pass"
    WRONG = "wrong"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    SLOW = "slow"
    SKIP = "skip"
    INCONCLUSIVE = "inconclusive"

    @property
    def ran(self) -> bool:
        """Whether the cell says anything of the stack."""
        return self not in (Outcome.SKIP, Outcome.INCONCLUSIVE)

    @property
    def failed(self) -> bool:
        return self.ran and self is not Outcome.PASS


class Expected(Enum):
    """How a cell stood against the expectations that applied to it."""

    KNOWN = "known"
    FIXED = "fixed"
    CHANGED = "changed"


@dataclass(frozen=True)
class Stack:
    torch: str
    python: str | None = None
    torchvision: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    onednn: str | None = None
    driver: str | None = None
    gpu: str | None = None
    capability: str | None = None
    cpu: str | None = None
    cpu_isa: str | None = None
    platform: str | None = None

    @property
    def processor(self) -> str:
        return f"{self.cpu or 'unknown CPU'}" + (f" ({self.cpu_isa})" if self.cpu_isa else "")

    def brief(self, device: str) -> str:
        """The parts that matter on one device."""
        if device == "cuda":
            return f"torch {self.torch}, cuDNN {self.cudnn or 'absent'}, {self.gpu or 'no GPU'}"
        return f"torch {self.torch}, oneDNN {self.onednn or 'absent'}, {self.processor}"

    def lines(self) -> list[str]:
        software = {
            "Python": self.python,
            "torch": self.torch,
            "torchvision": self.torchvision,
            "CUDA": self.cuda,
            "cuDNN": self.cudnn,
            "oneDNN": self.onednn,
        }
        gpu = f"{self.gpu}, driver {self.driver or 'unknown'}" if self.gpu else "no GPU"
        versions = ", ".join(f"{name} {value}" for name, value in software.items() if value)
        return [versions, f"{self.processor}, {gpu}"]


@dataclass(frozen=True)
class Timing:
    median_s: float
    first_s: float | None = None
    samples_s: tuple[float, ...] = ()
    calls_per_sample: int = 1
    peak_bytes: int | None = None
    disturbed: bool = False
    """Its threads had to wait for cores, each time that it was sampled."""


@dataclass(frozen=True)
class OutputError:
    """One output against the reference. `fault` is None when it is within `limit`."""

    name: str
    limit: float
    overall: float
    worst: float
    fault: str | None = None
    detail: str | None = None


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

    @property
    def key(self) -> tuple[str, str, str]:
        return (self.case, self.variant, self.mode)

    @property
    def label(self) -> str:
        return f"{self.case}[{self.variant}-{self.mode}]"

    @property
    def device(self) -> str:
        return self.mode.partition("-")[0]

    @property
    def is_new_failure(self) -> bool:
        return self.outcome.failed and self.expected is not Expected.KNOWN


@dataclass(frozen=True)
class Header:
    id: str
    started: str
    stack: Stack
    environment: str | None = None
    harness: str | None = None
    seed: int = 0


@dataclass(frozen=True)
class Run:
    header: Header
    cells: tuple[Cell, ...]
    finished: str | None = None
    """When it ended, or None for a run that was cut short."""


def exit_status(cells: Iterable[Cell], *, complete: bool = True) -> Exit:
    cells = list(cells)
    if any(cell.is_new_failure for cell in cells):
        return Exit.FAILED
    unsure = any(cell.outcome is Outcome.INCONCLUSIVE for cell in cells)
    if unsure or not complete or not any(cell.outcome.ran for cell in cells):
        return Exit.UNKNOWN
    return Exit.OK
