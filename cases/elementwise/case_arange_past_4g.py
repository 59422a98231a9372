from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197673",
    family="elementwise",
    symptom="y differs",
    differs="The last 1,024 elements are checked.",
    workaround="Build the range in pieces of fewer than 2**32 elements.",
    devices="cuda",
    memory=34,
    variants={"reported": {}, "past_2g": Variant({"count": 2**31 + 5}, memory=18)},
)
def arange_past_4g(make: Make, *, count: int = 2**32 + 2**20) -> Step:
    """arange of more than 2**32 whole numbers, whose end is left unwritten."""
    start = count - 1024 if make.is_reference else 0

    def step() -> dict[str, torch.Tensor]:
        return {"y": torch.arange(start, count, device=make.device)[-1024:]}

    return step
