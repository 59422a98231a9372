from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197448",
    family="compiler",
    symptom="row off by",
    differs="The values are random.",
    workaround="Fill the tensor itself, not an expanded view.",
    variants={"reported": {}, "not_expanded": {"expanded": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_fill_expanded(make: Make, *, expanded: bool = True) -> Step:
    """fill_ through an expanded view of an input."""
    start = make.randn(4)

    def fill(row: torch.Tensor) -> None:
        (row.expand(3, -1) if expanded else row).fill_(2)

    run = make.compile(fill)

    def step() -> dict[str, torch.Tensor]:
        row = start.clone()
        run(row)
        return {"row": row}

    return step
