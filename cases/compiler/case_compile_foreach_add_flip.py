from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198033",
    family="compiler",
    compiled=True,
    symptom="table off by",
    differs="The large table has 2048 rows and columns, not 1024, so that it fills a larger GPU.",
    workaround="Call add_ on each tensor.",
    min_torch="2.1",
    variants={
        "reported": {},
        "unflipped": {"flips": False},
        # On CUDA the fault is a race, which needs more blocks than run at once.
        "large": Variant({"size": 2048}, devices="cuda"),
    },
)
def compile_foreach_add_flip(make: Make, *, size: int = 8, flips: bool = True) -> Step:
    """A compiled in-place foreach add whose second operand is the first one upside down."""
    start = make.randn(size, size)

    def update(table: torch.Tensor) -> None:
        torch._foreach_add_([table], [table.flip(0) if flips else table * 2])

    run = make.compile(update)

    def step() -> dict[str, torch.Tensor]:
        table = start.clone()
        run(table)
        return {"table": table}

    return step
