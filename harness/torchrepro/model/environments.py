"""An environment: a stack to build or borrow, as a short TOML file describes it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

from torchrepro.model import migrations, versions
from torchrepro.model.errors import UserError
from torchrepro.shared.codec import DecodeError, decode

FORMAT = 1
_SHORTHAND = re.compile(r"(torch|conda|cudnn)-(\d[\w.+]*|latest)")


class Source(Enum):
    WHEEL = "wheel"
    CONDA = "conda"
    CONDA_CUDA = "conda-cuda"


@dataclass(frozen=True)
class Ladder:
    """Versions of one part of the stack, oldest first."""

    torch: tuple[str, ...] = ()
    cudnn: tuple[str, ...] = ()


@dataclass(frozen=True)
class Environment:
    """With no `torch`, it is an existing interpreter: `interpreter`, or the harness's own."""

    name: str
    format: int = FORMAT
    description: str | None = None
    torch: str | None = None
    source: Source = Source.WHEEL
    python: str | None = None
    packages: tuple[str, ...] = ()
    index: str | None = None
    prerelease: bool = False
    wheelhouse: str | None = None
    interpreter: str | None = None
    cudnn: str | None = None
    cudnn_folder: str | None = None
    ladder: Ladder | None = None
    pinned: str | None = None
    """`NAME==VERSION`, to lay beside this torch. Only a bisect sets it, and no file."""

    def with_torch(self, version: str) -> Environment:
        changes: dict[str, Any] = {"torch": version, "interpreter": None, "ladder": None}
        return dataclasses.replace(self, name=f"torch {version}", **changes)

    def with_cudnn(self, version: str) -> Environment:
        changes: dict[str, Any] = {"cudnn": version, "cudnn_folder": None, "ladder": None}
        return dataclasses.replace(self, name=f"cuDNN {version}", **changes)

    def with_release(self, package: str, version: str) -> Environment:
        return dataclasses.replace(
            self, name=f"{package} {version}", pinned=f"{package}=={version}"
        )

    def rungs(self) -> list[Environment]:
        ladder = self.ladder or Ladder()
        return [*map(self.with_torch, ladder.torch), *map(self.with_cudnn, ladder.cudnn)]


def name_of(word: str) -> str:
    """The name that a run records for `--env WORD`, which may be a file."""
    return PurePath(word).name.removesuffix(".toml")


def shorthand(name: str) -> Environment | None:
    """`torch-2.5`, `conda-2.5` and `cudnn-9.16` need no file."""
    found = _SHORTHAND.fullmatch(name)
    if found is None:
        return None
    kind, version = found.groups()
    if kind == "cudnn":
        return Environment(name, cudnn=version)
    return Environment(
        name, torch=version, source=Source.CONDA if kind == "conda" else Source.WHEEL
    )


def parse(document: Mapping[str, Any], name: str, file: str) -> Environment:
    try:
        migrations.readable({"format": FORMAT, **document}, FORMAT)
        if not document:  # A file that was cut short must not test the current stack.
            raise DecodeError("the file sets nothing; give it at least a description")
        if "name" in document:
            raise DecodeError("an environment is named by its file; remove the key 'name'")
        if "pinned" in document:
            raise DecodeError("'pinned' is no key; name the package under 'packages'")
        for key in ("torch", "cudnn", "python"):
            if type(document.get(key)) in (int, float):
                raise DecodeError(f"{key}: put the version in quotes, or 2.10 would read as 2.1")
        environment = decode(Environment, {**document, "name": name}, strict=True)
        _check(environment)
    except (DecodeError, UserError) as error:
        raise UserError(f"{file}: {error}") from None
    return environment


def _check(environment: Environment) -> None:
    ladder = environment.ladder or Ladder()
    for version in (environment.torch, environment.cudnn):
        if version is not None and version != versions.LATEST:
            versions.parse(version)
    if environment.python is not None:
        versions.parse(environment.python)
    for first, second in (("torch", "interpreter"), ("cudnn", "cudnn_folder")):
        if getattr(environment, first) is not None and getattr(environment, second) is not None:
            raise DecodeError(f"give {first} or {second}, not both")
    for key in ("interpreter", "cudnn_folder", "wheelhouse", "index"):
        if getattr(environment, key) == "" or "\0" in (getattr(environment, key) or ""):
            raise DecodeError(f"{key} is empty or unreadable; fill it in or leave it out")
    builds = environment.packages or environment.python or environment.source is not Source.WHEEL
    if builds and not environment.torch and not ladder.torch:
        raise DecodeError("source, python and packages describe a build, so torch is needed too")
    for package in environment.packages:
        if not re.match(r"[A-Za-z0-9]", package):
            raise DecodeError(f"packages: {package!r} is no package's name")
    if environment.ladder is not None:
        steps = [versions.parse(each) for each in ladder.torch or ladder.cudnn]
        if len(steps) < 2 or (ladder.torch and ladder.cudnn):
            raise DecodeError("a ladder lists two or more versions, of either torch or cudnn")
        if steps != sorted(set(steps)):
            raise DecodeError("a ladder lists each version once, oldest first")
