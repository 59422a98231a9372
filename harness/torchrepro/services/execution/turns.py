"""Turns on a device, across workers and runs: reserved memory, and room for measuring."""

import contextlib
import hashlib
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from torchrepro.services import locks
from torchrepro.shared.messages.progress import Room
from torchrepro.shared.messages.stacks import Device

_POLL_S, _CORE_POLL_S = 0.02, 0.002
_GONE = "gone"
IDLE_GIB = 0.75
"""What a child keeps between cells: a CUDA context of about 0.5 GiB, and the kernels it loaded."""


def _key(device: Device) -> str:
    """The start of the names of its lock files."""
    return hashlib.sha256(device.identity.encode()).hexdigest()[:12]


def host() -> Device:
    """The CPU. Jobs that are pinned to other cores do not share this device."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    memory = psutil.virtual_memory()
    total = min(memory.total, cgroup_limit() or memory.total)
    free, count = min(memory.available, total), len(cores) or os.cpu_count() or 1
    return Device(f"cpu {cores}", total / 2**30, free / 2**30, cores=count)


def cgroup_limit(root: Path = Path("/")) -> int | None:
    """The least memory limit of this process's cgroup and its ancestors, in version 1 or 2."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(path.lstrip("/"))
            # A container may see its own cgroup as the root, so any of these may be missing.
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                    file = root / "sys/fs/cgroup" / controllers / group / name
                    limits.append(int(file.read_text()))
    return min(limits, default=None)


@contextlib.contextmanager
def reserve(
    devices: Sequence[Device], gib: float, preferred: Device | None = None
) -> Iterator[Device]:
    """Wait for `gib` on the least loaded device. A device with no cell admits any request."""
    folder = locks.machine_folder()
    queue = hashlib.sha256(" ".join(_key(each) for each in devices).encode()).hexdigest()[:12]
    with contextlib.ExitStack() as held:
        # Holding the head of the queue while waiting keeps small requests from starving a big one.
        with locks.locked(folder / f"{queue}.queue"):
            while (device := _admit(devices, gib, preferred, held)) is None:
                time.sleep(_POLL_S)
        yield device


@contextlib.contextmanager
def reserve_several(
    devices: Sequence[Device], count: int, gib: float, preferred: Device | None = None
) -> Iterator[list[Device]]:
    """Only one cell at a time has several, so two never hold half of each other's."""
    taken: list[Device] = []
    with contextlib.ExitStack() as held:
        if count > 1:
            held.enter_context(locks.locked(locks.machine_folder() / "several"))
        for _ in range(count):
            others = [each for each in devices if each not in taken]
            taken.append(held.enter_context(reserve(others, gib, preferred)))
        yield taken


def _admit(
    devices: Sequence[Device], gib: float, preferred: Device | None, held: contextlib.ExitStack
) -> Device | None:
    folder = locks.machine_folder()
    with locks.locked(folder / "ledger"):
        loads = {each: _reserved(each) for each in devices}
        fitting = [each for each, load in loads.items() if not load or load + gib <= each.free_gib]
        if not fitting:
            return None
        device = min(fitting, key=lambda each: (each != preferred, loads[each]))
        if not _make_room(device, device.free_gib - loads[device] - gib):
            return None
        claim = folder / f"{_key(device)}_{gib!r}_{secrets.token_hex(4)}.claim"
        held.enter_context(locks.locked(claim))
        held.callback(claim.unlink, missing_ok=True)
        return device


def _reserved(device: Device) -> float:
    total = 0.0
    for claim in locks.machine_folder().glob(f"{_key(device)}_*.claim"):
        if locks.is_held(claim):
            total += float(claim.name.split("_")[1])
        else:
            claim.unlink(missing_ok=True)
    return total


class IdleClaim:
    """The memory of a child between cells. Any cell that needs that memory kills the child."""

    def __init__(self, device: Device, pid: int) -> None:
        self._path = locks.machine_folder() / f"{_key(device)}_{pid}_{_birth(pid)}.idle"
        self._path.touch()

    def withdraw(self) -> bool:
        """Whether the child is still its owner's. Once it is withdrawn, nobody else kills it."""
        try:
            self._path.unlink()
        except OSError:
            return False
        return True


def _make_room(device: Device, spare_gib: float) -> bool:
    """Whether the idle children fit in `spare_gib`. If not, the longest idle are killed."""
    living = []
    for claim in locks.machine_folder().glob(f"{_key(device)}_*"):
        if claim.suffix in (".idle", ".killed"):
            _, pid, birth = claim.stem.split("_")
            with contextlib.suppress(FileNotFoundError):  # Its owner has just withdrawn it.
                if _birth(int(pid)) == birth != _GONE:
                    living.append((claim.suffix == ".idle", claim.stat().st_mtime, claim, int(pid)))
                else:
                    claim.unlink()
    too_many = len(living) - int(max(spare_gib, 0) / IDLE_GIB)
    for _, _, claim, victim in sorted(living)[: max(too_many, 0)]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            claim.rename(claim.with_suffix(".killed"))  # This fails if its owner came first.
            os.kill(victim, signal.SIGKILL)
    return too_many <= 0


def _birth(pid: int) -> str:
    """When a live process began, which tells it from a later one with its number."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return str(round(process.create_time() * 100))
    return _GONE


class Turn:
    """One cell's place on one device at a time."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._held = contextlib.ExitStack()
        self._current: tuple[Device | None, Room] | None = None

    def take(self, device: Device | None, room: Room = Room.BESIDE) -> None:
        if (device, room) == self._current:
            return
        self.release()
        if device is not None:
            self._wait_for(device, room)
        self._current = (device, room)

    def release(self) -> None:
        self._held.close()
        self._current = None

    def _wait_for(self, device: Device, room: Room) -> None:
        stem = locks.machine_folder() / _key(device)
        gate, turn = stem.with_suffix(".gate"), stem.with_suffix(".turn")
        # Cells that wait to be alone all hold the gate, which keeps the others out. So they run
        # back to back, and the device is emptied only once for all of them.
        if room is Room.ALONE:
            self._held.enter_context(locks.locked(gate, shared=True))
            self._held.enter_context(locks.locked(turn))
            return
        with locks.locked(gate):
            self._held.enter_context(locks.locked(turn, shared=True))
        if device.cores:
            # A neighbour that holds one core may run two threads, so a sample takes spare ones.
            wanted = 2 * self._threads if room is Room.MEASURING else 1
            self._take_cores(stem, device.cores, min(wanted, device.cores))
        elif room is not Room.BESIDE:
            measuring = stem.with_suffix(".measuring")
            self._held.enter_context(locks.locked(measuring, shared=room is Room.TUNING))

    def _take_cores(self, stem: Path, cores: int, wanted: int) -> None:
        """Only the head of the queue takes any, so two cells never hold half of each other's."""
        others = {stem.with_suffix(f".core{number}") for number in range(cores)}
        with locks.locked(stem.with_suffix(".cores")):
            while len(others) > cores - wanted:
                if free := next((each for each in others if locks.take(each, self._held)), None):
                    others.remove(free)
                else:
                    time.sleep(_CORE_POLL_S)


@contextlib.contextmanager
def of_cell(
    devices: Mapping[str, Device], threads: int = 1, more_gpus: Sequence[Device] = ()
) -> Iterator[Callable[[str | None, Room], None]]:
    """A function that takes one cell's turns. `devices` says which it means by "cpu" or "cuda"."""
    turn, more = Turn(threads), {gpu: Turn() for gpu in more_gpus}

    def take(kind: str | None, room: Room) -> None:
        turn.take(devices[kind] if kind else None, room)
        for gpu, other in more.items():
            other.take(gpu if kind == "cuda" else None, room)

    try:
        yield take
    finally:
        for each in (turn, *more.values()):
            each.release()
