from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/178871",
    family="compiler",
    compiled=True,
    symptom="total off by",
    differs="One length stands for the report's sweep, and the bias is larger.",
    workaround="Add the bias outside the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "power_of_two": {"rows": 32}},
)
def compile_scatter_broadcast_tail(make: Make, *, rows: int = 33) -> Step:
    """A compiled scatter sums 33 values, each plus one bias, into a single element."""
    values, bias = make.rand(rows, 1), make.tensor([0.5])
    groups = make.tensor([0] * rows)

    def pool(values: torch.Tensor, bias: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(1, 1).scatter_reduce(0, groups[:, None], values + bias, "sum")

    run = make.compile(pool)

    def step() -> dict[str, torch.Tensor]:
        return {"total": run(values, bias, groups)}

    return step
