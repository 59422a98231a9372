from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/pull/582",
    family="kernels",
    symptom="y off by",
    differs="The input has a mean of 2, and only the forward pass is checked.",
    workaround="Use torch's layer_norm where the width is no power of two.",
    variants={"reported": {}, "width_1024": {"width": 1024}},
    devices="cuda",
    needs=("liger_kernel.ops.layer_norm", "triton"),
)
def liger_layer_norm_padding_lanes(make: Make, *, width: int = 768) -> Step:
    """Liger's layer norm over a width that is no power of two, of inputs whose mean is not zero."""
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    x, weight, bias = make.randn(16, width) + 2, make.randn(width), make.randn(width)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": F.layer_norm(x, (width,), weight, bias, 1e-5)}
        return {"y": LigerLayerNormFunction.apply(x, weight, bias, 1e-5)}

    return step
