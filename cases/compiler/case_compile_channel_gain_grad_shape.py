from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/178080",
    family="compiler",
    compiled=True,
    symptom="returned an invalid gradient",
    differs="The two convolutions are left out, and the channels are the last axis of a matrix.",
    workaround="Set TORCHINDUCTOR_MIX_ORDER_REDUCTION=0.",
    devices="cuda",
    memory=4,
    min_torch="2.0",
    variants={"reported": {}, "few_rows": {"rows": 1024}},
)
def compile_channel_gain_grad_shape(make: Make, *, rows: int = 24_576, channels: int = 256) -> Step:
    """Compiled backward of a (1, C) gain on over 5 * 2^20 values, each divided by its row's sum."""
    x = make.rand(rows, channels, requires_grad=True)
    gain = make.randn(1, channels, requires_grad=True)
    run = make.compile(lambda x, gain: x / x.sum(1, keepdim=True) * gain)

    def step() -> dict[str, torch.Tensor]:
        return make.grads(run(x, gain), {"x": x, "gain": gain})

    return step
