from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/1141",
    family="kernels",
    symptom=("grad_x off by", "grad_state off by"),
    differs="One gradient reaches the output and those slots of the final state that are read.",
    workaround="Give it chunks of at least the filter's width.",
    variants={"reported": {}, "length_8": {"length": 8}},
    devices="cuda",
    needs=("fla", "triton"),
)
def fla_conv_short_chunk_state(make: Make, *, length: int = 2) -> Step:
    """Backward through the final state of fla's causal_conv1d, on a chunk shorter than it."""
    from fla.modules.convolution import causal_conv1d

    x, state = (make.randn(each, requires_grad=True) for each in ((2, length, 128), (2, 128, 4)))
    weight = make.randn(128, 4, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            seen = torch.cat([state, x.mT], -1)
            y, final = F.conv1d(seen[..., 1:], weight[:, None], groups=128).mT, seen[..., -4:]
        else:
            y, final = causal_conv1d(x, weight, initial_state=state, output_final_state=True)
        both = torch.cat([y.flatten(), final[..., 1:].flatten()])
        return {"both": both, **make.grads(both, {"x": x, "state": state})}

    return step
