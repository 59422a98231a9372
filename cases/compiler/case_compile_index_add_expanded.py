from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/183986",
    family="compiler",
    symptom="totals off by",
    differs="The added rows are random.",
    workaround="Make the zeros at their full size, without expand.",
    variants={"reported": {}, "full_size": {"stored_rows": 4}},
    min_torch="2.0",
    compiled=True,
)
def compile_index_add_expanded(make: Make, *, stored_rows: int = 1) -> Step:
    """Out-of-place index_add into a row of zeros that is expanded to four."""
    rows = make.randn(3, 8)
    index = make.tensor([0, 1, 0])

    def add_up(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return rows.new_zeros(stored_rows, 8).expand(4, -1).index_add(0, index, rows)

    run = make.compile(add_up)

    def step() -> dict[str, torch.Tensor]:
        return {"totals": run(rows, index)}

    return step
