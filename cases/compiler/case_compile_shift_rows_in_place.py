from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197829",
    family="compiler",
    compiled=True,
    symptom="table off by",
    differs="The large table has 2048 rows, not 1024, so that it fills a larger GPU.",
    workaround="Build the shifted table with torch.cat, and return it.",
    min_torch="2.0",
    variants={
        "reported": {},
        "two_rows": {"rows": 2},
        # On CUDA the fault is a race, which needs more blocks than run at once.
        "large": Variant({"rows": 2048, "columns": 2048}, devices="cuda"),
    },
)
def compile_shift_rows_in_place(make: Make, *, rows: int = 3, columns: int = 256) -> Step:
    """A compiled function moves its input's rows down by one, through a clone that gets dropped."""
    start = make.randn(rows, columns)

    def move_down(table: torch.Tensor) -> None:
        table[1:] = table[:-1].clone()

    run = make.compile(move_down)

    def step() -> dict[str, torch.Tensor]:
        table = start.clone()
        run(table)
        return {"table": table}

    return step
