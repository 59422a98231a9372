from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198095",
    family="compiler",
    symptom="row off by",
    differs="The values are random float32.",
    workaround="Pass only the whole tensor, and slice it inside the compiled function.",
    variants={"reported": {}, "sliced_inside": {"pass_slice": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_view_of_aliased_input(make: Make, *, pass_slice: bool = True) -> Step:
    """One input is a slice of another that is updated, and a view of the slice is returned."""
    start = make.randn(4, 6)

    def update(table: torch.Tensor, tail: torch.Tensor | None) -> torch.Tensor:
        table.add_(1)
        return table[1] if tail is None else tail[0]

    run = make.compile(update)

    def step() -> dict[str, torch.Tensor]:
        table = start.clone()
        return {"row": run(table, table[1:] if pass_slice else None), "table": table}

    return step
