from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(x.mul_(3))
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0] * 3


@case(
    source="https://github.com/pytorch/pytorch/issues/184113",
    family="compiler",
    symptom="grad_x off by",
    differs="The function triples a sine in place.",
    workaround="Go on with the tensor that apply returns.",
    variants={"reported": {}, "result_used": {"uses_result": True}},
    min_torch="2.1",
    compiled=True,
)
def compile_dirty_function_gradient(make: Make, *, uses_result: bool = False) -> Step:
    """Compiled code applies an in-place autograd.Function, and goes on with its argument."""
    x = make.randn(8, 8, requires_grad=True)

    def block(x: torch.Tensor) -> torch.Tensor:
        hidden = x.sin()
        result = Triple.apply(hidden)
        return (result if uses_result else hidden).tanh()

    run = make.compile(block, backend="aot_eager")

    def step() -> dict[str, torch.Tensor]:
        y = run(x)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
