"""Whether an expectation's `signature` covers a failure. One known fault must hide no other."""

from __future__ import annotations

import re

from torchrepro.model import signatures
from torchrepro.model.failures import MORE, SEPARATOR
from torchrepro.model.records import Cell
from torchrepro.protocol import Fault, FaultKind, Outcome

# `torch.testing` and `numpy.testing` give the same first line whatever the values were.
_NON_FINITE = {
    FaultKind.NAN: re.compile(
        r"absolute difference:? nan|difference of nan|nan location mis", re.I
    ),
    FaultKind.INF: re.compile(
        r"absolute difference:? inf|difference of inf|inf location mis", re.I
    ),
}
_NON_FINITE_WORD = {FaultKind.NAN: r"\bnans?\b", FaultKind.INF: r"\binf(s|inite|inity)?\b"}


def full_signature(cell: Cell) -> str | None:
    """What an expectation must say to cover this failure. The stored signature may say less."""
    failure = cell.failure
    if failure is None:
        return None
    if failure.faults:
        named = SEPARATOR.join(f"{each.output} {each.words}" for each in failure.faults)
        return named + (MORE if failure.has_unnamed_faults else "")
    kind = _non_finite_in_assertion(cell)
    return f"{failure.phrase}{SEPARATOR}{kind.value}" if kind else failure.phrase


def covers(expected: str, cell: Cell) -> bool:
    if cell.faults:
        return all(_covers_fault(expected, each) for each in cell.faults)
    kind = _non_finite_in_assertion(cell)
    if kind and not re.search(_NON_FINITE_WORD[kind], expected, re.I):
        return False
    phrases = [expected, *expected.split(SEPARATOR)]
    return any(signatures.mentions(cell.signature or "", each) for each in phrases)


def _covers_fault(expected: str, fault: Fault) -> bool:
    """A phrase gives the output's whole name, words of the fault, or the name and then words."""
    listed = expected.strip().removesuffix(MORE)
    whole = f"{fault.output} {fault.words}"
    if SEPARATOR + whole + SEPARATOR in SEPARATOR + listed + SEPARATOR:
        return True
    phrases = [each.strip().rstrip(".") for each in listed.split(SEPARATOR)]
    named = [each for each in phrases if f"{each} ".startswith(f"{fault.output} ")]
    if any(f"{whole} ".startswith(f"{each} ") for each in named):
        return True
    if any(signatures.mentions(fault.words, each) for each in phrases):
        return True
    # `accept` once named six outputs at most. Those that it left out may be off, and no worse.
    return listed != expected.strip() and not named and fault.kind is FaultKind.OFF


def _non_finite_in_assertion(cell: Cell) -> FaultKind | None:
    message = (cell.message or "") if cell.outcome is Outcome.WRONG else ""
    return next((kind for kind, sign in _NON_FINITE.items() if sign.search(message)), None)
