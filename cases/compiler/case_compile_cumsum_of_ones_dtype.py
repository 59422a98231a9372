from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/189518",
    family="compiler",
    symptom="positions has the wrong dtype",
    differs="The dtype asked for is float32, not bfloat16.",
    workaround="Convert the ones to that dtype before cumsum.",
    variants={"reported": {}, "converted_first": {"source": torch.float32}},
    min_torch="2.0",
    compiled=True,
)
def compile_cumsum_of_ones_dtype(make: Make, *, source: torch.dtype = torch.bool) -> Step:
    """cumsum with a dtype over ones that the graph makes, as in DETR's position embedding."""

    def positions() -> torch.Tensor:
        mask = torch.ones(2, 4, 4, dtype=source, device=make.device)
        return mask.cumsum(1, dtype=torch.float32)

    run = make.compile(positions)

    def step() -> dict[str, torch.Tensor]:
        return {"positions": run()}

    return step
