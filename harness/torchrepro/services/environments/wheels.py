"""Wheels, through uv."""

import configparser
import contextlib
import os
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from torchrepro.model import versions
from torchrepro.model.environments import Environment
from torchrepro.model.errors import UserError
from torchrepro.model.text import Progress
from torchrepro.services.environments.installers import call

# uv ignores pip's settings, but a site that mirrors its index has usually set only those.
_FROM_PIP = {
    "index-url": ("UV_INDEX_URL", "UV_DEFAULT_INDEX"),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", "UV_INDEX"),
    "cert": ("SSL_CERT_FILE",),
}
_MOST_VERSIONS = 400


def newest(environment: Environment, package: str, wanted: str, say: Progress) -> str:
    clause = ""
    if wanted != versions.LATEST:
        clause = f"=={wanted}.*" if versions.is_series(wanted) else f"=={wanted}"
    found = _resolve(environment, package + clause, say)
    return found or versions.pick(package, wanted, available(environment, package, say))[-1]


def available(
    environment: Environment, package: str, say: Progress, *, beside: str | None = None
) -> Iterator[str]:
    """Newest first. uv cannot list versions, but asking it honours all of the user's settings.

    With `beside`, an interpreter, they are those that `install_beside` could take, sources too.
    """
    clause = ""
    for _ in range(_MOST_VERSIONS):
        found = _resolve(environment, package + clause, say, beside)
        if found is None:
            return
        yield found
        clause = f"<{Version(found).public}"


def contents(wheelhouse: str, package: str, version: str) -> dict[str, int]:
    """The checksum of each file in the release's wheels, from the archives' own tables."""
    found: dict[str, int] = {}
    for path in Path(wheelhouse).glob("*.whl"):
        try:
            if parse_wheel_filename(path.name)[:2] == (package, Version(version)):
                with zipfile.ZipFile(path) as archive:
                    found |= {f"{path.name}/{each.filename}": each.CRC for each in archive.filelist}
        except InvalidWheelFilename:
            continue  # uv passes over it too.
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"{path}: cannot be read as a wheel: {error}") from None
    return found


def install_torch(environment: Environment, version: str, folder: Path, say: Progress) -> None:
    doing = f"installing torch {version}"
    python = environment.python or sys.executable
    command = [_uv(), "venv", "-q", "--no-project", "--python", python, str(folder)]
    call(command, doing, say, env=_variables(environment))
    numpy = "numpy<2" if Version(version).release < (2, 3) else "numpy"
    wanted = [f"torch=={version}", numpy, *environment.packages]
    words = ["install", "--compile-bytecode", "--python", str(folder / "bin" / "python"), *wanted]
    _pip(environment, words, doing, say)


def install_library(
    environment: Environment, requirement: str, folder: Path, say: Progress
) -> None:
    words = ["install", "--no-deps", "--python", sys.executable, "--target", str(folder)]
    _pip(environment, [*words, requirement], f"installing {requirement}", say)


def install_beside(
    environment: Environment,
    python: str,
    requirements: Sequence[str],
    constraints: Sequence[str],
    folder: Path,
    say: Progress,
) -> None:
    """For `python`, but into `folder`. These are a user's own choice, so sources are built too."""
    words = ["install", "--python", python, "--target", str(folder), "--compile-bytecode"]
    words += ["--constraint", "-", *requirements]
    doing = f"installing {', '.join(requirements)}"
    _pip(environment, words, doing, say, wheels_only=False, feed="\n".join(constraints))


def _resolve(
    environment: Environment, requirement: str, say: Progress, beside: str | None = None
) -> str | None:
    words = ["compile", "-", "--no-deps", "--no-header", "--no-annotate"]
    words += ["--python", beside or sys.executable]
    words += ["--python-version", environment.python] if environment.python else []
    doing = f"looking up {requirement}"
    how = {"feed": requirement, "tolerate": "No solution found"}
    found = _pip(environment, words, doing, say, wheels_only=not beside, **how)
    version = found.partition("==")[2].strip()
    if version and not Requirement(requirement).specifier.contains(version, prereleases=True):
        raise UserError(
            f"uv gives {version} for {requirement}: remove the override in its settings"
        )
    return version or None


def _pip(
    environment: Environment,
    words: Sequence[str],
    doing: str,
    say: Progress,
    *,
    wheels_only: bool = True,
    **how: str,
) -> str:
    command = [
        _uv(),
        "pip",
        *words,
        "-q",
        *(["--only-binary", ":all:"] if wheels_only else []),
    ]
    command += ["--prerelease", "allow"] if environment.prerelease else []
    if environment.wheelhouse:
        if not os.path.isdir(environment.wheelhouse):
            raise UserError(f"{environment.wheelhouse}: no such wheelhouse folder")
        # uv's cache would answer with an earlier wheel of the same path and name.
        command += ["--no-index", "--no-cache", "--find-links", environment.wheelhouse]
    elif environment.index:
        command += ["--index", environment.index]
    return call(command, doing, say, env=_variables(environment), **how)


def _variables(environment: Environment) -> dict[str, str]:
    """uv gets the user's settings for indexes, but not a project's pins and overrides."""
    variables = {name: value for name, value in os.environ.items() if name != "UV_OVERRIDE"}
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    if Path("uv.toml").exists():
        return variables  # uv then reads no pyproject.toml.
    for path in (config / "uv/uv.toml", Path("/etc/uv/uv.toml")):
        if path.exists() and "UV_NO_CONFIG" not in variables:
            return {"UV_CONFIG_FILE": str(path), **variables}
    variables["UV_NO_CONFIG"] = "1"
    pip = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):
        homes = [Path.home() / ".pip/pip.conf", config / "pip/pip.conf"]
        pip.read(["/etc/pip.conf", *homes, os.environ.get("PIP_CONFIG_FILE", "")])
    for key, names in _FROM_PIP.items():
        value = os.environ.get(f"PIP_{key.upper().replace('-', '_')}")
        value = value or pip.get("global", key, fallback=None)
        if value and not any(name in variables for name in names):
            variables[names[0]] = " ".join(value.split())
            if key == "extra-index-url" and not environment.index:
                variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # As pip reads it.
    return variables


def _uv() -> str:
    from uv import find_uv_bin  # A checkout runs its cases on a machine that lacks uv.

    return find_uv_bin()
