"""What a fuzzing run is asked to do, and what it has done."""

import os
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.model.cells import modes
from torchrepro.model.changes.nights import FuzzFinding
from torchrepro.model.errors import Exit, StackError
from torchrepro.services.execution.machine import Machine
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.fuzzing import Round
from torchrepro.shared.messages.stacks import Mode

DEFAULT_SECONDS = 600.0
WORKER_GIB = 2.0


@dataclass(frozen=True)
class FuzzPlan:
    out: Path
    seed: int
    modes: tuple[Mode, ...]
    seconds: float = DEFAULT_SECONDS
    calls: int | None = None
    operators: tuple[str, ...] = ()
    like: Path | None = None
    workers: int = 1
    huge: bool = False


@dataclass
class FuzzTally:
    calls: int = 0
    checked: int = 0
    refused: int = 0
    waived: Counter[str] = field(default_factory=Counter)
    """The calls that each waiver left unchecked."""
    seconds: float = 0.0
    operators: set[str] = field(default_factory=set)
    kernels: set[str] = field(default_factory=set)
    gpus: set[str] = field(default_factory=set)
    findings: list[FuzzFinding] = field(default_factory=list)
    failing_calls: Counter[str] = field(default_factory=Counter)
    """By cause."""
    doubts: dict[str, str] = field(default_factory=dict)
    """For each cause that has no finding, why not."""
    notes: list[str] = field(default_factory=list)
    is_interrupted: bool = False

    def add(self, done: Round) -> None:
        self.calls += done.calls
        self.checked += done.checked
        self.waived.update(done.waived)
        self.refused += done.refused
        self.operators.update(done.operators)
        self.kernels.update(done.kernels)

    @property
    def status(self) -> Exit:
        if self.is_interrupted:
            return Exit.INTERRUPTED
        if any(not each.advisory for each in self.findings):
            return Exit.FAILED
        return Exit.OK if self.checked or self.findings else Exit.UNKNOWN


def new_seed() -> int:
    return secrets.randbelow(1_000_000)


def usable_modes(machine: Machine, names: Sequence[str]) -> tuple[Mode, ...]:
    """Without `names`, the default modes of the devices that the machine has."""
    chosen = modes.select(names)
    wants_cuda = any(mode.device == "cuda" for mode in chosen)
    if wants_cuda and (why := machine.refusal_of_cuda(by_name=bool(names))):
        raise StackError(why)
    obstacles = {mode: machine.obstacle(VariantInfo(), mode) for mode in chosen}
    for name in (part for each in names for part in each.split(",")):
        found = [obstacles[mode] for mode in modes.select([name])]
        if all(found) and found[0]:
            raise StackError(f"--mode {name} cannot run here: {found[0].message}")
    return tuple(mode for mode, obstacle in obstacles.items() if obstacle is None)


def workers(machine: Machine, chosen: Sequence[Mode], asked: int | None) -> int:
    """By default one for each core, as far as the memory goes, and at least one for each GPU."""
    if asked:
        return asked
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, int(machine.host.total_gib / WORKER_GIB))
    gpus = machine.devices("cuda") if any(mode.device == "cuda" for mode in chosen) else ()
    if gpus:
        count = min(count, int(sum(each.total_gib for each in gpus) / WORKER_GIB))
    return max(count, len(gpus), 1)
