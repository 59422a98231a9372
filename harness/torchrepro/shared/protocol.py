"""Every message between the runner and the worker, and the records that those messages carry.

This is the one module that both sides import, so it needs only the standard library of Python 3.9.
A message travels as one line of JSON, whose `type` is the name of its class.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Optional, Protocol, TypeVar

from torchrepro.shared.codec import decode, encode

CHANNEL_LOST = 121
"""A child's exit status when the case has closed the socket to the runner."""
COMPILES_ON = "TORCHREPRO_COMPILES_ON"
"""The variable that tells a fork server for which device its children will compile."""
BYTECODE = "TORCHREPRO_BYTECODE"
"""The variable that names a folder for the bytecode of a torch that was installed without any."""
ENDINGS = "TORCHREPRO_ENDINGS"
"""The variable that names the file to which each process of a bisected command adds messages."""
COMPILING_S = 900.0
"""What a time limit allows for the compiler, whose first build is slow on a busy machine."""
JUDGE_VERSION = 2
"""Rises whenever the same values could get another verdict."""
LONG_STEP_S = 0.5
"""A step that takes longer is timed once, unless its cell is timed in full."""
KEPT_KERNELS = 5
"""How many of a step's longest kernels its timing names."""
ROUND = "round"
"""In place of a device in `Enter`: the child waits for its next round against another stack."""
GARBAGE = 0.5
"""From this overall error on, an output no longer resembles the right one."""

_T = TypeVar("_T", bound=type)
_MESSAGES: dict[str, Any] = {}


def _message(kind: _T) -> _T:
    _MESSAGES[kind.__name__] = kind
    return kind


def dumps(message: object) -> bytes:
    return json.dumps({"type": type(message).__name__, **encode(message)}).encode() + b"\n"


def loads(line: bytes) -> Any:
    """Raises `ValueError` for a line that is no message."""
    fields = json.loads(line)
    if not isinstance(fields, dict) or str(fields.get("type")) not in _MESSAGES:
        raise ValueError("not a message")
    return decode(_MESSAGES[fields["type"]], fields)


# Records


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


HARMLESS = {
    "cpu": (Outcome.PASS, Outcome.SKIP, Outcome.WRONG),
    "cuda": (Outcome.PASS, Outcome.SKIP, Outcome.WRONG, Outcome.ERROR),
}
"""After any other outcome, the process may be damaged. CUDA says so itself; the heap does not."""


class Phase(Enum):
    START = "start"
    LOAD = "load"
    CONTEXT = "context"
    REHEARSAL = "rehearsal"
    SET_UP = "set-up"
    STEP = "step"
    TRACE = "trace"
    TIMING = "timing"
    QUEUE = "queue"
    REFERENCE = "reference"
    VERDICT = "verdict"
    EXIT = "exit"


class Room(Enum):
    """How much of its device a phase needs."""

    BESIDE = "beside"
    """It works beside other cells: on a CPU, on one core."""
    TUNING = "tuning"
    """cuDNN autotunes: nearly all of that is building plans, so such cells share the GPU."""
    MEASURING = "measuring"
    """On a GPU, no other cell samples or autotunes meanwhile. On a CPU, its threads have cores."""
    ALONE = "alone"
    """No other cell works on the device at all."""


@dataclass(frozen=True)
class Mode:
    """A device and its backend flags."""

    name: str
    device: str
    onednn: bool = True
    cudnn: bool = False
    benchmark: bool = False
    deterministic: bool = False
    tf32: bool = True
    default: bool = True
    compiled: bool = False

    @property
    def expects_cudnn(self) -> bool:
        """Whether a cell that never reaches cuDNN misses the point of this mode."""
        return self.cudnn and not self.compiled


@dataclass(frozen=True)
class Stack:
    torch: str
    python: Optional[str] = None
    torchvision: Optional[str] = None
    cuda: Optional[str] = None
    cudnn: Optional[str] = None
    onednn: Optional[str] = None
    driver: Optional[str] = None
    gpu: Optional[str] = None
    capability: Optional[str] = None
    cpu: Optional[str] = None
    cpu_isa: Optional[str] = None
    platform: Optional[str] = None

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
class Device:
    identity: str
    total_gib: float
    free_gib: float
    name: str = "CPU"
    selector: str = ""
    """Its entry in CUDA_VISIBLE_DEVICES."""
    cores: int = 0
    """Of a CPU."""


@dataclass(frozen=True)
class ControlInfo:
    variant: str
    ratio: float
    measure: str


@dataclass(frozen=True)
class VariantInfo:
    name: str = "reported"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reference: Optional[str] = None
    fresh: bool = False
    threads: int = 2
    devices: tuple[str, ...] = ("cpu", "cuda")
    memory: float = 1.0
    timeout: Optional[float] = None
    heavy: bool = False
    heavy_on: Optional[str] = None
    """The one device on which it is heavy, if it is not so on both."""
    faults_gpu: bool = False
    min_torch: Optional[str] = None
    needs: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    attention: Optional[str] = None
    control: Optional[ControlInfo] = None
    reaches: Mapping[str, str] = field(default_factory=dict)
    compiled: bool = False
    isolate: bool = False


@dataclass(frozen=True)
class CaseInfo:
    """What the runner knows of a case without importing it."""

    name: str
    path: str
    source_hash: str
    variants: tuple[VariantInfo, ...]
    line: int = 1
    is_script: bool = False
    trigger: str = ""
    source: Optional[str] = None
    symptom: tuple[str, ...] = ()
    family: Optional[str] = None
    kind: str = "bug"
    seen: bool = False
    differs: Optional[str] = None
    workaround: Optional[str] = None

    def variant(self, name: str) -> VariantInfo:
        return {each.name: each for each in self.variants}[name]


class FaultKind(Enum):
    NAN = "has NaN"
    LACKS_NAN = "lacks NaN"
    INF = "has the wrong Inf"
    SHAPE = "has the wrong shape"
    DTYPE = "has the wrong dtype"
    ALIASING = "has the wrong aliasing"
    OUTSIDE = "has changed memory round it"
    DIFFERS = "differs"
    OFF = "off by"


@dataclass(frozen=True)
class Fault:
    """How one output is wrong."""

    output: str
    kind: FaultKind
    order: Optional[int] = None
    """For `OFF`, the nearest power of ten. 2 stands for any larger one, too."""

    @property
    def is_garbage(self) -> bool:
        """Whether the output no longer resembles the right one: an error of 0.32 or more."""
        if self.order is None:
            return self.kind in (FaultKind.NAN, FaultKind.INF)
        return self.order >= 0

    @property
    def words(self) -> str:
        if self.order is None:
            return self.kind.value
        return f"{self.kind.value} 1e{self.order}" + (" or more" if self.order >= 2 else "")


@dataclass(frozen=True)
class Element:
    """One wrong element. Its values are text, since JSON holds no NaN and few digits."""

    index: tuple[int, ...]
    got: str
    expected: str

    @property
    def words(self) -> str:
        return f"at {list(self.index)}: {self.got}, expected {self.expected}"


@dataclass(frozen=True)
class OutputError:
    """One output against the reference. `fault` and `detail` are sentences for a reader."""

    name: str
    limit: float
    overall: float
    worst: float
    fault: Optional[str] = None
    detail: Optional[str] = None
    rtol: Optional[float] = None
    atol: Optional[float] = None
    """The limits at which `torch.testing.assert_close` shows this output's fault."""
    wrong: Optional[int] = None
    """How many of its elements are wrong."""
    first_wrong: Optional[Element] = None
    worst_wrong: Optional[Element] = None


# Between a runner and the fork server


@_message
@dataclass(frozen=True)
class Ready:
    """The server has imported torch."""


@_message
@dataclass(frozen=True)
class Spawn:
    """Asks for a child. The child's socket and its output pipe are sent along with it."""

    fresh: bool
    env: Mapping[str, str]
    cwd: str


@_message
@dataclass(frozen=True)
class Started:
    pid: int


@_message
@dataclass(frozen=True)
class Exited:
    status: int
    """Negative for a signal."""


# From a runner to a child: one task, and then a `Proceed` for each `Enter`


@_message
@dataclass(frozen=True)
class ProbeTask:
    """Answered by `Probed` or `Raised`."""

    smoke_test: bool


@_message
@dataclass(frozen=True)
class ListTask:
    """Answered by `Listed` or `Raised`."""

    path: str
    source_hash: str


@_message
@dataclass(frozen=True)
class ImportTask:
    """Answered by `Raised` if the module does not import."""

    module: str


@_message
@dataclass(frozen=True)
class FlagsTask:
    """Answered by `FlagCode`."""

    mode: Mode
    attention: Optional[str] = None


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


@_message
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


@_message
@dataclass(frozen=True)
class Proceed:
    """The runner holds the turn that the child asked for."""


# From a child to its runner. Each is sent as soon as it is known, so that it outlives a crash.


@_message
@dataclass(frozen=True)
class Enter:
    """Starts a phase, which needs a turn on `device`, or none."""

    phase: Phase
    device: Optional[str] = None
    room: Room = Room.BESIDE


@_message
@dataclass(frozen=True)
class Probed:
    stack: Stack
    torch_file: str
    gpus: tuple[Device, ...]
    cuda_problem: Optional[str]
    cudnn_files: tuple[str, ...]
    is_rocm: bool = False


@_message
@dataclass(frozen=True)
class Listed:
    cases: tuple[CaseInfo, ...]


@_message
@dataclass(frozen=True)
class FlagCode:
    """Python statements that set this torch's flags, for a script that runs without the worker."""

    cell: tuple[str, ...]
    attention: tuple[str, ...]
    reference: tuple[str, ...]
    reference_attention: tuple[str, ...]
    """The statements for attention are apart, since most scripts do not need them."""


@_message
@dataclass(frozen=True)
class Raised:
    message: str
    location: Optional[str] = None


@_message
@dataclass(frozen=True)
class Kernels:
    backend: tuple[str, ...]
    kernels: tuple[str, ...]
    graph_breaks: tuple[str, ...] = ()


@_message
@dataclass(frozen=True)
class CompilerSteps:
    """In a cell with a `CompilerChange`: each subsystem's passes or operators so far, in order."""

    applied: Mapping[str, tuple[str, ...]]


@_message
@dataclass(frozen=True)
class FirstCall:
    seconds: float
    precision: str


@_message
@dataclass(frozen=True)
class Timing:
    median_s: float
    first_s: Optional[float] = None
    samples_s: tuple[float, ...] = ()
    calls_per_sample: int = 1
    peak_bytes: Optional[int] = None
    disturbed: bool = False
    """Its threads had to wait for cores, or its kernels for the GPU, each time it was sampled."""
    device_s: Optional[float] = None
    """The median time that the step's kernels took on the GPU."""
    device_samples_s: tuple[float, ...] = ()
    kernels_s: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The longest kernels' shares of `device_s`, by name."""


@_message
@dataclass(frozen=True)
class Result:
    """A later one replaces an earlier one."""

    outcome: Outcome
    checked: bool = True
    message: Optional[str] = None
    location: Optional[str] = None
    faults: tuple[Fault, ...] = ()
    errors: tuple[OutputError, ...] = ()
    precision: Optional[str] = None
    """The coarsest that any output was judged by."""


@_message
@dataclass(frozen=True)
class Remarks:
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@_message
@dataclass(frozen=True)
class Done:
    """The task is finished. A child that ends without saying so has died."""


@_message
@dataclass(frozen=True)
class Tidied:
    """Follows `Done` in a child that shares. It waits for a task, unless something is `left`."""

    left: tuple[str, ...] = ()
    """What the cell changed and the child could not put back."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int


@_message
@dataclass(frozen=True)
class Ended:
    """How one process of a user's command failed, or how one of its pytest tests ended."""

    outcome: Optional[Outcome]
    """None for a test that has only started."""
    test: Optional[str] = None
    message: Optional[str] = None
    """None for a process that chose a status and gave no reason."""
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    is_main: bool = False
    """Whether it is the process that the command started as."""


@_message
@dataclass(frozen=True)
class GpuUsed:
    """A user's command has started CUDA."""

    gpu: str
    capability: str
    driver: Optional[str]


class Reporter(Protocol):
    """A child's end of the conversation."""

    def send(self, message: object) -> None: ...

    def enter(self, phase: Phase, device: str | None = None, room: Room = Room.BESIDE) -> None:
        """Start a phase with a new time limit, once the runner has a turn on `device`."""


# Fuzzing. A `call` or a `judgement` is a record of `calls`, in the form that `encode` gives it.


@dataclass(frozen=True)
class FuzzTask:
    """The child that gets one answers it, says `Tidied`, and waits for another."""


@_message
@dataclass(frozen=True)
class HarvestTask(FuzzTask):
    """Writes torch's own samples to `folder`. Answered by `Harvested` or `Raised`."""

    folder: str
    wanted: tuple[str, ...] = ()
    """Operators as a user names them. None stands for all."""


@_message
@dataclass(frozen=True)
class Harvested:
    names: tuple[str, ...] = ()
    """Of all the operators that have samples, wanted or not."""


@_message
@dataclass(frozen=True)
class RecordTask(FuzzTask):
    """Adds the calls of a case to the samples in `folder`. Answered by `Harvested` or `Raised`."""

    folder: str
    path: str
    case: str
    mode: Mode


@_message
@dataclass(frozen=True)
class OperatorsTask(FuzzTask):
    """Answered by `Operators`."""

    folder: str
    wanted: tuple[str, ...] = ()
    samples_only: bool = False


@_message
@dataclass(frozen=True)
class Operators:
    weights: Mapping[str, float]
    """Each wanted operator's share of the time."""
    compiled_weights: Mapping[str, float]
    names: tuple[str, ...]
    unknown: tuple[str, ...]
    """The wanted names that fit no operator."""


@_message
@dataclass(frozen=True)
class RoundTask(FuzzTask):
    """One new call of an operator, and its variations. Answered by `Round`."""

    folder: str
    operator: str
    seed: str
    modes: tuple[Mode, ...]
    """They have one device, and are all compiled or all eager."""
    kernels: tuple[str, ...] = ()
    """Those that this operator's earlier rounds reached."""
    samples_only: bool = False
    huge: bool = False
    first_step: int = 0
    """The steps before it were taken by a child that has died."""


EFFORT_OF_COMPILING = 2000
"""Of a fuzzed call, where a small eager one has 1."""
LAYOUT_CAUSE = ": the layout of "
"""In the cause of a suspect that is right with dense tensors."""


@dataclass(frozen=True)
class Suspect:
    call: Any
    seed: int
    judgement: Any
    cause: str
    """Equal for the calls that are taken to show one fault."""


@_message
@dataclass(frozen=True)
class Round:
    """The round so far. It is sent before each call, and at the end."""

    calls: int = 0
    """Those that torch took. `refused` are the others."""
    refused: int = 0
    checked: int = 0
    waived: tuple[str, ...] = ()
    """For each call that a waiver left unchecked, that waiver."""
    effort: float = 0.0
    """An estimate of the time taken, in small calls. A clock would make runs unrepeatable."""
    operators: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    """Those that are new to the operator."""
    suspects: tuple[Suspect, ...] = ()
    step: int = 0
    running: Optional[Suspect] = None
    """What to report if the child dies now."""


@_message
@dataclass(frozen=True)
class InvestigateTask(FuzzTask):
    """Answered by `Investigated`: at once if the suspect fails again, and when it is shrunk."""

    suspect: Suspect
    seconds: float


@_message
@dataclass(frozen=True)
class Investigated:
    investigation: Any
    cause: str
