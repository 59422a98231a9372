"""Running one cell after another in one process, each as if it were the first.

What the harness changes is put back. What a case changes is only looked for, and ends the process:
a flag can be set again, but not the plans that a library chose while it was on.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

import torch

from torchrepro.shared.messages.outcomes import HARMLESS, Outcome, Result
from torchrepro.shared.messages.progress import Phase, Remarks, Reporter, Room, Timing
from torchrepro.shared.messages.tasks import CellTask
from torchrepro.worker.backend import flags, memory, state
from torchrepro.worker.process import descendants

# torch sets these for itself, on first use.
_TORCHS_VARIABLES = ("CUDA_MODULE_LOADING", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_MOST_HOST_GROWTH = {"cpu": 1 << 30, "cuda": 3 << 30}
_MOST_KEPT_ON_THE_GPU = 128 << 20
_SMALL_STEP_S = 0.02


class Tenancy:
    """One cell's stay. It passes the cell's messages on, and learns from them how the cell went."""

    def __init__(self, channel: Reporter, task: CellTask) -> None:
        self._channel = channel
        self._task = task
        self._outcome: Outcome | None = None
        self._has_warned = False
        self._threads = torch.get_num_threads()
        self._warns_always = torch.is_warn_always_enabled()
        self._path = list(sys.path)
        self._modules = set(sys.modules)
        self._cwd = os.getcwd()
        with _using_up_no_warning():
            flags.apply(task.mode)
            self._attention = flags.attention_turned_off()
            self._before = _snapshot()
        # torch gives many warnings only once in a process, and an earlier cell may have had them.
        torch.set_warn_always(True)

    def enter(self, phase: Phase, device: str | None = None, room: Room = Room.BESIDE) -> None:
        if phase is Phase.TIMING:  # A warning in every call would count in the step's time.
            torch.set_warn_always(self._warns_always)
        self._channel.enter(phase, device, room)

    def send(self, message: object) -> None:
        if isinstance(message, Result):
            self._outcome = message.outcome
        elif isinstance(message, Remarks):
            self._has_warned = bool(message.warnings)
        elif isinstance(message, Timing):
            # A small reference gains less from a tuned malloc than a new process would cost.
            memory.allow_tuning(not self._times_the_host or message.median_s > _SMALL_STEP_S)
        self._channel.send(message)

    @property
    def _times_the_host(self) -> bool:
        return self._task.timed and self._task.mode.device == "cpu"

    def tidy(self, resident_at_first: int) -> tuple[str, ...]:
        """Put back what can be, and name the rest."""
        if self._outcome not in HARMLESS[self._task.mode.device]:
            return ("whatever its failure damaged",)
        try:
            self._put_back()
            kept = memory.give_back()
            with _using_up_no_warning():
                after = _snapshot()
        except Exception as error:  # CUDA reports a fault late.
            return (f"{type(error).__name__} while tidying",)
        growth = memory.private_bytes() - resident_at_first
        has_imported = bool(sys.modules.keys() - self._modules)
        signs = {
            "a warning, which an import gives only once": self._has_warned and has_imported,
            "malloc's settings": self._times_the_host and memory.is_tuned(),
            "GPU memory": kept > _MOST_KEPT_ON_THE_GPU,
            "host memory": growth > _MOST_HOST_GROWTH[self._task.mode.device],
            "the CUDA stream": not _is_on_the_default_stream(),
        }
        changed = [
            name for name in {**self._before, **after} if self._before.get(name) != after.get(name)
        ]
        return (*changed, *(name for name, is_seen in signs.items() if is_seen))[:8]

    def _put_back(self) -> None:
        flags.turn_attention_off(self._attention)
        torch.set_num_threads(self._threads)
        torch.set_warn_always(self._warns_always)
        torch.clear_autocast_cache()
        sys.path[:] = self._path
        self._forget_the_cases_modules()
        gc.collect()

    def _forget_the_cases_modules(self) -> None:
        """The next case may have a helper of the same name, and must not meet this one's state."""
        folders = {os.path.dirname(self._task.path), self._cwd}
        new = sys.modules.keys() - self._modules
        own = {name for name in new if "." not in name and _folders_of(name) & folders}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        importlib.invalidate_caches()


@contextlib.contextmanager
def _using_up_no_warning() -> Iterator[None]:
    """Some of torch's flags warn when first touched, and that warning is the cell's."""
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        undo.callback(torch.set_warn_always, torch.is_warn_always_enabled())
        torch.set_warn_always(True)
        yield


def _folders_of(module: str) -> set[str]:
    """The entries of `sys.path` in which a top-level module or package was found."""
    names = getattr(sys.modules[module], "__dict__", {})
    return {
        os.path.dirname(each) for each in names.get("__path__") or [names.get("__file__") or ""]
    }


def _is_on_the_default_stream() -> bool:
    cuda = torch.cuda
    return not cuda.is_initialized() or bool(cuda.current_stream() == cuda.default_stream())


def _snapshot() -> dict[str, object]:
    # Python makes a dummy for any of torch's own threads that runs Python code.
    threads = [each for each in threading.enumerate() if type(each).__name__ != "_DummyThread"]
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU)
    return {
        **state.snapshot(),
        "os.environ": {k: v for k, v in os.environ.items() if k not in _TORCHS_VARIABLES},
        "the working folder": os.getcwd(),
        "threads": len(threads),
        "child processes": descendants.children(),
        "the cores": os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        "resource limits": [resource.getrlimit(each) for each in limits],
        "signal handlers": [signal.getsignal(each) for each in signal.Signals],
        "an alarm": signal.getitimer(signal.ITIMER_REAL) != (0, 0),
        "the standard streams": (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "the interpreter": (gc.isenabled(), sys.gettrace(), sys.getprofile()),
    }
