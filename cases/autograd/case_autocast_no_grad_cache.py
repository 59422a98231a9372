from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/142234",
    family="autograd",
    symptom="the weight got no gradient",
    differs="One layer stands for the report's two, and there is no optimizer or GradScaler.",
    workaround=(
        "Pass cache_enabled=False to autocast, or give the no_grad pass an autocast block of its "
        "own."
    ),
    variants={"reported": {}, "cache_cleared": {"clears_cache": True}},
)
def autocast_no_grad_cache(make: Make, *, clears_cache: bool = False) -> Step:
    """Within one autocast block, a layer runs under no_grad and then again with gradients."""
    layer = make.module(torch.nn.Linear(10, 20))
    x = make.randn(8, 10, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        with make.autocast():
            with torch.no_grad():
                layer(x.detach())
            if clears_cache or make.is_reference:
                torch.clear_autocast_cache()
            y = layer(x)
        (grad,) = torch.autograd.grad(y, layer.weight, make.cotangent(y), allow_unused=True)
        assert grad is not None, "the weight got no gradient"
        return {"y": y, "grad_weight": grad}

    return step
