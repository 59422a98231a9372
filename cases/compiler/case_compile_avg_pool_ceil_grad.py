from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198119",
    family="compiler",
    compiled=True,
    symptom="grad_x off by",
    differs="Only the 2-D form is tried.",
    workaround="Pass count_include_pad=False, which changes nothing where there is no padding.",
    min_torch="2.0",
    variants={"reported": {}, "no_overhang": {"size": 7}},
)
def compile_avg_pool_ceil_grad(make: Make, *, size: int = 6) -> Step:
    """Compiled backward of avg_pool2d with ceil_mode, where the last window overhangs the image."""
    x = make.randn(1, 2, size, size, requires_grad=True)
    run = make.compile(lambda x: F.avg_pool2d(x, 3, stride=2, ceil_mode=True))

    def step() -> dict[str, torch.Tensor]:
        y = run(x)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
