"""A failure as fields, and the signature that is made from them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome

SEPARATOR = "; "
_MOST_NAMED = 6
MORE = " and more"
_KINDS = "|".join(kind.value for kind in FaultKind)
_STORED_FAULT = re.compile(rf"((?:(?!: ).)+?) ({_KINDS})(?: 1e(-?\d+)(?: or more)?)?")


@dataclass(frozen=True)
class Failure:
    kind: Outcome
    phrase: str | None = None
    """The key phrase of a failure that is not about outputs' values."""
    faults: tuple[Fault, ...] = ()
    has_unnamed_faults: bool = False
    """The record is incomplete: it has only the six faults that its signature names."""

    @classmethod
    def of(cls, kind: Outcome, signature: str | None, faults: tuple[Fault, ...]) -> Failure:
        if not faults:
            return cls(kind, signature)
        is_cut = len(faults) <= _MOST_NAMED and (signature or "").endswith(MORE)
        return cls(kind, None, faults, is_cut)

    @property
    def signature(self) -> str | None:
        if not self.faults:
            return self.phrase
        named = SEPARATOR.join(f"{each.output} {each.words}" for each in self.faults[:_MOST_NAMED])
        has_more = self.has_unnamed_faults or len(self.faults) > _MOST_NAMED
        return named + (MORE if has_more else "")


def stored_faults(signature: str) -> tuple[Fault, ...]:
    """The faults that a stored signature names. A failed assertion's names none."""
    faults = []
    for part in signature.removesuffix(MORE).split(SEPARATOR):
        found = _STORED_FAULT.fullmatch(part)
        if found is None:
            return ()
        faults.append(Fault(found[1], FaultKind(found[2]), int(found[3]) if found[3] else None))
    return tuple(faults)
