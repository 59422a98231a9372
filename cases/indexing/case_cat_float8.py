from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/107256",
    family="indexing",
    symptom=("not implemented for 'Float8_e4m3fn'", "Unsupported TypeMeta"),
    differs="The tensors hold values, which are checked.",
    workaround="View the tensors as uint8, join them, and view the result as float8.",
    min_torch="2.1",
    variants={"reported": {}, "as_bytes": {"joined_as": "uint8"}},
)
def cat_float8(make: Make, *, joined_as: str = "float8_e4m3fn") -> Step:
    """torch.cat of two float8 tensors."""
    parts = [make.tensor([0.5, -1.75, 448.0]), make.tensor([3.0, -0.125])]

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": torch.cat(parts)}
        narrow = [part.to(torch.float8_e4m3fn).view(getattr(torch, joined_as)) for part in parts]
        return {"y": torch.cat(narrow).view(torch.float8_e4m3fn).float()}

    return step
