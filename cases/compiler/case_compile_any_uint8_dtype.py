from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198081",
    family="compiler",
    symptom=("inverted differs", "inverted has the wrong dtype"),
    differs="The result is inverted, which gives 254 or 255 in uint8.",
    workaround="Convert the mask to bool first.",
    variants={"reported": {}, "bool_mask": {"dtype": torch.bool}},
    min_torch="2.0",
    compiled=True,
)
def compile_any_uint8_dtype(make: Make, *, dtype: torch.dtype = torch.uint8) -> Step:
    """any of a uint8 mask, which is uint8 in eager mode and bool when compiled."""
    mask = make.tensor([[0, 3], [0, 0]], dtype)
    run = make.compile(lambda mask: (~mask.any(0)).long())

    def step() -> dict[str, torch.Tensor]:
        return {"inverted": run(mask)}

    return step
