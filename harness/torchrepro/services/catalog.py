"""Finding case files, and the expectations that go with them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torchrepro
from torchrepro.model import expectations
from torchrepro.model.cell_ids import CellId, Selector
from torchrepro.model.errors import UserError
from torchrepro.model.expectations import Expectation
from torchrepro.protocol import Mode
from torchrepro.services import files
from torchrepro.suggestions import unknown

EXPECTATIONS = "expectations.toml"
_IMPORTS_CASE = re.compile(rb"^[ \t]*(from|import)[ \t]+torchrepro\b", re.MULTILINE)
_DECORATES = re.compile(rb"\bcase\b")


@dataclass(frozen=True)
class Target:
    """A file or folder that a user named. `selector` is what followed `::` in a pytest id."""

    path: Path
    selector: Selector | None = None

    def selects(self, cell: CellId, modes: Iterable[Mode]) -> bool:
        """A mode that the selector names counts even if it is not among `modes`."""
        if self.selector and not self.selector.matches(cell):
            return False
        return bool(self.selector and self.selector.mode) or cell.mode in (m.name for m in modes)

    def files(self) -> list[Path]:
        return case_files(self.path) if self.path.is_dir() else [self.path]


def shipped(folder: str) -> Path:
    """A data folder: inside the package once installed, beside `harness/` in a checkout."""
    package = Path(torchrepro.__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parent.parent / folder


def bundled() -> dict[str, Path]:
    """Each bundled case lives in a file of its own name."""
    return {path.stem.removeprefix("case_"): path for path in case_files(shipped("cases"))}


def is_case_file(path: Path) -> bool:
    """Whether the file declares cases. Any other Python file is a plain script."""
    try:
        source = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")
    except OSError:
        return True  # Loading it will give the reason.
    # A case file in UTF-16 counts as one too, so that loading it can say what is wrong.
    source = source.replace(b"\0", b"").lstrip(b"\xff\xfe")
    return bool(_IMPORTS_CASE.search(source) and _DECORATES.search(source))


def case_files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".")
            and name not in ("node_modules", "site-packages")
            and not Path(parent, name, "pyvenv.cfg").exists()
        )
        paths = [Path(parent, n) for n in sorted(names) if re.fullmatch(r"case_.*\.py", n)]
        found += filter(is_case_file, paths)
    return found


def resolve(words: Iterable[str]) -> list[Target]:
    """Each CASE is a bundled case's name, a file, a folder or a pytest id. No word means all."""
    return list(dict.fromkeys(map(_resolve, words))) or [Target(shipped("cases"))]


def _resolve(word: str) -> Target:
    place, _, selector = word.partition("::")
    root = shipped("cases")
    name = Selector.parse(word).case
    if not Path(place).exists() and name in bundled():
        return Target(bundled()[name], Selector.parse(word) if word != name else None)
    # An id printed on another machine still names the bundled file.
    for path in (Path(place), root / place, root.parent / place):
        if path.is_file():
            if path.suffix != ".py":
                raise UserError(f"{place}: a case is a Python file")
            return Target(path.resolve(), Selector.parse(selector) if selector else None)
        if path.is_dir() and place:
            if case_files(path):
                return Target(path.resolve())
            if name in bundled():
                return Target(bundled()[name])
            raise UserError(f"{place}: holds no case_*.py file that imports torchrepro")
    if place.endswith(".py") or os.sep in place:
        raise UserError(f"{place}: no such file or folder")
    raise UserError(unknown("case", name, bundled()))


def source_hash(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None


def read_expectations(path: Path) -> tuple[Expectation, ...]:
    return expectations.parse(files.read_toml(path), str(path))


def add_expectations(path: Path, entries: str) -> None:
    """Append TOML text, keeping the user's own entries and comments."""
    before = files.read_text(path, files.MOST_TOML_BYTES) if path.exists() else ""
    content = "\n\n".join(filter(None, [before.rstrip(), entries]))
    expectations.parse(files.parse_toml(content, path), str(path))
    try:
        files.replace_text(path, content)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None


def expectations_in(folder: Path) -> tuple[Expectation, ...]:
    path = folder / EXPECTATIONS
    return read_expectations(path) if path.exists() else ()
