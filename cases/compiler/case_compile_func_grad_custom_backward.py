from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.round()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


@case(
    source="https://github.com/pytorch/pytorch/issues/193279",
    family="compiler",
    symptom="grad_x off by",
    differs="The function is rounding with a straight-through gradient.",
    workaround="Write the rule with detach, not as an autograd.Function.",
    variants={"reported": {}, "detached": {"custom": False}},
    min_torch="2.1",
    compiled=True,
)
def compile_func_grad_custom_backward(make: Make, *, custom: bool = True) -> Step:
    """Compiled torch.func.grad of an autograd.Function that has its own backward."""
    x, weight = make.randn(8), make.randn(8)

    def loss(x: torch.Tensor) -> torch.Tensor:
        rounded = RoundThrough.apply(x) if custom else x + (x.round() - x).detach()
        return (rounded * weight + x * x).sum()

    run = make.compile(torch.func.grad(loss))

    def step() -> dict[str, torch.Tensor]:
        return {"grad_x": run(x)}

    return step
