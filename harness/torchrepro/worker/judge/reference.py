"""The right values: a case's step in float64 on plain kernels, shared between a run's cells."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from torchrepro.protocol import Phase, Reporter
from torchrepro.worker.backend import flags
from torchrepro.worker.cases.subject import Subject, host_turn, seed_everything, snapshot

_MOST_SHARED_BYTES = 1 << 29
_MOST_THREADS = 8
_MOST_UNFOLDED = 1 << 25
_HUGE_HEAP_BYTES = 1 << 32
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -4, 14


@dataclass(frozen=True)
class Reference:
    outputs: dict[str, torch.Tensor]
    drew_randomness: bool
    depends_on_mode: bool


def shared(reporter: Reporter, subject: Subject, stem: str) -> Reference:
    """The variant's reference, computed by the first cell to need it and kept at `stem`."""
    stem = f"{stem}-{subject.reference_device}"
    paths = {False: f"{stem}.pt", True: f"{stem}-{subject.mode.name}.pt"}
    reporter.enter(Phase.QUEUE)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            fcntl.flock(held.enter_context(open(f"{stem}.lock", "w")), fcntl.LOCK_EX)
        for path in filter(os.path.exists, paths.values()):
            held.close()
            reporter.enter(Phase.REFERENCE, host_turn(subject.device))
            return Reference(**torch.load(path, map_location="cpu"))
        reference = compute(reporter, subject)
        if sum(each.numel() * 8 for each in reference.outputs.values()) <= _MOST_SHARED_BYTES:
            _save(reference, paths[reference.depends_on_mode])
        return reference


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, and take new ones in huge pages.

    Fresh small pages can cost a reference more than its arithmetic.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.malloc.restype = ctypes.c_void_p
        size = ctypes.c_size_t(_HUGE_HEAP_BYTES)
        # Untouched, the block takes no memory. Freed, it stays in the heap with its advice.
        if block := libc.malloc(size):
            libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(block))


def compute(reporter: Reporter, subject: Subject, *within: Any, reseed: bool = False) -> Reference:
    """Run the reference, its step inside `within`. `reseed` changes what the step draws."""
    reporter.enter(Phase.REFERENCE, subject.reference_device)
    make = subject.make(is_reference=True)
    with flags.plain_kernels(), contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(_threads())
        undo.callback(setattr, F, "conv2d", F.conv2d)
        F.conv2d = functools.partial(_convolve_in_parts, F.conv2d)
        step = subject.set_up(make)
        if reseed:
            seed_everything(subject.seed + 1)
            # A step that seeds itself still draws other values on another device or dtype.
            manual_seed = torch.manual_seed
            undo.callback(setattr, torch, "manual_seed", manual_seed)
            torch.manual_seed = lambda seed: manual_seed(seed + 1)
        before = _generator_states(subject.reference_device)
        with contextlib.ExitStack() as modes:
            for mode in within:
                modes.enter_context(mode)
            returned = step()
        drew = before != _generator_states(subject.reference_device)
    return Reference(snapshot(returned), drew, make.depends_on_mode)


def _convolve_in_parts(convolve: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernel unfolds the whole batch at once, and is far quicker on a part of it."""
    if len(args) < 2 or args[0].dim() != 4 or args[0].device.type != "cpu":
        return convolve(*args, **kwargs)
    x, weight = args[:2]
    unfolded = x.numel() * weight.shape[2:].numel()
    if unfolded <= _MOST_UNFOLDED:
        return convolve(*args, **kwargs)
    parts = x.split(max(len(x) * _MOST_UNFOLDED // unfolded, 1))
    return torch.cat([convolve(part, *args[1:], **kwargs) for part in parts])


def _generator_states(device: str) -> list[Any]:
    states = [torch.get_rng_state()]
    if device == "cuda":
        states.append(torch.cuda.get_rng_state())
    return [state.tolist() for state in states]


def _threads() -> int:
    """Half of the idle cores. Threads that must share one can take ten times as long as two."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    idle = cores
    with contextlib.suppress(OSError), open("/proc/loadavg") as file:
        idle -= int(file.read().split()[3].split("/")[0]) - 1
    return min(max(idle // 2, 2), cores, _MOST_THREADS)


def _save(reference: Reference, path: str) -> None:
    try:
        torch.save(vars(reference), path + ".part")
        os.replace(path + ".part", path)
    except (OSError, RuntimeError):  # With a full disk, the next cell computes its own.
        with contextlib.suppress(OSError):
            os.remove(path + ".part")
