from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/191571",
    family="compiler",
    compiled=True,
    symptom="totals off by",
    differs="The number of groups is an argument.",
    workaround="Give the scatter's target a spare second row.",
    min_torch="2.0",
    variants={"reported": {}, "two_groups": {"groups": 2}},
)
def compile_scatter_then_gather(make: Make, *, groups: int = 1, rows: int = 8) -> Step:
    """A compiled function sums rows into a table of one row, then reads that table by index."""
    values = make.randn(rows, 4)
    owners = make.tensor([row % groups for row in range(rows)])

    def group_totals(values: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        table = values.new_zeros(groups, 4)
        table.scatter_add_(0, owners[:, None].expand_as(values), values)
        return table.index_select(0, owners)

    run = make.compile(group_totals)

    def step() -> dict[str, torch.Tensor]:
        return {"totals": run(values, owners)}

    return step
