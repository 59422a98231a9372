from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198094",
    family="compiler",
    symptom="merged off by",
    differs="The values are random float32.",
    workaround="Clear the input outside the compiled function.",
    variants={"reported": {}, "cleared_outside": {"inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_slice_scatter_then_zero(make: Make, *, inside: bool = True) -> Step:
    """slice_scatter makes a new tensor from an input, which is then cleared in place."""
    start, rows = make.randn(4, 6), make.randn(2, 6)

    def merge(buffer: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        merged = torch.slice_scatter(buffer, rows, dim=0, start=1, end=3)
        if inside:
            buffer.zero_()
        return merged

    run = make.compile(merge)

    def step() -> dict[str, torch.Tensor]:
        buffer = start.clone()
        merged = run(buffer, rows)
        return {"merged": merged, "buffer": buffer if inside else buffer.zero_()}

    return step
