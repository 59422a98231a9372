from __future__ import annotations

import random

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197085",
    family="compiler",
    symptom="batches off by",
    differs="The shuffled list picks the rows of a batch.",
    workaround="Shuffle outside the compiled function, and pass the order as a tensor.",
    variants={"reported": {}, "shuffled_outside": {"inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_shuffle_frozen(make: Make, *, inside: bool = True) -> Step:
    """random.shuffle in a compiled function that is called three times."""
    data = make.randn(8, 4)

    def new_order() -> torch.Tensor:
        rows = list(range(8))
        random.shuffle(rows)
        return torch.tensor(rows, device=data.device)

    def batch(order: torch.Tensor | None) -> torch.Tensor:
        return data[new_order() if order is None else order] * 2

    run = make.compile(batch)

    def step() -> dict[str, torch.Tensor]:
        random.seed(0)
        return {"batches": torch.stack([run(None if inside else new_order()) for _ in range(3)])}

    return step
