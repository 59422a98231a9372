"""What newly allocated memory holds, and how the allocator treats freed memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

import torch

_HUGE_HEAP_BYTES = 1 << 32
_MOST_FILLED_BYTES = 1 << 31
_ASSUMED_FREE_BYTES = 1 << 32
_CONTAINER_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB, _MADV_HUGEPAGE = -1, -4, -6, 14
# glibc fills new blocks with the complement of this value's low byte: all ones, which is NaN.
_ALL_ONES = 0x100
_libc = ctypes.CDLL(None)
_may_tune, _is_tuned = True, False


@contextlib.contextmanager
def fresh_memory_as_nan(device: str) -> Iterator[None]:
    """Inside, output that a kernel leaves unwritten holds NaN, and not an earlier call's result."""
    if device == "cuda":
        _fill_cached_blocks()
    if device == "cuda" or not hasattr(_libc, "mallopt"):
        yield
        return
    _libc.mallopt(_M_PERTURB, _ALL_ONES)
    try:
        yield
    finally:
        _libc.mallopt(_M_PERTURB, 0)


def _fill_cached_blocks() -> None:
    """A step's later call takes its memory from the blocks that the call before it freed."""
    blocks = [block for each in torch.cuda.memory_snapshot() for block in each["blocks"]]
    sizes = sorted((each["size"] for each in blocks if each["state"] == "inactive"), reverse=True)
    if sum(sizes) > _MOST_FILLED_BYTES:
        return
    held = []
    with contextlib.suppress(RuntimeError):  # The case may have capped its memory.
        for size in sizes:
            # A request over 1 MiB would not be served from the pool of small blocks.
            for piece in [1 << 20, size - (1 << 20)] if 1 << 20 < size <= 2 << 20 else [size]:
                held.append(torch.full((piece,), 255, dtype=torch.uint8, device="cuda"))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, and take new ones in huge pages.

    Fresh small pages can cost a reference more than its arithmetic.
    glibc cannot be set back, so no CPU step is timed in this process afterwards.
    """
    global _is_tuned
    if not _may_tune:
        return
    with contextlib.suppress(AttributeError):
        _libc.mallopt(_M_MMAP_MAX, 0)
        _is_tuned = True
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _libc.malloc.restype = ctypes.c_void_p
        size = ctypes.c_size_t(_HUGE_HEAP_BYTES)
        # Untouched, the block takes no memory. Freed, it stays in the heap with its advice.
        if block := _libc.malloc(size):
            _libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
            _libc.free(ctypes.c_void_p(block))


def allow_tuning(is_allowed: bool) -> None:
    """Say whether `keep_freed_memory` may act."""
    global _may_tune
    _may_tune = is_allowed


def is_tuned() -> bool:
    return _is_tuned


def give_back() -> int:
    """Return freed memory to the host and the GPU. The answer is what torch still holds on that."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(ctypes.c_size_t(0))
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.backends.cuda.cufft_plan_cache.clear()
    # A workspace may have been cut from a large block, which it would keep from being freed.
    getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return int(torch.cuda.memory_reserved())


def free_bytes(device: torch.device) -> int:
    """What this process could still take, within its container's limit."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device.index or 0)
        return int(free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))
    limits = []
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        limits += [int(line.split()[1]) * 1024 for line in file if "MemAvailable" in line]
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(f"/sys/fs/cgroup/{limit}") as file:
            limits.append(int(file.read()) - private_bytes())
    return max(min(limits, default=_ASSUMED_FREE_BYTES), 0)


def private_bytes() -> int:
    """This process's resident memory without mapped files, where Linux can say."""
    with contextlib.suppress(OSError), open("/proc/self/status") as file:
        return next((int(line.split()[1]) * 1024 for line in file if "RssAnon" in line), 0)
    return 0
