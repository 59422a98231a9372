"""Packages laid beside an interpreter's own, in a folder of the cache that leads its path."""

import dataclasses
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import (
    InvalidName,
    InvalidWheelFilename,
    canonicalize_name,
    parse_wheel_filename,
)
from packaging.version import InvalidVersion, Version

from torchrepro.model import versions
from torchrepro.model.environments import Environment
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.text import Progress
from torchrepro.services import cache
from torchrepro.services.environments import building, wheels
from torchrepro.services.environments.installers import call
from torchrepro.services.interpreter import Interpreter

_GIB = 0.5
_STACK = re.compile(r"torch|(pytorch-)?triton|nvidia-.+")
_BUILT_TOGETHER = ("numpy", "torchvision", "torchaudio")
"""Another version of one of these may not load beside this torch, so only the user may ask."""
_LIST = (
    "import importlib.metadata as m, json;"
    "found = (each.metadata for each in m.distributions());"
    "print(json.dumps([(each.get('Name'), each.get('Version')) for each in found if each]))"
)


def requirement(word: str) -> str:
    """A requirement as pip takes it, or a wheel's file, which is given back as `name @ file:`."""
    if word.endswith(".whl") and "://" not in word:
        if not os.path.isfile(word):
            raise UserError(f"{word}: no such file")
        try:
            word = f"{parse_wheel_filename(Path(word).name)[0]} @ {Path(word).resolve().as_uri()}"
        except InvalidWheelFilename as error:
            raise UserError(f"{word}: {error}") from None
    if word.endswith(".txt") or (os.path.isdir(word) and not word[0].isalnum()):
        raise UserError(
            f"{word}: --with takes one package each time, by its name or its wheel. "
            "Your own modules are found from the working folder and PYTHONPATH"
        )
    try:
        parsed = Requirement(word)
    except InvalidRequirement:
        raise UserError(f"{word}: is no requirement, such as einops or 'einops>=0.7'") from None
    if (file := _file(parsed)) and not os.path.isfile(file):
        raise UserError(f"{word}: no such file")
    if is_of_the_stack(parsed.name):
        raise UserError(f"{word}: is part of the stack under test, which --with does not change")
    return str(parsed)


def is_of_the_stack(package: str) -> bool:
    return bool(_STACK.fullmatch(canonicalize_name(package)))


def releases(
    base: Environment, package: str, span: str, others: Sequence[str], say: Progress
) -> tuple[Environment, ...]:
    """`base` with each release of a package in the range `A..B`, oldest first.

    `others` are the requirements that will lie beside each.
    """
    name = _searchable(package)
    first = versions.parse(versions.parse_range(span)[0])
    for each in map(Requirement, others):
        if canonicalize_name(each.name) == name and (each.specifier or each.url):
            raise UserError(f"{each}: --package chooses the version of {name}, so leave this out")
    found: list[str] = []
    for version in wheels.available(base, name, say, beside=building.prepare(base, say).python):
        found.append(version)
        if Version(Version(version).base_version) < first:
            break  # Each release costs a look-up.
    if not found:
        raise UserError(f"no release of {name} is on offer for this machine; check its name")
    return tuple(base.with_release(name, each) for each in versions.between(name, span, found))


def _searchable(package: str) -> str:
    try:
        name = canonicalize_name(package, validate=True)
    except InvalidName:
        raise UserError(f"{package!r} is no package's name, such as liger-kernel") from None
    # torch finds Triton through Python's path, but NVIDIA's libraries through its own.
    if is_of_the_stack(name) and not name.endswith("triton"):
        raise UserError(f"{name} cannot be laid beside a torch; search with --torch or --cudnn")
    return name


def with_packages(
    interpreter: Interpreter, environment: Environment, requirements: Sequence[str], say: Progress
) -> Interpreter:
    """The interpreter, with what it lacks of `requirements`. Its own files are not touched."""
    # In one solution with the rest, or a package that depends on it would bring its newest release.
    requirements = [*requirements, *filter(None, [environment.pinned])]
    if not requirements:
        return interpreter
    installed = packages_of(interpreter, say)
    wanted = list(map(Requirement, dict.fromkeys(requirements)))
    unmet = [each for each in wanted if not _is_met(each, installed)]
    if not unmet:
        return interpreter
    replaced = {canonicalize_name(each.name) for each in unmet}
    kept = {name: version for name, version in installed.items() if name not in replaced}
    pins = [
        f"{name}=={version}"
        for name, version in kept.items()
        if is_of_the_stack(name) or name in _BUILT_TOGETHER
    ]

    def install(folder: Path) -> None:
        say(f"{environment.name}: installing {', '.join(each.name for each in unmet)}")
        target = folder / "site-packages"
        stand_ins = [_stand_in(target, name, version) for name, version in kept.items()]
        wheels.install_beside(environment, interpreter.python, requirements, pins, target, say)
        for each in stand_ins:
            shutil.rmtree(each, ignore_errors=True)  # uv has removed those that it replaced.
        if (target / "torch").exists():
            raise StackError("these packages bring a torch of their own, which would be tested")

    recipe = {
        "python": interpreter.python,
        "installed": installed,
        "wanted": [[str(each), _changed(each)] for each in wanted],
        "from": [environment.index, environment.wheelhouse, environment.prerelease],
    }
    title = f"{', '.join(sorted(replaced))[:60]} beside torch {installed.get('torch', '')}"
    folder = cache.obtain(title.strip(), recipe, install, _GIB, say) / "site-packages"
    path = os.pathsep.join(filter(None, [str(folder), interpreter.environment().get("PYTHONPATH")]))
    return dataclasses.replace(interpreter, env={**interpreter.env, "PYTHONPATH": path})


def packages_of(interpreter: Interpreter, say: Progress) -> dict[str, str]:
    """The interpreter is asked, since uv does not see what PYTHONPATH and .pth files add."""
    doing = f"listing the packages of {interpreter.python}"
    listed = call([interpreter.python, "-c", _LIST], doing, say, env=interpreter.environment())
    try:
        pairs = json.loads(listed.strip().rpartition("\n")[2])
    except ValueError:
        raise StackError(f"{interpreter.python}: does not answer as a Python") from None
    found: dict[str, str] = {}
    for name, version in pairs:
        try:
            found.setdefault(canonicalize_name(name), str(Version(version)))
        except (InvalidVersion, TypeError, AttributeError):
            continue  # No installer could count on it either.
    # conda-forge's builds call themselves by another number, such as 2.4.0.post101 for 2.4.1.
    return found | ({"torch": interpreter.torch} if interpreter.torch else {})


def _is_met(wanted: Requirement, installed: Mapping[str, str]) -> bool:
    version = installed.get(canonicalize_name(wanted.name))
    if version is None or wanted.url or wanted.extras:
        return False
    return wanted.specifier.contains(version, prereleases=True)


def _stand_in(target: Path, name: str, version: str) -> Path:
    """A record with no files, from which uv learns that the package need not be installed."""
    folder = target / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")
    return folder


def _changed(wanted: Requirement) -> int | None:
    """A local wheel can be built again under the same name."""
    file = _file(wanted)
    return os.stat(file).st_mtime_ns if file else None


def _file(wanted: Requirement) -> str | None:
    url = urlsplit(wanted.url or "")
    return unquote(url.path) if url.scheme == "file" else None
