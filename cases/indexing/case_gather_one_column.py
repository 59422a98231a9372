from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/99595",
    family="indexing",
    symptom="y off by",
    differs="The values and the index are random.",
    workaround="Narrow the matrix to the index's one column first.",
    variants={"reported": {}, "as_wide": {"columns": 1}},
)
def gather_one_column(make: Make, *, rows: int = 5, columns: int = 5) -> Step:
    """gather along axis 0 of a float matrix, by an index that has one column only."""
    x, chosen = make.randn(rows, columns), make.randint(rows, (rows,))

    def step() -> dict[str, torch.Tensor]:
        return {"y": x[chosen, :1] if make.is_reference else x.gather(0, chosen[:, None])}

    return step
