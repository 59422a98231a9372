"""A quick look at a call's results beside plain float64 ones. It can pass them, and never fail."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge.call_examination import OPTIONS, as_output
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.findings import Finding
from torchrepro.worker.judge.compare.verdict import Comparison, Verdict
from torchrepro.worker.judge.noise.rounding import KernelPrecision
from torchrepro.worker.judge.noise.shadows import Lineage
from torchrepro.worker.judge.references.reference import Reference, RightValues
from torchrepro.worker.judge.standards import Standards
from torchrepro.worker.tensors.plain import as_real


@dataclass(frozen=True)
class Expected:
    values: torch.Tensor
    lineage: Lineage
    before: torch.Tensor | None = None


@dataclass(frozen=True)
class Leeway:
    """What is known of the way to the results, beyond their formats."""

    roundings: float
    """In float32, or in float64 for such results."""
    narrow_roundings: float
    """In a coarser format, beside that of the result itself."""
    is_large: bool
    """Whether a measurement would be slow. 16-bit results have little precision to spare."""


def look(
    got: Mapping[str, torch.Tensor],
    expected: Mapping[str, Expected],
    arithmetic: KernelPrecision,
    leeway: Leeway,
) -> list[Finding] | None:
    """The findings, if none of them is a fault."""
    found = []
    for name in got.keys() & expected.keys():
        finding = _look(name, got[name], expected[name], arithmetic, leeway)
        if finding is None or finding.verdict.fault:
            return None
        found.append(finding)
    return sorted(found, key=lambda each: each.name)


def _look(
    name: str, got: torch.Tensor, want: Expected, arithmetic: KernelPrecision, leeway: Leeway
) -> Finding | None:
    values = want.values.detach()
    if got.shape != values.shape or precision.widest(got.dtype) != values.dtype:
        return None
    own = as_output(got, values.device)
    right = as_real(values)
    if torch.equal(own.values, right.to(own.values.dtype)):
        return Finding(name, Comparison(own.values, right, None), Verdict(), 0.0)
    before = None if want.before is None else as_real(want.before)
    described = RightValues(right, got.dtype, want.lineage, before)
    reference = Reference({name: described})
    standards = Standards(OPTIONS, arithmetic, reference, set(), "float32")
    path = standards.path(described)
    more = leeway.roundings * min(FORMATS[path].roundoff, FORMATS["float32"].roundoff)
    if precision.is_coarser(path, "float32"):
        more += (leeway.narrow_roundings + (path == "tf32")) * FORMATS[path].roundoff
    is_small = not leeway.is_large or FORMATS[path].bits <= 16
    return standards.first_look(name, own, reference, is_small=is_small, more=more)
