from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/91468",
    family="compiler",
    symptom="grad_x off by",
    differs="The hook negates the gradient of an activation.",
    workaround="End the compiled region at the tensor that gets the hook.",
    variants={"reported": {}, "used_outside": {"used_inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_hook_after_graph(make: Make, *, used_inside: bool = True) -> Step:
    """A gradient hook is put on a tensor that a compiled function both returned and used."""
    x = make.randn(8, 8, requires_grad=True)

    def block(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = x.tanh()
        return features, features.square()

    run = make.compile(block, backend="aot_eager")

    def step() -> dict[str, torch.Tensor]:
        features, inside = run(x)
        features.register_hook(lambda grad: grad if grad is None else -grad)
        return make.grads(inside if used_inside else features.square(), {"x": x})

    return step
