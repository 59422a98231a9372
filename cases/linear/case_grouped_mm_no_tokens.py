from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/192497",
    family="linear",
    symptom=("strides should be multiple of 16 bytes", "Invalid strides/sizes"),
    differs=(
        "Both operands are 2-D, as for the weights' gradient. The report's snippet has a 3-D one, "
        "and no group covers its result's rows."
    ),
    workaround="Skip the call when no expert has a token, and use zeros.",
    min_torch="2.9",
    variants={"reported": {}, "tokens_16": {"tokens": 16}},
)
def grouped_mm_no_tokens(make: Make, *, experts: int = 4, tokens: int = 0) -> Step:
    """_grouped_mm summing over each expert's tokens when there are none, which must give zeros."""
    if make.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        make.skip("grouped products need compute capability 8.0")
    left = make.randn(32, experts * tokens, dtype=torch.bfloat16)
    right = make.randn(experts * tokens, 64, dtype=torch.bfloat16)
    ends = make.tensor(torch.arange(1, experts + 1) * tokens, torch.int32)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            by_expert = left.view(32, experts, tokens).transpose(0, 1)
            return {"y": by_expert @ right.view(experts, tokens, 64)}
        return {"y": torch._grouped_mm(left, right, offs=ends)}

    return step
