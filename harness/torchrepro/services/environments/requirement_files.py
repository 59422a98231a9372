"""A project's requirements file, as the packages to lay beside each torch under test."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from torchrepro.model.errors import UserError
from torchrepro.services import files
from torchrepro.services.environments import additions

_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(.+)")
_TORCHS_INDEX = re.compile(r"(-i|-f|--(extra-)?index-url|--find-links)[\s=]*\S+\.pytorch\.org/\S*")
_COMMENT_OR_HASH = re.compile(r"(^|\s)#.*|\s--hash[\s=]\S+")
_FOLLOW_TORCH = ("torchvision", "torchaudio")
"""Each of their releases needs one release of torch, so no pin could fit every stack."""


def requirements_in(file: str) -> list[str]:
    """Without torch and its libraries, which each stack has of its own."""
    return list(_read(Path(file), ()))


def _read(path: Path, outer: tuple[Path, ...]) -> Iterator[str]:
    if path.resolve() in outer:
        raise UserError(f"{path}: includes itself")
    for number, line in _lines(files.read_text(path, files.MOST_TOML_BYTES)):
        name = canonicalize_name(re.split(r"[^\w.-]", line)[0])
        if included := _INCLUDE.fullmatch(line):
            yield from _read(path.parent / included[1], (*outer, path.resolve()))
        elif name in _FOLLOW_TORCH:
            yield name
        elif not (additions.is_of_the_stack(name) or _TORCHS_INDEX.fullmatch(line)):
            yield _requirement(line, f"{path}:{number}")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    whole = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        whole += line.removesuffix("\\")
        if not line.endswith("\\") or line.lstrip().startswith("#"):
            if words := _COMMENT_OR_HASH.sub("", whole).strip():
                yield number, words
            whole = ""


def _requirement(line: str, where: str) -> str:
    if line.startswith("-"):
        raise UserError(
            f"{where}: {re.split(r'[ =]', line)[0]} is not followed. Only packages and -r are; "
            "indexes come from uv's or pip's settings"
        )
    try:
        return additions.requirement(os.path.expandvars(line))
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
