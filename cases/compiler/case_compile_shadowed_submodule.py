from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


class Block(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.layer(x))


@case(
    source="https://github.com/pytorch/pytorch/issues/197859",
    family="compiler",
    symptom="after off by",
    differs="The weights are random, and tanh follows the layer.",
    workaround="Replace the submodule by plain assignment.",
    variants={"reported": {}, "assigned": {"shadow": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_shadowed_submodule(make: Make, *, shadow: bool = True) -> Step:
    """An entry in a compiled module's __dict__ hides a submodule after the first call."""
    old, new = (make.module(nn.Linear(4, 4, bias=False)) for _ in range(2))
    model = Block(old)
    x = make.randn(2, 4)
    run = make.compile(model)
    replace = object.__setattr__ if shadow else setattr

    @torch.no_grad()
    def step() -> dict[str, torch.Tensor]:
        before = run(x)
        replace(model, "layer", new)
        after = run(x)
        model.layer = old
        return {"before": before, "after": after}

    return step
