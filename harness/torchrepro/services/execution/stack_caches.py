"""What a stack keeps from run to run, in folders that are named for all that shapes it."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torchrepro
from torchrepro.model.errors import UserError
from torchrepro.services import cache
from torchrepro.services.execution.machine import Machine
from torchrepro.services.hashing import digest
from torchrepro.shared.codec import encode

_LEAST_GIB = 0.5
# The variables that choose which code runs in torch and in the libraries below it.
_CHOOSES_CODE = re.compile(
    r"(TORCH|PYTORCH|ATEN|MKL|DNNL|ONEDNN|OPENBLAS|CUBLAS|CUDNN|NVIDIA|LD)_|PYTHON(PATH|HOME)"
)


def folder(
    what: str, machine: Machine, recipe: Mapping[str, object], inside: str | None = None
) -> Path | None:
    """In the cache, unless the user chose a folder. None if it cannot be written."""
    with contextlib.suppress(OSError, UserError):
        if inside:
            found = Path(inside, f"torchrepro-{digest(recipe)}").absolute()
            found.mkdir(parents=True, exist_ok=True)
        else:
            title = f"{what} of torch {machine.stack.torch}"
            found = cache.obtain(title, recipe, lambda _: None, _LEAST_GIB, lambda _: None)
        tempfile.TemporaryFile(dir=found).close()
        return found
    return None


def compiled(machine: Machine, environment: Mapping[str, str]) -> dict[str, object]:
    """Inductor's own keys leave out the headers, and what `-march=native` stands for."""
    compilers = (environment.get("CXX", "g++"), environment.get("CC", "gcc"), "clang++")
    programs = [shutil.which(each, path=environment.get("PATH")) for each in compilers]
    torch = Path(machine.torch_file).parent
    files = [
        *map(Path, filter(None, programs)),
        torch / "version.py",
        *torch.glob("lib/libtorch_cpu.*"),
    ]
    return _recipe(machine, [_identity(each) for each in files])


def judged(machine: Machine, environment: Mapping[str, str]) -> dict[str, object]:
    """All the code that a reference runs, so that an edit to any file of it is noticed."""
    torch, harness = Path(machine.torch_file).parent, Path(torchrepro.__file__).parent
    files = _code_in([torch, torch.with_name("torchvision"), harness])
    variables = {name: value for name, value in environment.items() if _CHOOSES_CODE.match(name)}
    return _recipe(machine, digest([[_identity(each) for each in files], variables]))


def _recipe(machine: Machine, files: object) -> dict[str, object]:
    return {"stack": encode(machine.stack), "files": files, "processor": _processor_features()}


def _code_in(packages: Iterable[Path]) -> list[str]:
    return sorted(
        os.path.join(parent, name)
        for package in packages
        for parent, _, names in os.walk(package)
        for name in names
        if name.endswith(".py") or ".so" in name
    )


def _identity(path: str | Path) -> list[object]:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return [os.path.realpath(path), status.st_size, status.st_mtime_ns]
    return [str(path)]


def _processor_features() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return next((line for line in file if line.startswith(("flags", "Features"))), "")
    return ""
