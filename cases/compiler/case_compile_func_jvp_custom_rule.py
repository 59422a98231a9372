from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


class DampedSine(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, tangent: Any) -> Any:
        return tangent / 2


@case(
    source="https://github.com/pytorch/pytorch/issues/192985",
    family="compiler",
    symptom="tangent off by",
    differs="The function is a sine whose rule halves the tangent.",
    workaround="Write the rule with detach, not as an autograd.Function.",
    variants={"reported": {}, "detached": {"custom": False}},
    min_torch="2.1",
    compiled=True,
)
def compile_func_jvp_custom_rule(make: Make, *, custom: bool = True) -> Step:
    """Compiled torch.func.jvp of an autograd.Function that has its own jvp."""
    x, direction = make.randn(8), make.randn(8)

    def sine(x: torch.Tensor) -> torch.Tensor:
        return DampedSine.apply(x) if custom else x / 2 + (x.sin() - x / 2).detach()

    run = make.compile(lambda x, direction: torch.func.jvp(sine, (x,), (direction,)))

    def step() -> dict[str, torch.Tensor]:
        return dict(zip(("y", "tangent"), run(x, direction)))

    return step
