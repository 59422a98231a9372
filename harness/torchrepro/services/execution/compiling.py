"""The environment of the processes that compile, and the folder in which they keep binaries."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torchrepro.model.errors import UserError
from torchrepro.services import cache
from torchrepro.services.execution.machine import Machine
from torchrepro.services.hashing import digest
from torchrepro.shared.codec import encode
from torchrepro.shared.protocol import COMPILES_ON

_LEAST_GIB = 0.5
_MOST_BUILDS = 8
SETTINGS = {
    # A stored graph would skip the very passes under test. Binaries are stored by their source
    # and flags, so those are kept.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
    "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO": "0",
    "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO": "0",
    "TORCH_CACHING_PRECOMPILE": "0",
    # Otherwise each cell would start a worker for each core.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # The user's shell may have turned the compiler off for other programs.
    "TORCHDYNAMO_DISABLE": "",
    "TORCH_COMPILE_DISABLE": "",
    "TORCHDYNAMO_SUPPRESS_ERRORS": "",
}


def variables(
    machine: Machine, device: str, environment: Mapping[str, str], spare: Path
) -> dict[str, str]:
    """For the fork server of a compile mode. `spare` is used if the cache cannot be written."""
    folder = _cache_folder(machine, environment) or spare
    return {
        **SETTINGS,
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
        COMPILES_ON: device,
        "TORCHINDUCTOR_CACHE_DIR": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def for_a_whole_step() -> dict[str, str]:
    """A whole model has hundreds of kernels, so it builds them on its share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    share = cores // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    return {"TORCHINDUCTOR_COMPILE_THREADS": str(min(max(share, 1), _MOST_BUILDS))}


def _cache_folder(machine: Machine, environment: Mapping[str, str]) -> Path | None:
    recipe = _all_that_shapes_a_binary(machine, environment)
    with contextlib.suppress(OSError, UserError):
        if chosen := environment.get("TORCHINDUCTOR_CACHE_DIR"):
            folder = Path(chosen, f"torchrepro-{digest(recipe)}").absolute()
            folder.mkdir(parents=True, exist_ok=True)
        else:
            title = f"kernels of torch {machine.stack.torch}"
            folder = cache.obtain(title, recipe, lambda _: None, _LEAST_GIB, lambda _: None)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return None


def _all_that_shapes_a_binary(
    machine: Machine, environment: Mapping[str, str]
) -> dict[str, object]:
    """Inductor's own keys leave out the headers, and what `-march=native` stands for."""
    compilers = (environment.get("CXX", "g++"), environment.get("CC", "gcc"), "clang++")
    programs = [shutil.which(each, path=environment.get("PATH")) for each in compilers]
    torch = Path(machine.torch_file).parent
    files = [
        *map(Path, filter(None, programs)),
        torch / "version.py",
        *torch.glob("lib/libtorch_cpu.*"),
    ]
    return {
        "stack": encode(machine.stack),
        "files": [_identity(each) for each in files],
        "processor": _processor_features(),
    }


def _identity(path: Path) -> list[object]:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return [os.path.realpath(path), status.st_size, status.st_mtime_ns]
    return [str(path)]


def _processor_features() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return next((line for line in file if line.startswith(("flags", "Features"))), "")
    return ""
