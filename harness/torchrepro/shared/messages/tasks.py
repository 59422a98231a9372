"""What a runner asks of a child, and the child's answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Optional

from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.stacks import Device, Mode, Stack


@dataclass(frozen=True)
class ProbeTask:
    """Answered by `Probed` or `Raised`."""

    smoke_test: bool


@dataclass(frozen=True)
class Probed:
    stack: Stack
    torch_file: str
    gpus: tuple[Device, ...]
    cuda_problem: Optional[str]
    cudnn_files: tuple[str, ...]
    is_rocm: bool = False


@dataclass(frozen=True)
class ListTask:
    """Answered by `Listed` or `Raised`."""

    path: str
    source_hash: str


@dataclass(frozen=True)
class Listed:
    cases: tuple[CaseInfo, ...]


@dataclass(frozen=True)
class ImportTask:
    """Answered by `Raised` if the module does not import."""

    module: str


@dataclass(frozen=True)
class FlagsTask:
    """Answered by `FlagCode`."""

    mode: Mode
    attention: Optional[str] = None


@dataclass(frozen=True)
class FlagCode:
    """Python statements that set this torch's flags, for a script that runs without the worker."""

    cell: tuple[str, ...]
    attention: tuple[str, ...]
    reference: tuple[str, ...]
    reference_attention: tuple[str, ...]
    """The statements for attention are apart, since most scripts do not need them."""


@dataclass(frozen=True)
class CompilerChange:
    """What a compile cell does otherwise, in order to find the part of the compiler at fault."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """For `torch.compile`, in place of the case's own."""
    statement: str = ""
    """Python that runs first."""
    subsystem: Optional[str] = None
    """One that torch's compiler bisector knows."""
    kept: int = 0
    """How many times it is applied before it is turned off."""


@dataclass(frozen=True)
class CellTask:
    path: str
    case: str
    variant: str
    mode: Mode
    reference_path: str
    """Where the cells of this variant keep their shared reference, without an ending."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    is_script: bool = False
    threads: int = 2
    seed: int = 0
    data: Optional[str] = None
    timed: bool = False
    check: bool = True
    counts_assertions: bool = False
    """For a case with no reference, whose assertions are all that can check it."""
    change: Optional[CompilerChange] = None
    shares: bool = False
    """Whether the child tidies up afterwards, and waits for another cell."""
    in_full: bool = False
    """Whether it takes the full number of samples."""
    control: Optional[str] = None
    """The measure by which it is held against a control, or serves as one."""
    verdict_path: Optional[str] = None
    """Where its verdict is kept from run to run, if it may be."""
    rounds: int = 0
    """If not 0, it takes this many samples, each in a `ROUND` of its own."""


@dataclass(frozen=True)
class Raised:
    message: str
    location: Optional[str] = None


@dataclass(frozen=True)
class Done:
    """The task is finished. A child that ends without saying so has died."""


@dataclass(frozen=True)
class Tidied:
    """Follows `Done` in a child that shares. It waits for a task, unless something is `left`."""

    left: tuple[str, ...] = ()
    """What the cell changed and the child could not put back."""
