"""From an environment's description to a verified interpreter."""

import dataclasses
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrepro.model import versions
from torchrepro.model.environments import Environment, Source
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.text import Progress
from torchrepro.services import cache
from torchrepro.services.environments import conda, wheels
from torchrepro.services.execution.runner import Runner
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages.stacks import Stack

_GIB = {Source.WHEEL: 8.0, Source.CONDA: 3.0, Source.CONDA_CUDA: 8.0}
_OVERLAY_GIB = 1.5


def prepare(
    environment: Environment, say: Progress = lambda line: None, *, refresh: bool = False
) -> Interpreter:
    """Build what is not cached. `refresh` looks again for the newest release that fits.

    Every runner checks again that what it loads is what was asked for.
    """
    base = _base(environment, say, refresh)
    if environment.cudnn_folder:
        return _overlay_from_folder(base, Path(environment.cudnn_folder), say)
    if environment.cudnn:
        return _overlay_from_wheel(environment, base, say, refresh)
    return base


def available(environment: Environment, part: str, say: Progress = lambda line: None) -> list[str]:
    """The versions of "torch" or "cudnn" that this environment could be built with."""
    if part == "cudnn":
        package = _cudnn_package(_base(environment, say, refresh=False))
        found = wheels.available(environment, package, say)
        return [each for each in found if not each.startswith("0.")]  # 0.x is a placeholder upload.
    if environment.source is Source.WHEEL:
        return list(wheels.available(environment, "torch", say))
    return conda.available(environment, say)


def _origin(environment: Environment) -> dict[str, Any]:
    python = environment.python
    if python is None and environment.source is Source.WHEEL:
        python = ".".join(platform.python_version_tuple()[:2])
    return {
        "source": environment.source.value,
        "python": python,
        "index": environment.index,
        "prerelease": environment.prerelease,
        "wheelhouse": environment.wheelhouse,
        "machine": platform.machine(),
    }


def _local_build(environment: Environment, package: str, version: str) -> dict[str, str]:
    """A hash of the wheelhouse's wheel, since another build can take the same name there.

    Once the wheel is gone, the last hash is used, so the environment built from it still works.
    """
    if not environment.wheelhouse:
        return {}
    found = wheels.contents(environment.wheelhouse, package, version)
    build = cache.remembered(
        [environment.wheelhouse, package, version],
        lambda: cache.digest(found) if found else "",
        refresh=bool(found),
    )
    return {"build": build} if build else {}


def _base(environment: Environment, say: Progress, refresh: bool) -> Interpreter:
    wanted = environment.torch
    if wanted is None:
        return Interpreter.named(environment.interpreter)
    from_wheels = environment.source is Source.WHEEL

    def look_up() -> str:
        if from_wheels:
            return wheels.newest(environment, "torch", wanted, say)
        return versions.pick("torch", wanted, conda.available(environment, say))[-1]

    version = cache.remembered([_origin(environment), "torch", wanted], look_up, refresh=refresh)
    install = wheels.install_torch if from_wheels else conda.install_torch
    build = _local_build(environment, "torch", version) if from_wheels else {}
    return _obtain(
        f"torch {version} ({environment.source.value})",
        {**_origin(environment), "packages": environment.packages, **build},
        _GIB[environment.source],
        lambda folder: install(environment, version, folder / "env", say),
        lambda folder: Interpreter(str(folder / "env/bin/python"), torch=version),
        say,
    )


def _overlay_from_wheel(
    environment: Environment, base: Interpreter, say: Progress, refresh: bool
) -> Interpreter:
    wanted = environment.cudnn or versions.LATEST
    package = cache.remembered(
        [base.python, "package"], lambda: _cudnn_package(base), refresh=refresh
    )
    version = cache.remembered(
        [_origin(environment), package, wanted],
        lambda: wheels.newest(environment, package, wanted, say),
        refresh=refresh,
    )
    loads = ".".join(version.split(".")[:3])  # The library leaves out the wheel's build number.
    base = dataclasses.replace(base, cuda=package.rpartition("-cu")[2])
    build = _local_build(environment, package, version)
    return _obtain(
        f"cuDNN {version} ({package.rpartition('-')[2]})",
        {"package": package, "machine": platform.machine(), **build},
        _OVERLAY_GIB,
        lambda folder: wheels.install_library(environment, f"{package}=={version}", folder, say),
        lambda folder: _laid_over(base, folder / "nvidia/cudnn/lib", loads),
        say,
    )


def _overlay_from_folder(base: Interpreter, source: Path, say: Progress) -> Interpreter:
    libraries = {path.name: str(path.resolve()) for path in sorted(source.glob("libcudnn*.so*"))}
    if not any(name.startswith("libcudnn.so.") for name in libraries):
        raise UserError(f"{source}: holds no libcudnn.so.N")

    def link(folder: Path) -> None:
        # Only cuDNN is linked: the whole folder on the search path could replace cuBLAS too.
        (folder / "lib").mkdir()
        for name, target in libraries.items():
            (folder / "lib" / name).symlink_to(target)

    return _obtain(
        "cuDNN from a folder", libraries, 0.001, link, lambda at: _laid_over(base, at / "lib"), say
    )


def _laid_over(base: Interpreter, folder: Path, version: str | None = None) -> Interpreter:
    names = sorted((each.name for each in folder.glob("libcudnn.so.*")), key=len)
    if not names:
        raise StackError(f"{folder}: holds no libcudnn.so.N")
    before = base.environment()
    variables = {
        # torch's own run path outranks LD_LIBRARY_PATH, so that alone would keep the old library.
        "LD_PRELOAD": " ".join(filter(None, [names[0], before.get("LD_PRELOAD")])),
        "LD_LIBRARY_PATH": ":".join(filter(None, [str(folder), before.get("LD_LIBRARY_PATH")])),
        "PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK": "1",
    }
    env = {**base.env, **variables}
    return dataclasses.replace(base, env=env, cudnn=version, cudnn_folder=str(folder))


def _obtain(
    title: str,
    recipe: dict[str, Any],
    gib: float,
    install: Callable[[Path], None],
    interpreter: Callable[[Path], Interpreter],
    say: Progress,
) -> Interpreter:
    def build(folder: Path) -> None:
        started = time.monotonic()
        say(f"{title}: building")
        install(folder)
        stack = _smoke_test(interpreter(folder))
        say(f"{title}: ready in {time.monotonic() - started:.0f} s, with {stack.lines()[0]}")

    return interpreter(cache.obtain(title, recipe, build, gib, say))


def _smoke_test(interpreter: Interpreter) -> Stack:
    with Runner(interpreter) as runner:
        return runner.stack


def _cudnn_package(base: Interpreter) -> str:
    stack = _smoke_test(base)
    if not stack.cuda or not stack.cudnn:
        raise StackError(
            f"torch {stack.torch} was built without cuDNN, so none can be laid over it"
        )
    return f"nvidia-cudnn-cu{stack.cuda.partition('.')[0]}"
