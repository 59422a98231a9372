from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/179804",
    family="compiler",
    kind="limit",
    symptom="grad_weight off by",
    differs="The input is float32, the cotangent is random, and the backend is Inductor.",
    workaround="Turn autocast off around the call of the compiled function, not inside it.",
    variants={"reported": {}, "off_at_call": {"outer": None}},
    min_torch="2.0",
    compiled=True,
)
def compile_autocast_off_backward(
    make: Make, *, outer: torch.dtype | None = torch.bfloat16
) -> Step:
    """Compiled code turns autocast off for a product, and its backward runs outside autocast."""
    x, weight = make.randn(4, 64), make.randn(64, 64, requires_grad=True)

    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x @ weight.T + 1

    run = make.compile(project)

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(outer):
            y = run(x, weight)
        return {"y": y, **make.grads(y, {"weight": weight})}

    return step
