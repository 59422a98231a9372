from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198270",
    family="compiler",
    compiled=True,
    symptom="table off by",
    differs="The tables are square, and the row numbers are an input.",
    workaround="Put the two updates in separate compiled functions.",
    min_torch="2.0",
    variants={
        "reported": {},
        "unflipped": {"flips": False},
        # On CUDA the fault is a race, which needs more blocks than run at once.
        "large": Variant({"size": 2048}, devices="cuda"),
    },
)
def compile_index_put_then_flip(make: Make, *, size: int = 8, flips: bool = True) -> Step:
    """A compiled function writes its input's rows by index, then adds their mirror image."""
    start, rows = make.randn(size, size), make.tensor(torch.arange(size))

    def update(table: torch.Tensor, rows: torch.Tensor) -> None:
        table[rows] = table * 3
        table += table.flip(0) if flips else table * 2

    run = make.compile(update)

    def step() -> dict[str, torch.Tensor]:
        table = start.clone()
        run(table, rows)
        return {"table": table}

    return step
