"""Sharing devices between cells, across workers and runs: memory, and turns alone for timing."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from torchrepro.services import locks

_POLL_S = 0.02


@dataclass(frozen=True)
class Device:
    identity: str
    total_gib: float
    free_gib: float
    name: str = "CPU"
    selector: str = ""
    """Its entry in CUDA_VISIBLE_DEVICES."""

    @property
    def key(self) -> str:
        return hashlib.sha256(self.identity.encode()).hexdigest()[:12]


def host() -> Device:
    """The CPU. Jobs pinned to other cores of the machine count as on another."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    memory = psutil.virtual_memory()
    total = min(memory.total, _cgroup_limit() or memory.total)
    return Device(f"cpu {cores}", total / 2**30, min(memory.available, total) / 2**30)


def _cgroup_limit() -> int | None:
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        return int(file.read())
    return None


@contextlib.contextmanager
def reserve(devices: Sequence[Device], gib: float) -> Iterator[Device]:
    """Wait for `gib` on the least loaded device. An idle device admits any request."""
    folder = locks.machine_folder()
    queue = hashlib.sha256(" ".join(each.key for each in devices).encode()).hexdigest()[:12]
    with contextlib.ExitStack() as held:
        # Holding the head of the queue while waiting keeps small requests from starving a big one.
        with locks.locked(folder / f"{queue}.queue"):
            while (device := _admit(devices, gib, held)) is None:
                time.sleep(_POLL_S)
        yield device


def _admit(devices: Sequence[Device], gib: float, held: contextlib.ExitStack) -> Device | None:
    folder = locks.machine_folder()
    with locks.locked(folder / "ledger"):
        loads = {each: _reserved(each) for each in devices}
        fitting = [each for each, load in loads.items() if not load or load + gib <= each.free_gib]
        if not fitting:
            return None
        device = min(fitting, key=loads.__getitem__)
        claim = folder / f"{device.key}_{gib!r}_{secrets.token_hex(4)}.claim"
        held.enter_context(locks.locked(claim))
        held.callback(claim.unlink, missing_ok=True)
        return device


def _reserved(device: Device) -> float:
    total = 0.0
    for claim in locks.machine_folder().glob(f"{device.key}_*.claim"):
        if locks.is_held(claim):
            total += float(claim.name.split("_")[1])
        else:
            claim.unlink(missing_ok=True)
    return total


class Turn:
    """One cell's place on one device at a time: beside other cells, or alone."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        self._current: tuple[Device | None, bool] = (None, False)

    def take(self, device: Device | None, *, alone: bool = False) -> None:
        if (device, alone) == self._current:
            return
        self.release()
        if device is not None:
            gate, turn = (locks.machine_folder() / f"{device.key}.{n}" for n in ("gate", "turn"))
            # Those who want to be alone keep the gate shut together, so they go back to back
            # and the device is emptied once for all of them.
            if alone:
                self._held.enter_context(locks.locked(gate, shared=True))
                self._held.enter_context(locks.locked(turn))
            else:
                with locks.locked(gate):
                    self._held.enter_context(locks.locked(turn, shared=True))
        self._current = (device, alone)

    def release(self) -> None:
        self._held.close()
        self._current = (None, False)
