"""Known failures. They decide whether a run is red, never what is recorded as seen."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from packaging.specifiers import InvalidSpecifier

from torchrepro.model.cells import modes
from torchrepro.model.cells.records import Cell, Expected
from torchrepro.model.errors import UserError
from torchrepro.model.known import matching
from torchrepro.model.versions import in_range, specifiers
from torchrepro.shared.codec import DecodeError, decode
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack
from torchrepro.shared.suggestions import unknown

T = TypeVar("T")

_LONGEST_NOTE = 4000
_TABLES = ("known", "finding", "gap")
"""The first is for cells, and the others are for `check`."""


@dataclass(frozen=True)
class Expectation:
    """A field that is None matches every cell."""

    case: str
    variant: tuple[str, ...] | None = None
    modes: tuple[str, ...] | None = None
    torch: str | None = None
    cudnn: str | None = None
    gpu: str | None = None
    cpu: str | None = None
    outcome: Outcome | None = None
    signature: str | None = None
    exact: bool = False
    """The signature is the failure's whole one, and not a phrase of it."""
    report: str | None = None
    reason: str | None = None

    def applies(self, cell: Cell, stack: Stack) -> bool:
        return (
            f"/{cell.case}".endswith(f"/{self.case}")
            and (self.variant is None or cell.variant in self.variant)
            and (self.modes is None or cell.mode in self.modes or cell.device in self.modes)
            and in_range(stack.torch, self.torch)
            and in_range(stack.cudnn, self.cudnn)
            and _is_named(stack.gpu, self.gpu)
            and _is_named(stack.processor, self.cpu)
        )

    def covers(self, cell: Cell) -> bool:
        if self.outcome not in (None, cell.outcome):
            return False
        if self.exact:
            return self.signature == matching.full_signature(cell)
        return self.signature is None or matching.covers(self.signature, cell)


def weigh(cell: Cell, stack: Stack, expectations: Iterable[Expectation]) -> Cell:
    """The cell, marked as a known failure, fixed, or failing in another way than is known."""
    applying = [each for each in expectations if each.applies(cell, stack)]
    if not applying or not cell.outcome.ran:
        return cell
    if cell.outcome is Outcome.PASS:
        return dataclasses.replace(cell, expected=Expected.FIXED)
    if any(each.covers(cell) for each in applying):
        return dataclasses.replace(cell, expected=Expected.KNOWN)
    ways = [[each.outcome and each.outcome.value, each.signature] for each in applying]
    return changed(cell, (" ".join(filter(None, each)) for each in ways))


def changed(cell: Cell, known_ways: Iterable[str]) -> Cell:
    note = f"it is known to fail in another way: {' or '.join(known_ways)}"
    if (full := matching.full_signature(cell)) != cell.signature:
        note += f"\nin full, it now fails with: {full}"
    notes = (*cell.notes, note[:_LONGEST_NOTE])
    return dataclasses.replace(cell, expected=Expected.CHANGED, notes=notes)


def unweighed(cell: Cell) -> Cell:
    """The cell as it was seen, before `weigh`."""
    notes = cell.notes[:-1] if cell.expected is Expected.CHANGED else cell.notes
    return dataclasses.replace(cell, expected=None, advisory=None, notes=notes)


def parse(document: Mapping[str, Any], file: str) -> tuple[Expectation, ...]:
    return entries_of(document, file, "known", Expectation, _check)


def entries_of(
    document: Mapping[str, Any], file: str, table: str, kind: type[T], check: Callable[[T], None]
) -> tuple[T, ...]:
    """One of the file's tables. `check` raises `DecodeError` for an entry that makes no sense."""
    for key in document:
        if key not in _TABLES:
            raise UserError(f"{file}: {unknown('table', key, _TABLES)}")
    entries = document.get(table, [])
    if not isinstance(entries, list):
        raise UserError(f"{file}: start each entry with [[{table}]], in double brackets")
    found = []
    for number, entry in enumerate(entries, 1):
        try:
            found.append(decode(kind, entry, strict=True))
            _check_filled(found[-1])
            check(found[-1])
        except DecodeError as error:
            raise UserError(f"{file}: [[{table}]] entry {number}: {error}") from None
    return tuple(found)


def check_ranges(torch: str | None, cudnn: str | None) -> None:
    for name, wanted in (("torch", torch), ("cudnn", cudnn)):
        try:
            specifiers(wanted or "")
        except InvalidSpecifier:
            raise DecodeError(f"{name}: {wanted!r} is no range, such as '>=2.5,<2.7'") from None


def _check_filled(entry: object) -> None:
    for name, value in vars(entry).items():
        if name != "reason" and (value == () or (isinstance(value, str) and not value.strip())):
            raise DecodeError(f"{name} is empty; fill it in or leave it out")


def _check(entry: Expectation) -> None:
    if entry.exact and entry.signature is None:
        raise DecodeError("exact needs a signature")
    for name in entry.modes or ():
        if name not in modes.MODES and name not in modes.DEVICES:
            raise DecodeError(unknown("mode", name, [*modes.MODES, *modes.DEVICES]))
    if entry.outcome is not None and not entry.outcome.failed:
        raise DecodeError(f"outcome {entry.outcome.value!r} is no failure, so it cannot be known")
    check_ranges(entry.torch, entry.cudnn)


def _is_named(hardware: str | None, wanted: str | None) -> bool:
    """Only whole words match, so that "A10" is not an A100."""
    if wanted is None:
        return True
    words = r"\s+".join(map(re.escape, wanted.lower().split()))
    return re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9])", (hardware or "").lower()) is not None
