"""What a cell is called, and the names by which users choose cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torchrepro.model.cells import modes


class CellId(NamedTuple):
    """A tuple, so that it sorts and hashes quickly: a dashboard holds millions."""

    case: str
    """The function's name, after as much of its path as tells it from a namesake."""
    variant: str
    mode: str

    @property
    def label(self) -> str:
        return f"{self.case}[{self.variant}-{self.mode}]"

    @property
    def variant_label(self) -> str:
        return f"{self.case}[{self.variant}]"

    @property
    def function(self) -> str:
        return self.case.rpartition("/")[2]

    @property
    def test_name(self) -> str:
        """Its pytest item's name, which is unique within its file."""
        return self._replace(case=self.function).label

    @property
    def device(self) -> str:
        return modes.device_of(self.mode)


@dataclass(frozen=True)
class Selector:
    """`case`, `case[variant]` or `case[variant-mode]`, as a user types it."""

    case: str
    variant: str | None = None
    mode: str | None = None

    @classmethod
    def parse(cls, word: str) -> Selector:
        case, bracket, inside = word.partition("[")
        if not bracket:
            return cls(case)
        inside = inside.removesuffix("]")
        # A variant's name may hold a dash too, so only a mode's name can say where it ends.
        mode = next((name for name in modes.MODES if inside.endswith(f"-{name}")), None)
        return cls(case, inside.removesuffix(f"-{mode}") if mode else inside, mode)

    def matches(self, cell: CellId) -> bool:
        return (
            self.case == cell.function
            and self.variant in (None, cell.variant)
            and self.mode in (None, cell.mode)
        )

    def __str__(self) -> str:
        inside = "-".join(filter(None, [self.variant, self.mode]))
        return self.case if self.variant is None else f"{self.case}[{inside}]"
