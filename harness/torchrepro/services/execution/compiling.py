"""The environment of the processes that compile, and the folder in which they keep binaries."""

import os
from collections.abc import Mapping
from pathlib import Path

from torchrepro.services.execution import stack_caches
from torchrepro.services.execution.machine import Machine
from torchrepro.shared.messages.server import COMPILES_ON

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
    recipe = stack_caches.compiled(machine, environment)
    return stack_caches.folder(
        "kernels", machine, recipe, environment.get("TORCHINDUCTOR_CACHE_DIR")
    )
