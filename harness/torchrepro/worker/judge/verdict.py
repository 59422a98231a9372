"""Judging outputs against their float64 reference. Pure functions of tensors."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from torchrepro.protocol import GARBAGE, Fault, FaultKind, Outcome, OutputError, Result

Outputs = Mapping[str, torch.Tensor]

LIMITS = {"float64": 1e-9, "float32": 2e-4, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}
"""The limit on overall relative error, by the precision that the step really used."""

WORST_FACTOR = 5
"""How many times that limit a single element may be off by."""

_MOST_FINDINGS = 8
_CHUNK = 1 << 22
_TRUE_ZERO = 1e-11


@dataclass(frozen=True)
class Finding:
    """One output against its reference. `fault` is None when it is right."""

    name: str
    limit: float
    overall: float = 0.0
    worst: float = 0.0
    fault: Fault | None = None
    detail: str | None = None
    gain: float = 0.0
    """The part of the error that is a plain scaling: 0.01 for an output times 1.01."""
    scale: float = 0.0

    @property
    def is_drift(self) -> bool:
        """Wrong only by an amount, as rounding or randomness could make it."""
        return self.fault is not None and self.fault.kind in (FaultKind.OFF, FaultKind.DIFFERS)


def judge(
    actual: Outputs, expected: Outputs, limit: float, own_limits: Mapping[str, float] | None = None
) -> list[Finding]:
    """A finding for each output. `own_limits` maps names, or patterns, to other limits."""
    scales = _scales(expected)
    findings = []
    for name, tensor in actual.items():
        own = [
            value
            for pattern, value in (own_limits or {}).items()
            if pattern == name or fnmatch.fnmatchcase(name, pattern)
        ]
        exact = not own and not tensor.is_floating_point()
        findings.append(
            _judge(name, tensor, expected[name], scales[name], 0 if exact else [*own, limit][0])
        )
    return findings


def result(findings: list[Finding], *, checked: bool) -> Result:
    """The outcome, with the faulty outputs' figures, or else those of the nearest to a limit."""
    faulty = [each for each in findings if each.fault]
    if len(faulty) > _MOST_FINDINGS:  # The worst of them must not be cut off.
        faulty.sort(key=lambda each: (each.is_drift, each.overall < GARBAGE))
    shown = faulty or sorted(findings, key=lambda each: -each.overall / (each.limit or 1))
    errors = tuple(map(_record, shown[:_MOST_FINDINGS]))
    if not faulty:
        return Result(Outcome.PASS, checked, errors=errors)
    lines = [f"{each.name} {each.fault}: {each.detail}" for each in errors]
    if more := len(faulty) - len(errors):
        lines.append(f"and {more:,} more output" + ("s" if more > 1 else ""))
    faults = tuple(each.fault for each in faulty if each.fault)
    return Result(Outcome.WRONG, message="\n".join(lines), faults=faults, errors=errors)


def _record(found: Finding) -> OutputError:
    rtol = WORST_FACTOR * found.limit
    atol = rtol * found.scale
    if found.fault and found.overall > found.limit and found.worst <= rtol:
        rtol, atol = 0.0, found.limit * found.scale  # Some element is off by the overall error.
    words = found.fault.words if found.fault else None
    figures = (found.limit, found.overall, found.worst)
    return OutputError(found.name, *figures, words, found.detail, rtol, min(atol, 1e300))


def rms(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements."""
    total, count = 0.0, 0
    for _, chunk in _chunks(tensor):
        wide = chunk.double()
        squares = (wide * wide).sum().item()
        if not math.isfinite(squares):
            wide = wide[torch.isfinite(wide)]
            squares = (wide * wide).sum().item()
        total += squares
        count += wide.numel()
    return math.sqrt(total / count) if count else 0.0


def has_nan(tensor: torch.Tensor) -> bool:
    suspects = (chunk for _, chunk in _chunks(tensor) if not _is_finite(chunk))
    return any(bool(torch.isnan(chunk).any()) for chunk in suspects)


def _is_finite(tensor: torch.Tensor) -> bool:
    """One pass and no mask. A sum that overflows only costs the careful way."""
    return math.isfinite(tensor.sum().item())


def _scales(expected: Outputs) -> dict[str, float]:
    """Each output's RMS. One that is truly zero, but for float64's noise, takes a neighbour's."""
    own = [rms(tensor) for tensor in expected.values()]
    floats = [size for size, each in zip(own, expected.values()) if each.is_floating_point()]
    zero = _TRUE_ZERO * min(max(floats, default=0.0), 1e3)
    real = [size if size > max(zero, 1e-14) else 0.0 for size in own]
    scales = {}
    for index, name in enumerate(expected):
        before = next(filter(None, reversed(real[:index])), 0.0)
        after = next(filter(None, real[index:]), 0.0)
        scales[name] = real[index] or max(before, after) or 1.0
    return scales


def _judge(
    name: str, actual: torch.Tensor, expected: torch.Tensor, scale: float, limit: float
) -> Finding:
    if actual.shape != expected.shape:
        detail = f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        return Finding(name, limit, fault=Fault(name, FaultKind.SHAPE), detail=detail)
    squares, along, count, worst, worst_at = 0.0, 0.0, 0, 0.0, ""
    misplaced: dict[FaultKind, tuple[int, str]] = {}
    for (origin, got), (_, want) in zip(_chunks(actual), _chunks(expected)):
        want = want.to(got.device)
        if not limit:
            _count(misplaced, FaultKind.DIFFERS, got != want, origin, got, want)
            continue
        got, want = got.double(), want.double()
        error, size = got - want, want / scale
        count += error.numel()
        if not _is_finite(error):
            finite = torch.isfinite(got) & torch.isfinite(want)
            count -= int((~finite).sum())
            # A right value beyond the output type's range may come out as that infinity.
            overflowed = torch.isinf(got) & (want.to(actual.dtype).double() == got)
            for fault, where in _non_finite_faults(got, want, overflowed).items():
                _count(misplaced, fault, where, origin, got, want)
            error.masked_fill_(~finite, 0)
            size.masked_fill_(~finite, 0)
        error /= scale
        squares += (error * error).sum().item()
        along += (error * size).sum().item()
        relative = error.abs_().div_(size.abs_().add_(1)).reshape(-1)
        index = int(relative.argmax())
        if relative[index].item() > worst:
            worst, worst_at = relative[index].item(), _element(index, origin, got, want)
    overall = min(math.sqrt(squares / count) if count else 0.0, 1e300)
    worst = min(worst, 1e300)
    gain = along / count if count and math.isfinite(along) else 0.0
    for fault in (FaultKind.NAN, FaultKind.LACKS_NAN, FaultKind.INF, FaultKind.DIFFERS):
        if fault in misplaced:
            number, first = misplaced[fault]
            detail = f"{number:,} of {actual.numel():,} elements, such as {first}"
            return Finding(name, limit, overall, worst, Fault(name, fault), detail, scale=scale)
    if overall <= limit and worst <= WORST_FACTOR * limit:
        return Finding(name, limit, overall, worst, gain=gain, scale=scale)
    # Rounded, not floored: the commonest error, 100%, must not sit on a boundary.
    order = round(math.log10(overall if overall > limit else worst))
    detail = (
        f"overall error {overall:.2g} (limit {limit:.2g}), "
        f"worst element {worst:.2g} (limit {WORST_FACTOR * limit:.2g}) {worst_at}"
    )
    # Past a hundredfold it is garbage, whose size changes from run to run.
    off = Fault(name, FaultKind.OFF, min(order, 2))
    return Finding(name, limit, overall, worst, off, detail, gain, scale)


def _non_finite_faults(
    got: torch.Tensor, want: torch.Tensor, overflowed: torch.Tensor
) -> dict[FaultKind, torch.Tensor]:
    got_nan, want_nan = torch.isnan(got), torch.isnan(want)
    infinite = (torch.isinf(got) | torch.isinf(want)) & ~got_nan & ~want_nan
    return {
        FaultKind.NAN: got_nan & ~want_nan,
        FaultKind.LACKS_NAN: want_nan & ~got_nan,
        FaultKind.INF: infinite & (got != want) & ~overflowed,
    }


def _count(
    misplaced: dict[FaultKind, tuple[int, str]],
    fault: FaultKind,
    where: torch.Tensor,
    origin: tuple[int, ...],
    got: torch.Tensor,
    want: torch.Tensor,
) -> None:
    number = int(where.sum())
    if number:
        index = int(where.reshape(-1).nonzero()[0])
        before, first = misplaced.get(fault, (0, _element(index, origin, got, want)))
        misplaced[fault] = (before + number, first)


def _element(flat: int, origin: tuple[int, ...], got: torch.Tensor, want: torch.Tensor) -> str:
    local: tuple[int, ...] = ()
    for size in reversed(got.shape):
        flat, position = divmod(flat, size)
        local = (position, *local)
    index = [start + position for start, position in zip(origin, local)]
    return f"at {index}: {got[local].item():.6g}, expected {want[local].item():.6g}"


def _chunks(
    tensor: torch.Tensor, origin: tuple[int, ...] | None = None
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Views small enough to widen to float64, each with the index of its first element."""
    origin = (0,) * tensor.dim() if origin is None else origin
    if tensor.numel() <= _CHUNK:
        if tensor.numel():
            yield origin, tensor
        return
    axis = next(axis for axis, size in enumerate(tensor.shape) if size > 1)
    length = max(_CHUNK * tensor.shape[axis] // tensor.numel(), 1)
    for start in range(0, tensor.shape[axis], length):
        part = tensor.narrow(axis, start, min(length, tensor.shape[axis] - start))
        yield from _chunks(part, (*origin[:axis], origin[axis] + start, *origin[axis + 1 :]))
