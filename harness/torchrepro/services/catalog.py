"""Finding case files, and the expectations that go with them."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torchrepro
from torchrepro.model.cells.cell_ids import CellId, Selector
from torchrepro.model.cells.records import Run
from torchrepro.model.errors import UserError
from torchrepro.model.known import acceptance, expectations
from torchrepro.model.known.expectations import Expectation
from torchrepro.model.programs import accepted_checks
from torchrepro.model.programs.accepted_checks import Accepted
from torchrepro.model.programs.checks import Checked
from torchrepro.services import files, locks
from torchrepro.services.case_files import candidates, is_case_file
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.suggestions import unknown

EXPECTATIONS = "expectations.toml"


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

    def dumps(self) -> str:
        return json.dumps([str(self.path), str(self.selector or "")])

    @classmethod
    def loads(cls, word: str) -> Target:
        path, selector = json.loads(word)
        return cls(Path(path), Selector.parse(selector) if selector else None)

    def files(self) -> list[Path]:
        return case_files(self.path) if self.path.is_dir() else [self.path]


def shipped(folder: str) -> Path:
    """A data folder: inside the package once installed, beside `harness/` in a checkout."""
    package = Path(torchrepro.__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parent.parent / folder


def bundled() -> dict[str, Path]:
    """Each bundled case lives in a file of its own name."""
    return {path.stem.removeprefix("case_"): path for path in case_files(shipped("cases"))}


@functools.cache
def durations() -> dict[str, dict[str, float]]:
    """For the hash of each case file as it was shipped, the seconds of its long cells."""
    return dict(json.loads((shipped("cases") / "durations.json").read_bytes()))


def case_files(folder: Path) -> list[Path]:
    return list(filter(is_case_file, candidates(folder)))


def resolve(words: Iterable[str]) -> list[Target]:
    """Each CASE is a bundled case's name, a file, a folder or a pytest id. No word means all."""
    return list(dict.fromkeys(map(_resolve, words))) or [Target(shipped("cases"))]


def _resolve(word: str) -> Target:
    place, _, selector = (word, "", "") if os.path.exists(word) else word.partition("::")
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
            raise UserError(f"{place}: holds no case_*.py file that uses torchrepro's @case")
    if place.endswith(".py") or os.sep in place:
        raise UserError(f"{place}: no such file or folder")
    raise UserError(unknown("case", name, bundled()))


def source_hash(path: Path) -> str:
    with files.explained(path, "cannot be read"):
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def read_expectations(path: Path) -> tuple[Expectation, ...]:
    return expectations.parse(files.read_toml(path), str(path))


def accept(run: Run, path: Path) -> list[Expectation]:
    """Add the run's new failures to a file, keeping the user's own entries and comments."""
    if not acceptance.accepted(run, read_expectations(path) if path.exists() else ()):
        return []
    with files.explained(path, "cannot be written"), locks.rewriting(path):
        # Another `accept` may have added to the file since it was read above.
        entries = acceptance.accepted(run, read_expectations(path))
        _append(path, acceptance.as_toml(entries))
    return entries


def read_accepted(path: Path) -> Accepted:
    return accepted_checks.parse(files.read_toml(path), str(path))


def accept_check(checked: Checked, path: Path) -> Accepted:
    """As `accept`, for a check's findings and gaps. The result is all that the file now holds."""
    if accepted_checks.new_in(checked, Accepted()).toml:
        with files.explained(path, "cannot be written"), locks.rewriting(path):
            if tables := accepted_checks.new_in(checked, read_accepted(path)).toml:
                _append(path, tables)
    return read_accepted(path) if path.exists() else Accepted()


def _append(path: Path, tables: str) -> None:
    before = files.read_text(path, files.MOST_TOML_BYTES)
    content = f"{before.rstrip()}\n\n{tables}".strip() + "\n"
    expectations.parse(files.parse_toml(content, path), str(path))
    files.replace_text(path, content)


def expectations_in(folder: Path) -> tuple[Expectation, ...]:
    path = folder / EXPECTATIONS
    return read_expectations(path) if path.exists() else ()
