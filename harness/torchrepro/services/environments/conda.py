"""conda-forge's builds of torch, through micromamba."""

import json
import os
import shutil
from pathlib import Path

from packaging.version import Version

from torchrepro.model.environments import Environment, Source
from torchrepro.model.errors import StackError
from torchrepro.model.text import Progress
from torchrepro.services import locks
from torchrepro.services.environments.installers import call

_CHANNEL = ["--override-channels", "-c", "conda-forge"]
_OLDEST = Version("1.10")  # Older builds predate what the worker uses of torch.
_COMPILES_BELOW = {Version("2.6"): "3.13", Version("2.10"): "3.14"}


def available(environment: Environment, say: Progress) -> list[str]:
    command = [_micromamba(), "search", *_CHANNEL, "--json", _spec(environment, "*")]
    try:
        packages = json.loads(_call(command, "looking up torch", say))["result"]["pkgs"]
    except (ValueError, KeyError):
        raise StackError("micromamba's search gave no list; version 2 or newer is needed") from None
    return list({each["version"] for each in packages if Version(each["version"]) >= _OLDEST})


def install_torch(environment: Environment, version: str, folder: Path, say: Progress) -> None:
    # The solver would give these releases a numpy and an MKL that they cannot load.
    pins = ["numpy<2", "mkl<2024.1"] if Version(version) < Version("2.2") else ["numpy"]
    # It would also choose a Python on which these releases run, but cannot compile.
    below = next((v for torch, v in _COMPILES_BELOW.items() if Version(version) < torch), "4")
    python = f"python={environment.python}" if environment.python else f"python>=3.9,<{below}"
    wanted = [_spec(environment, version), python, *pins, *environment.packages]
    command = [_micromamba(), "create", "-y", "-q", "-p", str(folder), *_CHANNEL, *wanted]
    _call(command, f"installing torch {version}", say)


def _call(command: list[str], doing: str, say: Progress) -> str:
    """Calls take turns, or one would rewrite the channel's index while another reads it."""
    lock = locks.machine_folder() / "micromamba"
    if locks.is_held(lock):
        say("  waiting for another build's micromamba")
    with locks.locked(lock):
        return call(command, doing, say)


def _spec(environment: Environment, version: str) -> str:
    return f"pytorch={version}={'cuda' if environment.source is Source.CONDA_CUDA else 'cpu'}*"


def _micromamba() -> str:
    found = shutil.which("micromamba") or shutil.which(os.environ.get("MAMBA_EXE", ""))
    if found is None:
        raise StackError(
            "conda-forge environments need micromamba on PATH. Install it with "
            "`conda install -c conda-forge micromamba` or `brew install micromamba`, or as "
            'its own manual says under "Micromamba Installation"'
        )
    return found
