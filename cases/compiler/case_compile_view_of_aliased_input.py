from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198095",
    family="compiler",
    symptom="row off by",
    differs="The values are random float32.",
    workaround="Return a clone of the view.",
    variants={"reported": {}, "cloned": {"clone": True}},
    min_torch="2.0",
    compiled=True,
)
def compile_view_of_aliased_input(make: Make, *, clone: bool = False) -> Step:
    """One input is a slice of another that is updated, and a view of the slice is returned."""
    start = make.randn(4, 6)

    def update(table: torch.Tensor, tail: torch.Tensor) -> torch.Tensor:
        table.add_(1)
        return tail[0].clone() if clone else tail[0]

    run = make.compile(update)

    def step() -> dict[str, torch.Tensor]:
        table = start.clone()
        return {"row": run(table, table[1:]), "table": table}

    return step
