from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/193751",
    family="compiler",
    compiled=True,
    symptom=("largest differs", "smallest differs"),
    differs="Of the six reductions, only the mean is tried.",
    workaround="Make the input contiguous before it enters the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "contiguous": {"channels_last": False}},
)
def compile_argmax_channels_last(make: Make, *, channels_last: bool = True) -> Step:
    """Compiled argmax and argmin over all the row means of a channels_last batch."""
    images = make.randn(4, 4, 8, 8)
    if channels_last:
        images = images.contiguous(memory_format=torch.channels_last)

    def extremes(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        means = images.mean(-1)
        return means.argmax(), means.argmin()

    run = make.compile(extremes)

    def step() -> dict[str, torch.Tensor]:
        largest, smallest = run(images)
        return {"largest": largest, "smallest": smallest}

    return step
