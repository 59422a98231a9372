"""The findings and gaps of `check` that a team has chosen to live with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchrepro.model.cells import signatures
from torchrepro.model.known import acceptance, expectations
from torchrepro.model.programs.checks import Checked, Finding
from torchrepro.model.programs.coverage import UncheckedCalls
from torchrepro.model.versions import in_range
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.codec import DecodeError
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.shared.messages.stacks import Stack
from torchrepro.shared.suggestions import unknown

_GAPS = [each.key for each in Reason if each.is_gap]


@dataclass(frozen=True)
class AcceptedFinding:
    """A field that is None matches every finding. A line's number would change with each edit."""

    operator: str
    file: str | None = None
    code: str | None = None
    """The text of its line. One blank is as good as another."""
    outcome: Outcome | None = None
    faults: tuple[FaultKind, ...] | None = None
    off_by: float | None = None
    """Other data give other errors, so one that is up to ten times as large is covered."""
    signature: str | None = None
    torch: str | None = None
    cudnn: str | None = None
    reason: str | None = None

    def covers(self, finding: Finding, stack: Stack) -> bool:
        own = _entry(finding, stack)
        named = ("operator", "file", "outcome", "signature")
        return (
            all(getattr(self, name) in (None, getattr(own, name)) for name in named)
            and (self.code is None or self.code.split() == (own.code or "").split())
            and (self.faults is None or set(own.faults or ()) <= set(self.faults))
            and (self.off_by is None or round((own.off_by or 0) / self.off_by, 6) <= 10)
            and in_range(stack.torch, self.torch)
            and in_range(stack.cudnn, self.cudnn)
        )


@dataclass(frozen=True)
class AcceptedGap:
    operator: str
    why: str
    """The key of a `Reason`."""
    reason: str | None = None

    def covers(self, row: UncheckedCalls) -> bool:
        return (self.operator, self.why) == (row.operator, row.why.reason.key)


@dataclass(frozen=True)
class Accepted:
    findings: tuple[AcceptedFinding, ...] = ()
    gaps: tuple[AcceptedGap, ...] = ()

    @property
    def toml(self) -> str:
        tables = [
            acceptance.as_toml(self.findings, "finding"),
            acceptance.as_toml(self.gaps, "gap"),
        ]
        return "\n".join(filter(None, tables))


def parse(document: Mapping[str, Any], file: str) -> Accepted:
    return Accepted(
        expectations.entries_of(document, file, "finding", AcceptedFinding, _check_finding),
        expectations.entries_of(document, file, "gap", AcceptedGap, _check_gap),
    )


def weigh(checked: Checked, accepted: Accepted) -> Checked:
    """What is accepted is still listed, and no longer counts."""
    stack = checked.stack or Stack("")
    known = [f for f in checked.findings if any(e.covers(f, stack) for e in accepted.findings)]
    rows = tuple(
        replace(row, is_accepted=any(each.covers(row) for each in accepted.gaps))
        for row in checked.coverage.unchecked
    )
    return replace(
        checked,
        findings=tuple(each for each in checked.findings if each not in known),
        accepted=(*checked.accepted, *known),
        coverage=replace(checked.coverage, unchecked=rows),
    )


def new_in(checked: Checked, already: Accepted) -> Accepted:
    left = weigh(checked, already)
    reason = f"accepted from a check of {checked.program}"
    findings = (_entry(each, checked.stack or Stack("")) for each in left.findings)
    gaps = (AcceptedGap(each.operator, each.why.reason.key, reason) for each in left.coverage.gaps)
    return Accepted(
        tuple(dict.fromkeys(replace(each, reason=reason) for each in findings)),
        tuple(dict.fromkeys(gaps)),
    )


def _entry(finding: Finding, stack: Stack) -> AcceptedFinding:
    judgement = finding.judgement
    orders = [each.order for each in judgement.faults if each.order is not None]
    return AcceptedFinding(
        finding.operator,
        finding.place.file,
        finding.place.code or None,
        judgement.outcome,
        tuple(dict.fromkeys(each.kind for each in judgement.faults)) or None,
        float(f"1e{max(orders)}") if orders else None,
        signatures.of_message(judgement.error) if judgement.error else None,
        acceptance.pin(stack.torch),
        acceptance.pin(stack.cudnn),
    )


def _check_finding(entry: AcceptedFinding) -> None:
    expectations.check_ranges(entry.torch, entry.cudnn)
    if entry.off_by is not None and entry.off_by <= 0:
        raise DecodeError("off_by must be above 0")


def _check_gap(entry: AcceptedGap) -> None:
    if entry.why not in _GAPS:
        raise DecodeError(f"why: {unknown('gap', entry.why, _GAPS)}")
