from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/191449",
    family="compiler",
    symptom="y has the wrong shape",
    differs="The input is random.",
    workaround="Resize a clone, not a view.",
    variants={"reported": {}, "cloned": {"clone": True}},
    min_torch="2.0",
    compiled=True,
)
def compile_resize_of_view(make: Make, *, clone: bool = False) -> Step:
    """resize_ on a view that has the shape of its base, which is then used again."""
    x = make.randn(1)

    def grow_view(x: torch.Tensor) -> torch.Tensor:
        base = x + 1
        flat = base.clone() if clone else base.view(-1)
        flat.resize_(12)
        return base * 2

    run = make.compile(grow_view)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(x)}

    return step
