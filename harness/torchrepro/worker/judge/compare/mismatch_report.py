"""From verdicts to a cell's result: each fault's size, and where its wrong elements are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from torchrepro.shared.calls.reasons import Unchecked
from torchrepro.shared.messages.outcomes import (
    GARBAGE,
    Element,
    Fault,
    FaultKind,
    Outcome,
    OutputError,
    Result,
)
from torchrepro.worker.judge.compare import magnitudes, verdict
from torchrepro.worker.judge.compare.allowance import WORST_FACTOR
from torchrepro.worker.judge.compare.magnitudes import Window
from torchrepro.worker.judge.compare.verdict import Comparison, Verdict

_MOST_RECORDED = 8


@dataclass(frozen=True)
class OutputVerdict:
    """Wrong if its verdict has a fault; else unchecked if that has a reason; else right."""

    name: str
    comparison: Comparison
    verdict: Verdict
    usual_limit: float
    """The fixed limit for the coarsest precision in the whole step, which signatures go by."""
    before: torch.Tensor | None = None
    detail: str | None = None
    """For a fault that concerns no single element."""
    unchecked: Unchecked | None = None


@dataclass(frozen=True)
class _Described:
    fault: Fault
    record: OutputError
    is_slight: bool


def broken(name: str, kind: FaultKind, detail: str) -> OutputVerdict:
    """For an output that fails what it owes, whatever its values."""
    nothing = torch.empty(0, device="cpu")
    return OutputVerdict(
        name, Comparison(nothing, nothing, None), Verdict(kind), 0.0, detail=detail
    )


def error_size(found: OutputVerdict) -> float:
    """The relative error that the signature states, of an output that is off."""
    return _size(found, _Tally(found).relative_error)[0]


def wrong_elements(found: OutputVerdict) -> torch.Tensor:
    """The error of each element that is beyond its allowance, and 0 for the others."""
    errors = torch.zeros_like(found.comparison.got, dtype=torch.float64)
    for window, got, want, badness in _wrong_elements(found):
        errors[window] = (got.double() - want.double()).abs_().masked_fill_(badness == 0, 0)
    return errors


def result(verdicts: Sequence[OutputVerdict], precision: str | None, *, checked: bool) -> Result:
    """The outcome, with the faulty outputs' figures, or else those of the nearest to a limit."""
    faulty = [_describe(each) for each in verdicts if each.verdict.fault]
    if not faulty:
        nearest = sorted(verdicts, key=lambda each: -each.verdict.used)[:_MOST_RECORDED]
        checked = checked and not any(each.unchecked for each in verdicts)
        errors = tuple(map(_figures, nearest))
        return Result(Outcome.PASS, checked, errors=errors, precision=precision)
    # Beside a plain fault, errors at the edge of what can be seen would only unsettle a signature.
    faulty = [each for each in faulty if not each.is_slight] or faulty
    if len(faulty) > _MOST_RECORDED:  # The worst of them must not be cut off.
        drift = (FaultKind.OFF, FaultKind.DIFFERS)
        faulty.sort(key=lambda each: (each.fault.kind in drift, each.record.overall < GARBAGE))
    errors = tuple(each.record for each in faulty[:_MOST_RECORDED])
    lines = [f"{each.name} {each.fault}: {each.detail}" for each in errors]
    if more := len(faulty) - len(errors):
        lines.append(f"and {more:,} more output" + ("s" if more > 1 else ""))
    faults = tuple(each.fault for each in faulty)
    return Result(Outcome.WRONG, True, "\n".join(lines), None, faults, errors, precision)


def _figures(found: OutputVerdict) -> OutputError:
    return OutputError(found.name, found.verdict.limit, found.verdict.overall, found.verdict.worst)


def _describe(found: OutputVerdict) -> _Described:
    kind, comparison = found.verdict.fault, found.comparison
    assert kind
    record, fault = _figures(found), Fault(found.name, kind)
    if found.detail or kind is FaultKind.SHAPE:
        shapes = f"shape {tuple(comparison.got.shape)}, expected {tuple(comparison.right.shape)}"
        record = replace(
            record, fault=fault.words, detail=found.detail or shapes, rtol=0.0, atol=0.0
        )
        return _Described(fault, record, False)
    tally = _Tally(found)
    assert tally.first and tally.worst
    detail = f"{tally.count:,} of {comparison.got.numel():,} elements; first {tally.first.words}"
    detail += f"; worst {tally.worst.words}" if tally.worst != tally.first else ""
    is_slight = False
    if kind is FaultKind.OFF:
        size, is_slight = _size(found, tally.relative_error)
        # Rounded, not floored: the commonest error, 100%, must not sit on a boundary. Past a
        # hundredfold it is garbage, whose size changes from run to run.
        fault = Fault(found.name, kind, min(round(math.log10(size)), 2))
        detail += f"; overall error {record.overall:.2g}"
    rtol, atol = _plain_limits(found)
    where = {"wrong": tally.count, "first_wrong": tally.first, "worst_wrong": tally.worst}
    record = replace(record, fault=fault.words, detail=detail, rtol=rtol, atol=atol, **where)  # type: ignore[arg-type]
    return _Described(fault, record, is_slight)


def _size(found: OutputVerdict, at_own_scale: float) -> tuple[float, bool]:
    """The error that the signature states, and whether it is a slight one."""
    if found.verdict.overall > found.usual_limit:
        return found.verdict.overall, False
    if found.verdict.worst > WORST_FACTOR * found.usual_limit:
        return found.verdict.worst, False
    return at_own_scale, at_own_scale <= WORST_FACTOR * found.usual_limit


def _wrong_elements(
    found: OutputVerdict,
) -> Iterator[tuple[Window, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each window's two sides, and how wrong each element is: 0 for one that is right."""
    comparison, kind = found.comparison, found.verdict.fault
    if comparison.allowance is None:
        for window in magnitudes.windows(comparison.got):
            got = comparison.got[window]
            want = comparison.right[window].to(got)
            yield window, got, want, ((got.double() - want.double()).abs() + 1) * (got != want)
        return
    if kind is not FaultKind.OFF:
        for part in verdict.windows(comparison):
            if kind and kind in part.misplaced:
                yield part.window, part.got, part.want, part.misplaced[kind].double()
        return
    # An output can be off as a whole though no element is beyond its own allowance.
    most = max(
        (part.error.abs() / part.allowed).max().item() for part in verdict.windows(comparison)
    )
    for part in verdict.windows(comparison):
        is_wrong = part.error.abs() / part.allowed > (1 if most > 1 else most / 4)
        yield part.window, part.got, part.want, part.error.abs() * is_wrong


class _Tally:
    def __init__(self, found: OutputVerdict) -> None:
        self.count = 0
        self.first: Element | None = None
        self.worst: Element | None = None
        self._found = found
        self._most = self._errors = self._sizes = 0.0
        for each in _wrong_elements(found):
            self._add(*each)

    def _add(
        self, window: Window, got: torch.Tensor, want: torch.Tensor, badness: torch.Tensor
    ) -> None:
        flat = badness.reshape(-1)
        if not (count := int(torch.count_nonzero(flat))):
            return
        self.count += count
        first = self._element(window, int(flat.sign().argmax()), got, want)
        self.first = min(self.first or first, first, key=lambda each: each.index)
        if flat.max().item() > self._most:
            self._most = flat.max().item()
            self.worst = self._element(window, int(flat.argmax()), got, want)
        before = self._found.before
        update = want.double() if before is None else want - before[window].to(want)
        self._errors += flat.sum().item()
        self._sizes += (magnitudes.finite_size(update) * badness.sign()).sum().item()

    @property
    def relative_error(self) -> float:
        """Of the wrong elements, relative to their own sizes, or to those of their updates."""
        size = self._sizes or self.count * (magnitudes.typical(self._found.comparison.right) or 1.0)
        return min(max(self._errors / size, 1e-300), 1e300)

    def _element(self, window: Window, flat: int, got: torch.Tensor, want: torch.Tensor) -> Element:
        local: tuple[int, ...] = ()
        for size in reversed(got.shape):
            flat, position = divmod(flat, size)
            local = (position, *local)
        index = tuple(each.start + position for each, position in zip(window, local))
        return Element(index, *_numbers(got[local].item(), want[local].item()))


def _numbers(got: float, want: float) -> tuple[str, str]:
    """Whole numbers in full, and others with as many digits as tell them apart."""
    if isinstance(got, int):
        return str(got), str(want)
    for digits in (6, 9, 12, 17):
        shown = [_number(each, digits) for each in (got, want)]
        if shown[0] != shown[1]:
            break
    return shown[0], shown[1]


def _number(value: float, digits: int) -> str:
    return f"{value:.0f}" if value.is_integer() and abs(value) < 2**53 else f"{value:.{digits}g}"


def _plain_limits(found: OutputVerdict) -> tuple[float, float]:
    """A relative and an absolute limit that together cover every element's allowance."""
    if found.comparison.allowance is None:
        return 0.0, 0.0
    rtol = min(found.usual_limit, found.verdict.overall / 4 or math.inf)
    rest = (
        (part.allowed - rtol * part.want.abs()).nan_to_num_(0.0, 0.0, 0.0).max().item()
        for part in verdict.windows(found.comparison)
    )
    return rtol, max([0.0, *rest])
