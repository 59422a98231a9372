from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198280",
    family="compiler",
    compiled=True,
    symptom="matrices off by",
    differs="Only the size that failed in every reported run is tried.",
    workaround='Compile with options={"loop_ordering_after_fusion": False}.',
    devices="cuda",
    min_torch="2.0",
    variants={"reported": {}, "out_of_place": {"in_place": False}},
)
def compile_transpose_in_place(make: Make, *, batch: int = 80_000, in_place: bool = True) -> Step:
    """A compiled function overwrites a large batch of 5x5 matrices with their transposes."""
    start = make.randn(batch, 5, 5)

    def transpose(matrices: torch.Tensor) -> torch.Tensor:
        transposed = matrices.transpose(1, 2) * 1.0
        return matrices.copy_(transposed) if in_place else transposed.contiguous()

    run = make.compile(transpose)

    def step() -> dict[str, torch.Tensor]:
        return {"matrices": run(start.clone())}

    return step
