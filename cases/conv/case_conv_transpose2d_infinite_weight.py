from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


def images(make: Make, size: int, shapes: int) -> list[torch.Tensor]:
    return [make.randn(1, 1, size, size + extra, dtype=torch.float16) for extra in range(shapes)]


def written_out(make: Make, *, size: int, shapes: int, finite: bool) -> Step:
    def spread(terms: torch.Tensor) -> torch.Tensor:
        shifted = [F.pad(terms, (i, 2 - i, j, 2 - j)) for i in range(3) for j in range(3)]
        return torch.stack(shifted).sum(0)

    xs = images(make, size, shapes)
    return lambda: {"y": torch.cat([spread(x if finite else x * math.inf) for x in xs], -1)}


@case(
    source="https://github.com/pytorch/pytorch/issues/165744",
    family="conv",
    symptom="y has NaN",
    differs=(
        "The reference is the sum written out, not the CPU's kernel, and twelve widths are tried. "
        "Benchmark mode is skipped: there the fault comes and goes on one stack."
    ),
    workaround="Turn cuDNN off, or keep weights finite.",
    reference=written_out,
    min_torch="2.2",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "finite": {"finite": True, "shapes": 1}},
)
def conv_transpose2d_infinite_weight(
    make: Make, *, size: int = 4, shapes: int = 12, finite: bool = False
) -> Step:
    """A float16 transposed convolution with infinite weights, whose corners must stay infinite."""
    if not finite and make.mode == "cuda-cudnn-benchmark":
        make.skip("autotuning picks the faulty kernel in some runs and a sound one in others")
    xs = images(make, size, shapes)
    weight = make.tensor(torch.full((1, 1, 3, 3), 1.0 if finite else math.inf), torch.float16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": torch.cat([F.conv_transpose2d(x, weight) for x in xs], -1)}

    return step
