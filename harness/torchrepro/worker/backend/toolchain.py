"""The C++ builds that Inductor runs: making them work under conda, safe to kill, and quick."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch

_LINKING = ("-l", "-L", "-Wl,", "-shared")
_run = subprocess.run
_builds: list[list[str]] = []


def find_conda() -> None:
    """Some of conda's builds look for their headers where activation would have said."""
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        os.environ["CONDA_PREFIX"] = sys.prefix


def prepare() -> None:
    if subprocess.run is not _run_whole:
        subprocess.run = _run_whole
        suit_conda()


def suit_conda() -> None:
    find_conda()
    _expose_sleef()


def _expose_sleef() -> None:
    """conda keeps torch's vector maths in a library that kernels are not linked with.

    Inductor's probe, which runs in a new process, would then silently turn vectorising off.
    """
    path = os.path.join(sys.prefix, "lib", "libsleef.so.3")
    with contextlib.suppress(OSError):
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        os.environ["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {path}".strip()


def _run_whole(args: Any, *rest: Any, **options: Any) -> Any:
    """Inductor trusts any binary that exists, so a killed build must not leave half of one."""
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_build = cache and isinstance(args, list) and "-o" in args[:-1]
    if not is_build or not (target := str(args[args.index("-o") + 1])).startswith(str(cache)):
        return _run(args, *rest, **options)
    part = f"{target}.{os.getpid()}.part"
    done = _run([part if each == target else each for each in args], *rest, **options)
    if done.returncode == 0:
        os.replace(part, target)
        _builds.append(args)
    return done


def precompile_header() -> None:
    """With the flags of the last kernel built. GCC then uses it for any other with those flags.

    Reading this header is most of a kernel's build. Newer torch precompiles it by itself.
    """
    codecache = importlib.import_module("torch._inductor.codecache")
    if _builds and hasattr(codecache, "cpp_prefix_path"):
        header = codecache.cpp_prefix_path()
        command = [*_compiling_only(_builds[-1]), "-x", "c++-header", header, "-o", f"{header}.gch"]
        _run_whole(command, capture_output=True)


def _compiling_only(command: Sequence[str]) -> list[str]:
    at = command.index("-o")
    kept = [*command[:at], *command[at + 2 :]]
    return [each for each in kept if not each.startswith(_LINKING) and not each.endswith(".cpp")]


def lacks_vectors() -> bool:
    """Whether Inductor found no way to use the vector instructions that torch itself uses."""
    for name in ("cpu_vec_isa", "codecache"):
        if usable := getattr(
            sys.modules.get(f"torch._inductor.{name}"), "valid_vec_isa_list", None
        ):
            return "CPU capability usage: AVX" in torch.__config__.show() and not usable()
    return False
