"""Whether two runs failed in the same way, be they cells, single calls or exported scripts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol

from torchrepro.shared.messages.outcomes import Fault, Outcome

# Stray memory can give wrong values or an error in one process, and a crash in the next.
_CAUSED_BY_STRAY_MEMORY = {
    (Outcome.WRONG, Outcome.CRASH),
    (Outcome.ERROR, Outcome.CRASH),
    (Outcome.CRASH, Outcome.WRONG),
}
_PLAIN_TO_SEE = -2
"""The power of ten of an error that nobody takes for rounding, in any dtype."""


class RunResult(Protocol):
    """A cell, or the judgement of a call."""

    @property
    def outcome(self) -> Outcome: ...

    @property
    def faults(self) -> Sequence[Fault]: ...


class Sameness(IntEnum):
    """Each degree includes those below it. The more a run was changed, the less is asked of it."""

    NONE = 0
    RELATED = 1
    """The same outcome, or another that stray memory can cause. Another process shows this much."""
    SIMILAR = 2
    """Also the same error, or values about as wrong. A rewritten call shows this much."""
    SAME = 3
    """Also the same faults in the same outputs. The same case at other sizes shows this much."""


def same_failure(first: RunResult, other: RunResult, least: Sameness = Sameness.SAME) -> bool:
    return _sameness(first, other) >= least


def may_read_stray_memory(result: RunResult) -> bool:
    return result.outcome is Outcome.CRASH or bool(_garbage(result))


def _sameness(first: RunResult, other: RunResult) -> Sameness:
    if not first.outcome.failed:
        return Sameness.NONE
    if first.outcome is not other.outcome:
        is_related = (first.outcome, other.outcome) in _CAUSED_BY_STRAY_MEMORY
        return Sameness.RELATED if is_related else Sameness.NONE
    if not (first.faults and other.faults):
        return Sameness.SAME if _phrase(first) == _phrase(other) else Sameness.RELATED
    # Stray memory may be NaN in one run, and any number in the next.
    if set(first.faults) == set(other.faults) or _garbage(first) == _garbage(other) != set():
        return Sameness.SAME
    # A search for the least size would otherwise end where the fault is barely visible.
    is_visible = _worst_order(other) >= min(_worst_order(first) - 1, _PLAIN_TO_SEE)
    return Sameness.SIMILAR if is_visible else Sameness.RELATED


def _garbage(result: RunResult) -> set[str]:
    return {each.output for each in result.faults if each.is_garbage}


def _worst_order(result: RunResult) -> int:
    """The power of ten of the largest error. A fault with no size counts as an error of 1."""
    return max(each.order or 0 for each in result.faults)


def _phrase(result: Any) -> str:
    """A cell's signature, or the first line of a call's error without its sizes."""
    if hasattr(result, "signature"):
        return str(result.signature)
    return re.sub(r"[-\d\[\], ]*\d[\]\d]*", "", (result.error or "").partition("\n")[0])
