from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196681",
    family="compiler",
    compiled=True,
    symptom=("SIGABRT", "SIGSEGV", "y off by", "y has NaN"),
    differs="The side is 34, not 66, and F.gelu stands for its formula.",
    workaround="Pad the side to a multiple of 16.",
    devices="cpu",
    min_torch="2.0",
    variants={"reported": Variant({}, fresh=True), "whole_vectors": {"side": 32}},
)
def compile_tiled_tail_store(make: Make, *, side: int = 34) -> Step:
    """A compiled matrix product of padded channels-last data whose rows end in a part vector."""
    image = make.randn(1, 8, side, side).contiguous(memory_format=torch.channels_last)

    def mix(image: torch.Tensor) -> torch.Tensor:
        active, extra = F.gelu(image), side - 8
        matrices = F.pad(active, (0, 0, 0, 0, 0, extra), value=0.25)
        vectors = F.pad(active.permute(3, 2, 1, 0), (0, 0, 0, extra), value=0.25)
        return matrices @ vectors

    run = make.compile(mix)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(image)}

    return step
