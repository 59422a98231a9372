from __future__ import annotations

import math
from statistics import NormalDist

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198133",
    family="compiler",
    compiled=True,
    symptom="quantile off by",
    differs="Only float64 is tried, at 16 values of the form 1 - 2^-n.",
    workaround="Call erfinv outside the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "far_from_one": {"first": 1, "last": 4}},
)
def compile_erfinv_tail(make: Make, *, first: int = 38, last: int = 53) -> Step:
    """Compiled erfinv of float64 values within 4e-12 of one."""
    gaps = [2.0**-bits for bits in range(first, last + 1)]
    if make.is_reference:  # A build without MKL has the same fault in eager mode.
        right = [-NormalDist().inv_cdf(gap / 2) / math.sqrt(2) for gap in gaps]
        return lambda: {"quantile": make.tensor(right, torch.float64)}
    p = make.tensor([1 - gap for gap in gaps], torch.float64)
    run = make.compile(lambda p: p.erfinv())

    def step() -> dict[str, torch.Tensor]:
        return {"quantile": run(p)}

    return step
