from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/871",
    family="kernels",
    symptom=("grad_x off by", "grad_weight off by"),
    differs="The upstream gradient is given as a slice of a wider one.",
    workaround="Make the gradient contiguous in a hook on the output.",
    variants={"reported": {}, "contiguous": {"beside": 0}},
    devices="cuda",
    needs=("fla", "triton"),
)
def fla_conv_strided_gradient(make: Make, *, beside: int = 128) -> Step:
    """Backward of fla's causal_conv1d, whose output was concatenated with other features."""
    from fla.modules.convolution import causal_conv1d

    x, weight = make.randn(2, 64, 128, requires_grad=True), make.randn(128, 4, requires_grad=True)
    upstream = make.randn(2, 64, 128 + beside)[..., :128]

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            y = F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], groups=128).mT
        else:
            y = causal_conv1d(x, weight)[0]
        return {"y": y, **make.grads(y, {"x": x, "weight": weight}, upstream)}

    return step
