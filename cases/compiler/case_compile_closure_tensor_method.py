from __future__ import annotations

from collections.abc import Callable

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197811",
    family="compiler",
    symptom="product off by",
    differs="The operands are vectors, and their shapes are not marked dynamic.",
    workaround="Close over torch.add and torch.mul, not the methods of Tensor.",
    variants={"reported": {}, "functions": {"methods": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_closure_tensor_method(make: Make, *, methods: bool = True) -> Step:
    """Two compiled closures of one factory, which hold different methods of Tensor."""
    x, y = make.randn(8), make.randn(8)

    def compiled(operator: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return make.compile(lambda a, b: operator(a, b))

    add = compiled(torch.Tensor.__add__ if methods else torch.add)
    multiply = compiled(torch.Tensor.__mul__ if methods else torch.mul)

    def step() -> dict[str, torch.Tensor]:
        return {"total": add(x, y), "product": multiply(x, y)}

    return step
