"""Whether an expectation or a published failure covers a failure. No fault may hide another."""

import re
from collections.abc import Iterable

from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import MORE, SEPARATOR, Failure
from torchrepro.model.cells.records import Cell
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome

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
_OF_GARBAGE = (FaultKind.NAN, FaultKind.INF, FaultKind.OFF)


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
    """Words that were copied from a page may have no-break spaces for its plain ones."""
    return any(_covers(each, cell) for each in {expected, " ".join(expected.split())})


def _covers(expected: str, cell: Cell) -> bool:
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
    # "and more" stands for outputs that are off, but never for a NaN.
    return listed != expected.strip() and not named and fault.kind is FaultKind.OFF


def _non_finite_in_assertion(cell: Cell) -> FaultKind | None:
    message = (cell.message or "") if cell.outcome is Outcome.WRONG else ""
    return next((kind for kind, sign in _NON_FINITE.items() if sign.search(message)), None)


# A published failure is held against failures on other stacks, so it allows for how those vary.


def has_fault_like(published: Failure | None, fault: Fault, *, anywhere: bool = False) -> bool:
    """An error may be one power of ten away, since other hardware rounds it to the next.

    A huge error comes from memory that was never written, which may as well hold a NaN or any
    other garbage. With `anywhere`, that garbage may reach any output.
    """
    if published is None or not published.faults:
        return False
    if anywhere and fault.kind in _OF_GARBAGE and any(f.is_garbage for f in published.faults):
        return True
    if fault.is_garbage and any(f.output == fault.output and _is_huge(f) for f in published.faults):
        return True
    return any(
        (each.output, each.kind) == (fault.output, fault.kind)
        and abs((each.order or 0) - (fault.order or 0)) <= 1
        for each in published.faults
    )


def garbage_wanders(published: Iterable[Failure | None]) -> bool:
    """Whether runs saw huge errors, and an output that was finite in one run and not in another."""
    garbage = [f for each in published if each for f in each.faults if f.is_garbage]
    finite = {each.output for each in garbage if each.kind is FaultKind.OFF}
    others = {each.output for each in garbage if each.kind is not FaultKind.OFF}
    return any(map(_is_huge, garbage)) and bool(finite & others)


def is_same_phrase(published: Failure | None, is_reported: bool, cell: Cell) -> bool:
    """Releases reword errors and die by other signals, so the report's own symptom counts too."""
    if published is None or published.kind is not cell.outcome or published.faults:
        return False
    is_reworded = is_reported and cell.matches_report and cell.outcome is not Outcome.WRONG
    return is_reworded or published.phrase == full_signature(cell)


def would_have_shown(published: Failure, cell: Cell) -> bool:
    """Whether the step got far enough there to fail as `cell` does. A crash can come or not."""
    ran_to_the_end = published.kind in (Outcome.WRONG, Outcome.SLOW)
    is_steady = cell.outcome in (Outcome.WRONG, Outcome.ERROR)
    is_whole = bool(published.faults) and not published.has_unnamed_faults
    return ran_to_the_end and is_steady and (is_whole or published.kind is Outcome.SLOW)


def _is_huge(fault: Fault) -> bool:
    return fault.order is not None and fault.order >= 2
